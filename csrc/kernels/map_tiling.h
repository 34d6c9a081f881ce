// Cuts a map's operands into tiles: rectangles over two axes, small enough to stay in the first-level cache.
#pragma once

#include "kernels/map_program.h"
#include "kernels/strided.h"

namespace popxl {

inline constexpr int64_t kTileElements = 512;

// Strides count bytes, except for an index input.
struct Tiling {
  Axis rows;
  Axis columns;
  Extent tile;  // the last along each axis may be smaller
  Axes grid;    // steps from tile to tile. Its last axis runs along the columns
  size_t grid_row_axis;
  int64_t tiles;
  std::vector<Access> access;
};

// The map must not be empty.
Tiling tile_map(const CheckedMap& map);

// The operands to prefetch, for a program of this many loops.
std::vector<Stream> streams_of(const CheckedMap& map, const Tiling& tiling, size_t loops);

// The axes of all operands, with strides as in a Tiling.
Axes byte_axes(const CheckedMap& map);

// How an operand with these strides is read or written in place, if it can be.
Access row_access(const Operand& operand, int64_t column_stride, bool is_input);

// Whether rows this short are better copied end to end, so that every step works on full vectors.
bool should_pack(const CheckedMap& map, const std::vector<Access>& access, int64_t columns);

}  // namespace popxl
