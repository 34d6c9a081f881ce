#include "kernels/map_tiling.h"

namespace popxl {
namespace {

// A transposed operand is read this many rows at a time, which uses whole cache lines of float32.
constexpr int64_t kTransposedRows = 16;

int64_t unit_stride(const Operand& operand) {
  return operand.slot == kIndexSlot ? 1 : size_of(operand.dtype);
}

// The axis along which an operand is adjacent although it is not along the columns, if there is one.
std::optional<size_t> transposed_axis(const CheckedMap& map, const Axes& outer, const Axis& columns) {
  for (size_t i = 0; i < map.operands.size(); ++i) {
    const int64_t unit = unit_stride(map.operands[i]);
    if (map.operands[i].slot == kIndexSlot || std::abs(columns.strides[i]) <= unit) continue;
    for (size_t axis = 0; axis < outer.size(); ++axis) {
      if (std::abs(outer[axis].strides[i]) == unit) return axis;
    }
  }
  return std::nullopt;
}

// The innermost axis that fills a fair part of a tile, or else the longest.
size_t filling_axis(const Axes& outer, const Axis& columns) {
  for (size_t axis = outer.size(); axis-- > 0;) {
    if (outer[axis].extent * columns.extent >= kTileElements / 4) return axis;
  }
  return std::ranges::max_element(outer, {}, &Axis::extent) - outer.begin();
}

Extent tile_extent(int64_t rows, int64_t columns, int64_t least_rows) {
  const int64_t room = kTileElements / std::min(rows, least_rows) / 16 * 16;
  // A little over is better than a sliver left over.
  const int64_t tile_columns = columns <= room * 3 / 2 ? columns : room;
  return {std::clamp<int64_t>(kTileElements / tile_columns, 1, rows), tile_columns};
}

Axis in_steps_of(Axis axis, int64_t step) {
  axis.extent = ceil_div(axis.extent, step);
  for (int64_t& stride : axis.strides) stride *= step;
  return axis;
}

bool is_same_in_every_tile(const Tiling& tiling, size_t operand) {
  return std::ranges::all_of(
      tiling.grid, [operand](const Axis& axis) { return axis.extent == 1 || axis.strides[operand] == 0; });
}

Access tile_access(const CheckedMap& map, const Tiling& tiling, size_t i) {
  const bool is_input = i < static_cast<size_t>(map.inputs), one_row = tiling.tile.rows == 1;
  const int64_t row_stride = tiling.rows.strides[i], column_stride = tiling.columns.strides[i];
  if (tiling.columns.extent == 1) return Access::Dense;
  const Access access = row_access(map.operands[i], column_stride, is_input);
  if (access == Access::PerRow && row_stride == 0 && is_same_in_every_tile(tiling, i)) return Access::Uniform;
  const bool whole_rows = tiling.tile.columns == tiling.columns.extent;
  const bool rows_adjoin = whole_rows && row_stride == column_stride * tiling.columns.extent;
  return access == Access::Rows && (one_row || rows_adjoin) ? Access::Dense : access;
}

std::vector<Access> choose_access(const CheckedMap& map, const Tiling& tiling) {
  std::vector<Access> access;
  for (size_t i = 0; i < map.operands.size(); ++i) access.push_back(tile_access(map, tiling, i));
  const bool packed = tiling.tile.rows > 1 && should_pack(map, access, tiling.tile.columns);
  for (size_t i = 0; i < access.size(); ++i) {
    if (packed && (access[i] == Access::Rows || access[i] == Access::PerRow)) access[i] = Access::Strided;
    const bool repeats = i < static_cast<size_t>(map.inputs) && is_same_in_every_tile(tiling, i);
    const bool copy_pays = access[i] == Access::Strided || (access[i] == Access::Rows && tiling.tiles > 2);
    if (repeats && copy_pays && tiling.tile.columns == tiling.columns.extent) access[i] = Access::Repeated;
  }
  return access;
}

}  // namespace

Axes byte_axes(const CheckedMap& map) {
  std::vector<const Operand*> operands;
  for (const Operand& operand : map.operands) operands.push_back(&operand);
  Axes axes = axes_of(operands);
  for (Axis& axis : axes) {
    for (size_t i = 0; i < operands.size(); ++i) axis.strides[i] *= unit_stride(*operands[i]);
  }
  return axes;
}

Access row_access(const Operand& operand, int64_t column_stride, bool is_input) {
  if (column_stride == unit_stride(operand)) return Access::Rows;
  return is_input && column_stride == 0 ? Access::PerRow : Access::Strided;
}

bool should_pack(const CheckedMap& map, const std::vector<Access>& access, int64_t columns) {
  // Costs are in elements: a loop over one row rounds it up to whole vectors, and spends one more to start.
  const int64_t row_cost = (ceil_div(columns, 16) + 1) * 16;
  const int64_t copies =
      std::ranges::count(access, Access::Rows) + std::ranges::count(access, Access::PerRow);
  const auto steps = static_cast<int64_t>(map.steps.size());
  return steps * columns + copies * row_cost < steps * row_cost;
}

Tiling tile_map(const CheckedMap& map) {
  const size_t operands = map.operands.size();
  Tiling tiling;
  Axes& grid = tiling.grid = merge_axes(in_memory_order(byte_axes(map), map.inputs));
  tiling.columns = take_last_axis(grid, operands);
  if (grid.empty()) grid.push_back({1, Dims(operands, 0)});

  const std::optional<size_t> transposed = transposed_axis(map, grid, tiling.columns);
  tiling.grid_row_axis = transposed ? *transposed : filling_axis(grid, tiling.columns);
  tiling.rows = grid[tiling.grid_row_axis];
  tiling.tile = tile_extent(tiling.rows.extent, tiling.columns.extent, transposed ? kTransposedRows : 1);

  grid[tiling.grid_row_axis] = in_steps_of(tiling.rows, tiling.tile.rows);
  grid.push_back(in_steps_of(tiling.columns, tiling.tile.columns));
  tiling.tiles = 1;
  for (const Axis& axis : grid) tiling.tiles *= axis.extent;
  tiling.access = choose_access(map, tiling);
  return tiling;
}

}  // namespace popxl
