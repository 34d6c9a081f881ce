#include "kernels/map_tiling.h"

namespace popxl {
namespace {

// A tile of a transposed operand is square, to use whole cache lines along both axes.
constexpr int64_t kTransposedSide = 64;

// Prefetching slows a map whose operands are in a nearby cache. A long program gains from it sooner, because
// it reads memory in bursts, which the processor's own prefetcher follows badly.
constexpr size_t kLongProgram = 6;
constexpr int64_t kCachedBytes = 16 << 20, kCachedBytesOfLongProgram = 1 << 19;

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

Extent tile_extent(int64_t rows, int64_t columns, bool transposed) {
  const int64_t elements = transposed ? kTransposedSide * kTransposedSide : kTileElements;
  const int64_t room = transposed ? elements / std::min(rows, kTransposedSide) / 16 * 16 : elements;
  // A little over is better than a sliver left over.
  const int64_t tile_columns = columns <= room * 3 / 2 ? columns : room;
  return {std::clamp<int64_t>(elements / tile_columns, 1, rows), tile_columns};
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

// Whether a tile is one run of the operand's memory, and the next tile mostly follows it.
bool is_in_order(const Tiling& tiling, size_t i, const Operand& operand) {
  const int64_t size = size_of(operand.dtype);
  if (tiling.columns.strides[i] != size) return false;
  if (tiling.tile.columns < tiling.columns.extent)
    return tiling.tile.rows == 1 && (tiling.rows.extent == 1 || tiling.rows.strides[i] != 0);
  return tiling.rows.strides[i] == size * tiling.columns.extent;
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
  // In elements: a loop over one row rounds it up to whole vectors, and spends one more to start.
  const int64_t padded = round_up(columns, kWidestVector);
  const int64_t copies =
      std::ranges::count(access, Access::Rows) + std::ranges::count(access, Access::PerRow);
  int64_t saved = 0;
  for (const CheckedStep& step : map.steps) saved += cost_of(step) * (padded - columns) + kWidestVector;
  return saved > copies * (padded + kWidestVector);
}

std::vector<Stream> streams_of(const CheckedMap& map, const Tiling& tiling, size_t loops) {
  std::vector<Stream> streams;
  int64_t bytes = 0;
  for (int i = 0; i < std::ssize(map.operands); ++i) {
    const Operand& operand = map.operands[i];
    const auto is_same = [&](const Stream& other) {
      return share_memory(map.operands[other.operand], operand);
    };
    if (operand.slot == kIndexSlot || std::ranges::any_of(streams, is_same) ||
        !is_in_order(tiling, i, operand))
      continue;
    streams.push_back({i, tiling.tile.rows * tiling.tile.columns * size_of(operand.dtype)});
    bytes += operand.bytes();
  }
  if (bytes <= (loops < kLongProgram ? kCachedBytes : kCachedBytesOfLongProgram)) streams.clear();
  return streams;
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
  tiling.tile = tile_extent(tiling.rows.extent, tiling.columns.extent, transposed.has_value());

  grid[tiling.grid_row_axis] = in_steps_of(tiling.rows, tiling.tile.rows);
  grid.push_back(in_steps_of(tiling.columns, tiling.tile.columns));
  tiling.tiles = 1;
  for (const Axis& axis : grid) tiling.tiles *= axis.extent;
  tiling.access = choose_access(map, tiling);
  return tiling;
}

}  // namespace popxl
