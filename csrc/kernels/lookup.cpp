#include "kernels/lookup.h"

#include "runtime/require.h"

namespace popxl::lookup {
namespace {

constexpr int64_t kMaxPositions = 256;  // in a block

bool counts_upwards(const int64_t* positions, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    if (positions[i] != positions[0] + i) return false;
  }
  return positions[0] != kOutOfRange;
}

}  // namespace

Axes Operands::checked_axes() const {
  require(dense.dtype == table.dtype && dense.rank() == table.rank(),
          "the data must have one dtype and rank");
  require(is_in(indices.dtype, kInteger), "indices must be integers");
  require(axis >= 0 && axis < dense.rank(), "axis is out of range");
  require(indices.shape == dense.shape, "there must be one index for each element that moves");
  Axes axes = axes_of({&dense, &indices, &table});
  for (int other = 0; other < dense.rank(); ++other) {
    require(other == axis || dense.shape[other] == table.shape[other], "the shapes must agree off the axis");
    if (other == axis || table.shape[axis] == 0) axes[other].strides[kTable] = 0;
  }
  return axes;
}

Axis take_columns(Axes& axes) {
  if (!axes.empty() && axes.back().strides[kIndices] == 0) return take_last_axis(axes, kOperands);
  return {1, Dims(kOperands, 0)};
}

Mover::Mover(const Operands& operands, const Axis& rows, const Axis& columns, const ChooseMove& choose)
    : operands_(operands),
      size_(size_of(operands.table.dtype)),
      index_size_(size_of(operands.indices.dtype)),
      index_stride_(rows.strides[kIndices]),
      limit_(operands.table.shape[operands.axis]),
      read_(index_reader(operands.indices.dtype)) {
  const int64_t dense_row = rows.strides[kDense], dense_column = columns.strides[kDense];
  const int64_t table_row = rows.strides[kTable], table_column = columns.strides[kTable];
  const int64_t table_axis = operands.table.strides[operands.axis];
  by_runs_ = columns.extent > 1 && (dense_row == 0 || std::abs(dense_column) <= std::abs(dense_row));
  strides_ = {dense_row, table_row, dense_column, table_column, table_axis};
  slice_strides_ = {dense_column, table_column, dense_row, table_row + table_axis, table_axis};
  move_ = choose(strides_, by_runs_ ? columns.extent : 1);
  move_slice_ = choose(slice_strides_, rows.extent);
}

std::pair<int64_t, int64_t> Mover::block_shape(int64_t rows, int64_t columns) const {
  if (by_runs_) {
    const int64_t width = std::clamp<int64_t>(columns, 1, kTaskElements);
    return {std::min(kMaxPositions, kTaskElements / width), width};
  }
  const int64_t height = std::clamp<int64_t>(rows, 1, kMaxPositions);
  return {height, std::min(kMaxPositions, kTaskElements / cost() / height)};
}

void Mover::move(Slots slots, const Tile<kOperands>& tile) const {
  int64_t positions[kMaxPositions];
  read_(positions, operands_.indices.data(slots) + tile.offsets[kIndices] * index_size_, index_stride_,
        tile.rows, limit_);
  const LookupBlock block{operands_.dense.data(slots) + tile.offsets[kDense] * size_,
                          operands_.table.data(slots) + tile.offsets[kTable] * size_, positions, tile.rows,
                          tile.columns};
  by_runs_ ? move_(block, strides_) : move_by_columns(block);
}

// Indices that count upwards, as a dynamic slice's do, make each column a run.
void Mover::move_by_columns(const LookupBlock& block) const {
  if (counts_upwards(block.positions, block.rows)) {
    std::fill(block.positions + 1, block.positions + block.columns, block.positions[0]);
    return move_slice_({block.dense, block.table, block.positions, block.columns, block.rows},
                       slice_strides_);
  }
  for (int64_t column = 0; column < block.columns; ++column) {
    move_({block.dense + column * strides_.dense_column * size_,
           block.table + column * strides_.table_column * size_, block.positions, block.rows, 1},
          strides_);
  }
}

}  // namespace popxl::lookup
