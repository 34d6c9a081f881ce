// The `gather` kernel.
#include "kernels/arity.h"
#include "kernels/elements.h"
#include "kernels/lookup.h"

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

std::unique_ptr<Kernel> make_gather(const KernelSpec& spec) {
  require_reads(spec, 2);
  return std::make_unique<Gather>(
      Operands{spec.writes[0], spec.reads[1], spec.reads[0], spec.attribute<int64_t>("axis")});
}

const KernelRegistration registration("gather", make_gather);

}  // namespace
}  // namespace popxl::lookup
