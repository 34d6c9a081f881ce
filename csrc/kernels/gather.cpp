// The `gather` kernel.
#include "kernels/elements.h"
#include "kernels/lookup.h"
#include "runtime/kernel.h"

namespace popxl::lookup {
namespace {

// Zero in every dtype.
constexpr char kZero[16] = {};

template <int Size>
void gather_elements(Block block, Strides strides) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t position = block.positions[row];
    const int64_t offset = row * strides.table_row + position * strides.table_axis;
    std::memcpy(block.dense + row * strides.dense_row * Size,
                position == kOutOfRange ? kZero : block.table + offset * Size, Size);
  }
}

template <int Size>
void gather_runs(Block block, Strides strides) {
  for (int64_t row = 0; row < block.rows; ++row) {
    char* target = block.dense + row * strides.dense_row * Size;
    const int64_t position = block.positions[row];
    if (position == kOutOfRange) {
      copy_run<Size>(target, strides.dense_column, kZero, 0, block.columns);
    } else {
      const char* source = block.table + (row * strides.table_row + position * strides.table_axis) * Size;
      copy_run<Size>(target, strides.dense_column, source, strides.table_column, block.columns);
    }
  }
}

class Gather : public Kernel {
 public:
  Gather(const Operand& x, const Operand& indices, const Operand& y, int64_t axis, const Axes& axes)
      : x_(x), indices_(indices), y_(y), size_(size_of(x.dtype)), reader_(indices.dtype, x.shape[axis]) {
    Axes outer = merge_axes(in_memory_order(axes, kDense));
    const Axis columns = take_run_axis(outer), rows = take_last_axis(outer, kOperands);
    strides_ = strides_of(rows, columns, x.strides[axis]);
    index_stride_ = rows.strides[kIndices];
    const bool single = columns.extent == 1;
    move_ = visit_size(size_, [&]<int Size>() { return single ? gather_elements<Size> : gather_runs<Size>; });
    const int64_t rows_per_tile = std::min(kBlock, kTaskElements / std::max<int64_t>(columns.extent, 1));
    tiles_ = Tiles<kOperands>(outer, {rows, rows_per_tile}, {columns, kTaskElements}, single ? 4 : 1,
                              has_distinct_elements(y));
  }

  void run(Slots slots) const override {
    tiles_.for_each([=, this](const Tile<kOperands>& tile) {
      int64_t positions[kBlock];
      reader_.read(positions, indices_.data(slots), tile.offsets[kIndices], index_stride_, tile.rows);
      move_({y_.data(slots) + tile.offsets[kDense] * size_, x_.data(slots) + tile.offsets[kTable] * size_,
             positions, tile.rows, tile.columns},
            strides_);
    });
  }

 private:
  Operand x_;
  Operand indices_;
  Operand y_;
  int64_t size_;
  IndexReader reader_;
  int64_t index_stride_;
  Strides strides_;
  void (*move_)(Block, Strides);
  Tiles<kOperands> tiles_;
};

std::unique_ptr<Kernel> make_gather(const KernelSpec& spec) {
  require(spec.reads.size() == 2 && spec.writes.size() == 1, "it reads x and indices, and writes y");
  const Operand &x = spec.reads[0], &indices = spec.reads[1], &y = spec.writes[0];
  const int64_t axis = spec.attribute<int64_t>("axis");
  return std::make_unique<Gather>(x, indices, y, axis, checked_axes(y, indices, x, axis));
}

const KernelRegistration registration("gather", make_gather);

}  // namespace
}  // namespace popxl::lookup
