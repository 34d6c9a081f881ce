#include "kernels/gemm.h"

#include <algorithm>

#include "runtime/cancellation.h"
#include "runtime/scratch.h"

namespace popxl {
namespace {

constexpr int64_t kWorkBetweenPolls = 1 << 24;  // multiply-adds

thread_local Scratch a_scratch, b_scratch, c_scratch;

}  // namespace

void BlockMultiplier::multiply(const Extents& size, const Matrix& a, const Matrix& b, FloatRows c) const {
  sweep(size, a, b, c, nullptr);
}

void BlockMultiplier::multiply(const Extents& size, const Matrix& a, const Matrix& b,
                               const StripSink& sink) const {
  const int64_t rows = size.depth <= recipe_.depth_step ? std::min(size.rows, recipe_.strip_rows) : size.rows;
  const int64_t stride = scratch_stride(size.columns);
  sweep(size, a, b, {c_scratch.reserve<float>(rows * stride), stride}, &sink);
}

void BlockMultiplier::sweep(const Extents& size, const Matrix& a, const Matrix& b, FloatRows c,
                            const StripSink* sink) const {
  // Strips that are finished in one step can all use the same memory.
  const bool reuse_strip = sink && size.depth <= recipe_.depth_step;
  int64_t unpolled_work = 0;
  for (int64_t k = 0; k < size.depth; k += recipe_.depth_step) {
    const int64_t depth = std::min(recipe_.depth_step, size.depth - k);
    const Slab slab = prepare_b(from(b, k, 0), depth, size.columns);
    for (int64_t row = 0; row < size.rows; row += recipe_.strip_rows) {
      const int64_t rows = std::min(recipe_.strip_rows, size.rows - row);
      const FloatRows strip{c.data + (reuse_strip ? 0 : row * c.stride), c.stride};
      multiply_strip({rows, depth, size.columns}, prepare_a(from(a, row, k), rows, depth), slab, strip,
                     k > 0);
      if (sink && k + depth == size.depth) sink->take(row, rows, strip);
    }
    unpolled_work += size.rows * depth * size.columns;
    if (unpolled_work < kWorkBetweenPolls) continue;
    unpolled_work = 0;
    poll_cancellation();
  }
}

BlockMultiplier::Slab BlockMultiplier::prepare_b(const Matrix& b, int64_t depth, int64_t columns) const {
  if (recipe_.method != GemmMethod::Tiles || (!recipe_.pack_b && columns % tiles_.lanes == 0)) {
    return {b, columns, {}};
  }
  // The micro-kernel loads whole vectors, so a ragged last panel is always packed.
  const int64_t direct = recipe_.pack_b ? 0 : columns - columns % tiles_.panel_width;
  const int64_t width = std::min<int64_t>(tiles_.panel_width, round_up(columns - direct, tiles_.lanes));
  const int64_t panel_stride = scratch_stride(depth * width);
  float* panels = b_scratch.reserve<float>(ceil_div(columns - direct, width) * panel_stride);
  packs_.read_panels(from(b, 0, direct), depth, columns - direct, panels, width, panel_stride);
  return {b, direct, {panels, width, panel_stride}};
}

Matrix BlockMultiplier::prepare_a(const Matrix& a, int64_t rows, int64_t depth) const {
  if (!recipe_.pack_a) return a;
  const int64_t stride = scratch_stride(depth);
  const FloatRows packed{a_scratch.reserve<float>(rows * stride), stride};
  packs_.read(a, rows, depth, packed);
  return as_matrix(packed);
}

void BlockMultiplier::multiply_strip(const Extents& size, const Matrix& a, const Slab& b, FloatRows c,
                                     bool add) const {
  if (recipe_.method != GemmMethod::Tiles) {
    const auto leaf = recipe_.method == GemmMethod::CombineRows ? thin_.combine_rows : thin_.dot_columns;
    return leaf(size, {reinterpret_cast<float*>(a.data), a.row_stride}, b.source, c, add);
  }
  const int64_t direct = b.direct_columns;
  if (direct > 0) {
    const Panels in_place{reinterpret_cast<const float*>(b.source.data), b.source.row_stride,
                          tiles_.panel_width};
    tiles_.multiply({size.rows, size.depth, direct}, a, in_place, c, add);
  }
  if (direct < size.columns) {
    tiles_.multiply({size.rows, size.depth, size.columns - direct}, a, b.packed, {c.data + direct, c.stride},
                    add);
  }
}

}  // namespace popxl
