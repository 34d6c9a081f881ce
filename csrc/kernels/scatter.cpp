// The `scatter` kernel. Values meet only if they differ on the axis alone, so threads share out the other
// axes, and each goes along the axis in order.
#include "kernels/combine.h"
#include "kernels/elements.h"
#include "kernels/lookup.h"
#include "kernels/reduce_loops.h"
#include "runtime/kernel.h"

namespace popxl::lookup {
namespace {

// Threads that split a run take at least this much each, so that they seldom share a cache line.
constexpr int64_t kLeastShareBytes = 512;

// A shorter run is not worth a call to the vector loop.
constexpr int64_t kShortRun = 8;

using AddRun = decltype(VectorFolds::add_run);
using Move = void (*)(Block, Strides, AddRun);

// Calls visit(target, source) with the start of each run whose index is in range.
template <int Size, class Visit>
void for_each_run(const Block& block, const Strides& strides, const Visit& visit) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t position = block.positions[row];
    if (position == kOutOfRange) continue;
    visit(block.table + (row * strides.table_row + position * strides.table_axis) * Size,
          block.dense + row * strides.dense_row * Size);
  }
}

template <int Size>
void assign(Block block, Strides strides, AddRun) {
  if (block.columns == 1) {
    return for_each_run<Size>(block, strides,
                              [](char* y, const char* value) { std::memcpy(y, value, Size); });
  }
  for_each_run<Size>(block, strides, [&](char* y, const char* values) {
    copy_run<Size>(y, strides.table_column, values, strides.dense_column, block.columns);
  });
}

template <class T, class Op>
void combine_one(T& y, T value) {
  y = static_cast<T>(Op::apply(static_cast<Compute<T>>(y), static_cast<Compute<T>>(value)));
}

template <class T, class Op>
void combine(Block block, Strides strides, AddRun) {
  if (block.columns == 1) {
    return for_each_run<sizeof(T)>(block, strides, [](char* y, const char* value) {
      combine_one<T, Op>(*reinterpret_cast<T*>(y), *reinterpret_cast<const T*>(value));
    });
  }
  for_each_run<sizeof(T)>(block, strides, [&](char* y, const char* values) {
    for (int64_t i = 0; i < block.columns; ++i) {
      combine_one<T, Op>(reinterpret_cast<T*>(y)[i * strides.table_column],
                         reinterpret_cast<const T*>(values)[i * strides.dense_column]);
    }
  });
}

template <int Size>
void add_adjacent(Block block, Strides strides, AddRun add_run) {
  for_each_run<Size>(block, strides, [&](char* y, const char* values) { add_run(y, values, block.columns); });
}

template <class Op>
Move combine_for(DType dtype) {
  return visit_accepted<Op>(dtype, []<class T>(T) -> Move { return combine<T, Op>; });
}

Move move_for(const std::string& op, DType dtype) {
  if (op == "sum") return combine_for<Sum>(dtype);
  if (op == "max") return combine_for<Max>(dtype);
  if (op == "min") return combine_for<Min>(dtype);
  require(op == "assign", "op must be assign, sum, max or min");
  return visit_size(size_of(dtype), []<int Size>() -> Move { return assign<Size>; });
}

class Scatter : public Kernel {
 public:
  Scatter(const KernelSpec& spec, int64_t axis, Axes outer)
      : values_(spec.reads[0]),
        indices_(spec.reads[1]),
        y_(spec.writes[0]),
        size_(size_of(y_.dtype)),
        reader_(indices_.dtype, y_.shape[axis]),
        along_(outer[axis]) {
    outer.erase(outer.begin() + axis);
    outer = merge_axes(in_memory_order(outer, kDense));
    // A block of indices runs along the axis, unless the values lie closer together along another.
    const auto inside_axis = [&] {
      if (outer.empty()) return false;
      return along_.extent == 1 ||
             std::abs(outer.back().strides[kDense]) <= std::abs(along_.strides[kDense]) ||
             along_.strides[kDense] == 0;
    };
    const Axis single = Tiles<kOperands>::single_row().axis;
    const Axis columns = inside_axis() ? take_run_axis(outer) : single;
    blocks_along_axis_ = !inside_axis();
    Axis rows = blocks_along_axis_ ? single : take_last_axis(outer, kOperands);
    strides_ = strides_of(blocks_along_axis_ ? along_ : rows, columns, y_.strides[axis]);
    index_stride_ = (blocks_along_axis_ ? along_ : rows).strides[kIndices];
    choose_move(spec.attribute<std::string>("op"), columns);

    if (along_.extent == 0) rows.extent = 0;
    const int64_t share = ceil_div(ceil_div(columns.extent, thread_count()) * size_, kLeastShareBytes);
    const int64_t width = std::clamp<int64_t>(share * kLeastShareBytes / size_, 1, kTaskElements);
    const int64_t height = std::min(kBlock, kTaskElements / width);
    tiles_ = Tiles<kOperands>(outer, {rows, height}, {columns, width},
                              along_.extent * (columns.extent == 1 ? 4 : 1), has_distinct_elements(y_));
  }

  void run(Slots slots) const override {
    tiles_.for_each([=, this](const Tile<kOperands>& tile) { scatter_tile(slots, tile); });
  }

 private:
  void choose_move(const std::string& op, const Axis& columns) {
    move_ = move_for(op, y_.dtype);
    const bool adjacent = strides_.dense_column == 1 && strides_.table_column == 1;
    if (op == "sum" && adjacent && columns.extent >= kShortRun && vector_folds(y_.dtype)) {
      add_run_ = vector_folds(y_.dtype)->add_run;
      move_ = size_ == 2 ? add_adjacent<2> : add_adjacent<4>;
    }
  }

  void scatter_tile(Slots slots, const Tile<kOperands>& tile) const {
    char* table = y_.data(slots) + tile.offsets[kTable] * size_;
    int64_t positions[kBlock];
    int64_t unpolled = 0;
    for (int64_t first = 0; first < along_.extent; first += blocks_along_axis_ ? kBlock : 1) {
      const int64_t rows = blocks_along_axis_ ? std::min(kBlock, along_.extent - first) : tile.rows;
      const int64_t index_offset = tile.offsets[kIndices] + first * along_.strides[kIndices];
      reader_.read(positions, indices_.data(slots), index_offset, index_stride_, rows);
      char* dense = values_.data(slots) + (tile.offsets[kDense] + first * along_.strides[kDense]) * size_;
      move_({dense, table, positions, rows, tile.columns}, strides_, add_run_);
      unpolled += rows * tile.columns;
      if (unpolled < kPollElements) continue;
      poll_cancellation();
      unpolled = 0;
    }
  }

  Operand values_;
  Operand indices_;
  Operand y_;
  int64_t size_;
  IndexReader reader_;
  Axis along_;
  bool blocks_along_axis_;
  int64_t index_stride_;
  Strides strides_;
  Move move_;
  AddRun add_run_ = nullptr;
  Tiles<kOperands> tiles_;
};

std::unique_ptr<Kernel> make_scatter(const KernelSpec& spec) {
  require(spec.reads.size() == 2 && spec.writes.size() == 1, "it reads values and indices, and writes y");
  const int64_t axis = spec.attribute<int64_t>("axis");
  return std::make_unique<Scatter>(spec, axis,
                                   checked_axes(spec.reads[0], spec.reads[1], spec.writes[0], axis));
}

const KernelRegistration registration("scatter", make_scatter);

}  // namespace
}  // namespace popxl::lookup
