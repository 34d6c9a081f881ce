// The micro-kernel, which keeps a tile of the product in registers.
#include "kernels/gemm_leaves.h"
#include "kernels/simd/vec.h"

namespace popxl::POPXL_ISA {
namespace {

// Three quarters of the registers hold sums. The rest hold a row of b and an element of a.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8, kPanelWidth = kTileVectors * kLanes;

struct Tile {
  const float* a;
  int64_t a_row_stride;
  int64_t a_column_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t depth;
  int last_lanes;  // how much of each row's last vector lies inside c
  bool add;
};

template <int kRows, int kVectors>
POPXL_INLINE void store_tile(const Tile& tile, const Floats (&sums)[kRows][kVectors]) {
  const int64_t stride = tile.c_stride;
  const int last_lanes = tile.last_lanes;
  const bool add = tile.add;
  float* c = tile.c;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row, c += stride) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* target = c + v * kLanes;
      const Floats sum = sums[row][v];
      if (v + 1 < kVectors || last_lanes == kLanes) {
        store(target, add ? load(target) + sum : sum);
      } else {
        store_first(target, add ? load_first(target, last_lanes) + sum : sum, last_lanes);
      }
    }
  }
}

template <int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  Floats sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = Floats{};
      if (v * kLanes % 16 == 0) __builtin_prefetch(tile.c + row * tile.c_stride + v * kLanes);
    }
  }
  const float* a = tile.a;
  const float* b = tile.b;
  const int64_t depth = tile.depth;
  if (depth < 1) __builtin_unreachable();
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    Floats b_row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b_row[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(a[row * tile.a_row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(factor, b_row[v], sums[row][v]);
    }
    a += tile.a_column_stride;
    b += tile.b_stride;
  }
  store_tile(tile, sums);
}

using TileFunction = void (*)(const Tile&);

template <int kRows = kTileRows, int kVectors = kTileVectors>
POPXL_INLINE TileFunction tile_function(int64_t rows, int64_t vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_function<kRows - 1, kVectors>(rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return tile_function<kRows, kVectors - 1>(rows, vectors);
  }
  return multiply_tile<kRows, kVectors>;
}

// A tile of one or two rows has too few sums to hide the adder's latency, so the last two tiles share evenly.
int64_t next_tile_rows(int64_t remaining) {
  if (remaining <= kTileRows) return remaining;
  return remaining < 2 * kTileRows ? (remaining + 1) / 2 : kTileRows;
}

void multiply(const Extents& size, const Matrix& a, const Panels& b, FloatRows c, bool add) {
  Tile tile{nullptr, a.row_stride, a.column_stride, nullptr, b.row_stride,
            nullptr, c.stride,     size.depth,      0,       add};
  for (int64_t row = 0, rows; row < size.rows; row += rows) {
    rows = next_tile_rows(size.rows - row);
    tile.a = reinterpret_cast<const float*>(a.data) + row * a.row_stride;
    for (int64_t column = 0; column < size.columns; column += kPanelWidth) {
      const int width = size.columns - column < kPanelWidth ? size.columns - column : kPanelWidth;
      const int vectors = (width + kLanes - 1) / kLanes;
      tile.b = b.data + column / kPanelWidth * b.panel_stride;
      tile.c = c.data + row * c.stride + column;
      tile.last_lanes = width - (vectors - 1) * kLanes;
      tile_function(rows, vectors)(tile);
    }
  }
}

}  // namespace

const TileLeaves& tile_leaves() {
  static constexpr TileLeaves leaves{kLanes, kTileRows, kPanelWidth, multiply};
  return leaves;
}

}  // namespace popxl::POPXL_ISA
