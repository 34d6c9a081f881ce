// The `gather` kernel.
#include "kernels/arity.h"
#include "kernels/elements.h"
#include "kernels/lookup.h"
#include "kernels/map.h"
#include "runtime/scratch.h"

namespace popxl::lookup {
namespace {

// Zero in every dtype.
constexpr char kZero[16] = {};

template <int Size>
void gather_elements(const LookupBlock& block, const LookupStrides& strides) {
  const auto [dense, table, positions, rows, columns] = block;
  const auto [dense_row, table_row, dense_column, table_column, table_axis] = strides;
#pragma GCC unroll 4
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t offset = row * table_row + positions[row] * table_axis;
    std::memcpy(dense + row * dense_row * Size, positions[row] == kOutOfRange ? kZero : table + offset * Size,
                Size);
  }
}

template <int Size>
void gather_runs(const LookupBlock& block, const LookupStrides& strides) {
  const auto [dense, table, positions, rows, columns] = block;
  const auto [dense_row, table_row, dense_column, table_column, table_axis] = strides;
  for (int64_t row = 0; row < rows; ++row) {
    char* target = dense + row * dense_row * Size;
    if (positions[row] == kOutOfRange) {
      copy_run<Size>(target, dense_column, kZero, 0, columns);
    } else {
      const char* source = table + (row * table_row + positions[row] * table_axis) * Size;
      copy_run<Size>(target, dense_column, source, table_column, columns);
    }
  }
}

class Gather : public Kernel {
 public:
  explicit Gather(const Operands& operands) {
    Axes outer = merge_axes(in_memory_order(operands.checked_axes(), kDense));
    Axis columns = take_columns(outer);
    const Axis rows = take_last_axis(outer, kOperands);
    if (columns.extent == 1) columns = take_columns(outer);
    mover_ = Mover(operands, rows, columns, [&](const LookupStrides&, int64_t run) {
      return visit_size(size_of(operands.dense.dtype), [&]<int Size>() -> MoveBlock {
        return run == 1 ? gather_elements<Size> : gather_runs<Size>;
      });
    });
    const auto [height, width] = mover_.block_shape(rows.extent, columns.extent);
    tiles_ = Tiles<kOperands>(outer, {rows, height}, {columns, width}, mover_.cost(),
                              has_distinct_elements(operands.dense));
  }

  void run(Slots slots) const override {
    tiles_.for_each([=, this](const Tile<kOperands>& tile) { mover_.move(slots, tile); });
  }

 private:
  Mover mover_;
  Tiles<kOperands> tiles_;
};

// Takes rows of a float32 matrix through an epilogue, a few at a time.
class GatherMap : public Kernel {
 public:
  GatherMap(const Operands& operands, const MapSpec& map)
      : table_(operands.table),
        indices_(operands.indices),
        read_(index_reader(indices_.dtype)),
        epilogue_(map) {
    const Axes axes = operands.checked_axes();
    require(table_.dtype == DType::Float32 && axes.size() == 2 && operands.axis == 0 &&
                (axes[1].extent <= 1 || indices_.strides[1] == 0),
            "with an epilogue it takes whole rows of a float32 matrix");
    require(indices_.elements() == 0 || std::ranges::all_of(map.outputs, has_distinct_elements),
            "each result needs an address of its own");
  }

  void run(Slots slots) const override {
    const int64_t rows = indices_.shape[0], columns = indices_.shape[1];
    if (rows == 0 || columns == 0) return;
    const int64_t width = std::min(columns, kTaskElements), across = ceil_div(columns, width);
    const int64_t height = std::min(kMaxRows, kTaskElements / width);
    parallel_for(ceil_div(rows, height) * across, [&](int64_t task) {
      const int64_t row = task / across * height, column = task % across * width;
      run_block(slots, row, std::min(height, rows - row), column, std::min(width, columns - column));
    });
  }

 private:
  static constexpr int64_t kMaxRows = 256, kGroupElements = 2048, kSize = sizeof(float);

  void run_block(Slots slots, int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    thread_local Scratch scratch;
    const int64_t group = ceil_div(kGroupElements, columns), stride = indices_.strides[0];
    float* values = scratch.reserve<float>(group * columns);
    int64_t positions[kMaxRows];
    read_(positions, indices_.data(slots) + row * stride * size_of(indices_.dtype), stride, rows,
          table_.shape[0]);
    char* table = table_.data(slots) + (table_.shape[0] ? column * table_.strides[1] * kSize : 0);
    for (int64_t done = 0; done < rows; done += group) {
      const int64_t count = std::min(group, rows - done);
      gather_runs<kSize>({reinterpret_cast<char*>(values), table, positions + done, count, columns},
                         {columns, 0, 1, table_.strides[1], table_.strides[0]});
      epilogue_.run(slots, row + done, count, column, columns, {values, columns});
    }
  }

  Operand table_, indices_;
  ReadIndices read_;
  BlockMap epilogue_;
};

std::unique_ptr<Kernel> make_gather(const KernelSpec& spec) {
  require(spec.reads.size() == 2, "it reads two operands");
  const Operands operands{result_of(spec), spec.reads[1], spec.reads[0], spec.attribute<int64_t>("axis")};
  if (spec.map) return std::make_unique<GatherMap>(operands, *spec.map);
  return std::make_unique<Gather>(operands);
}

const KernelRegistration registration("gather", make_gather);

}  // namespace
}  // namespace popxl::lookup
