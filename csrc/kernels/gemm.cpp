#include "kernels/gemm.h"

#include <algorithm>
#include <utility>

#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

thread_local Scratch a_scratch, b_scratch, c_scratch;

}  // namespace

void add_prefetch(Prefetches& prefetches, const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.column_stride != 1) {
    if (matrix.row_stride == 1) add_prefetch(prefetches, transposed(matrix), columns, rows);
    return;
  }
  if (rows < 1 || columns < 1 || prefetches.size == Prefetches::kCapacity) return;
  if (matrix.row_stride == columns) columns *= std::exchange(rows, 1);
  const uintptr_t address = reinterpret_cast<uintptr_t>(matrix.data);
  const int64_t bytes = address % Prefetches::kLineBytes + columns * element_size(matrix);
  const int64_t lines = ceil_div(bytes, Prefetches::kLineBytes);
  prefetches.areas[prefetches.size++] = {address, matrix.row_stride * element_size(matrix), rows, lines};
  prefetches.lines += rows * lines;
}

// An odd number of rows puts the panels into different cache sets.
int64_t packed_floats(int64_t depth, int64_t columns) {
  return (depth | 1) * round_up(columns, tile_loops().panel_width);
}

KeptPanels panels_in(const float* memory, int64_t depth, bool filled) {
  return {const_cast<float*>(memory), packed_floats(depth, 1), filled};
}

KeptPanels from(KeptPanels panels, int64_t row, int64_t column) {
  if (!panels.data) return panels;
  const int64_t width = tile_loops().panel_width;
  panels.data += column / width * panels.panel_stride + row * width;
  return panels;
}

void pack_panels(const Matrix& b, int64_t depth, int64_t columns, float* memory) {
  constexpr int64_t kColumns = 256;  // for each task, in whole panels
  const KeptPanels panels = panels_in(memory, depth, false);
  parallel_for(ceil_div(columns, kColumns), [&](int64_t task) {
    const int64_t first = task * kColumns;
    pack_loops().read_panels(from(b, 0, first), depth, std::min(kColumns, columns - first),
                             from(panels, 0, first).data, tile_loops().panel_width, panels.panel_stride);
  });
}

void BlockMultiplier::multiply(const BlockOperands& block, const BlockOperands& next, FloatRows c) const {
  sweep(block, next, c, nullptr);
}

void BlockMultiplier::multiply(const BlockOperands& block, const BlockOperands& next,
                               const StripSink& sink) const {
  const Extents& size = block.size;
  const int64_t rows = size.depth <= config_.depth_step ? std::min(size.rows, config_.strip_rows) : size.rows;
  const int64_t stride = scratch_stride(size.columns);
  sweep(block, next, {c_scratch.reserve<float>(rows * stride), stride}, &sink);
}

void BlockMultiplier::sweep(const BlockOperands& block, const BlockOperands& next, FloatRows c,
                            const StripSink* sink) const {
  const Extents& size = block.size;
  // Strips that are finished in one step can all use the same memory.
  const bool reuse_strip = sink && size.depth <= config_.depth_step;
  WorkMeter meter(kPollMultiplyAdds);
  for (int64_t k = 0; k < size.depth; k += config_.depth_step) {
    const BlockOperands step = step_at(block, k);
    const int64_t depth = step.size.depth;
    const bool last = k + depth == size.depth;
    const StepOfB b = prepare_b(step);
    for (int64_t row = 0; row < size.rows; row += config_.strip_rows) {
      const int64_t rows = std::min(config_.strip_rows, size.rows - row);
      Prefetches prefetches;
      if (config_.prefetch) {
        list_prefetches(step, last ? step_at(next, 0) : step_at(block, k + depth), row, prefetches);
        if (sink && last) sink->list_prefetches(row, rows, prefetches);
      }
      const Matrix a = prepare_a(from(step.a, row, 0), rows, depth);
      const FloatRows strip{c.data + (reuse_strip ? 0 : row * c.stride), c.stride};
      multiply_strip({rows, depth, size.columns}, a, b, strip, k > 0, prefetches,
                     from(block.half, row, k, 0));
      if (sink && last) sink->take(row, rows, strip);
    }
    meter.add(size.rows * depth * size.columns);
  }
}

BlockOperands BlockMultiplier::step_at(const BlockOperands& block, int64_t k) const {
  const int64_t depth = std::min(config_.depth_step, block.size.depth - k);
  return {{block.size.rows, depth, block.size.columns},
          from(block.a, 0, k),
          from(block.b, k, 0),
          {},
          from(block.kept, k, 0)};
}

// While a strip is multiplied, the next strip of a is fetched, and this strip's share of the next step of b.
void BlockMultiplier::list_prefetches(const BlockOperands& step, const BlockOperands& next_step, int64_t row,
                                      Prefetches& prefetches) const {
  const int64_t end = std::min(row + config_.strip_rows, step.size.rows);
  const BlockOperands& owner = end < step.size.rows ? step : next_step;
  const int64_t next_row = end < step.size.rows ? end : 0;
  add_prefetch(prefetches, from(owner.a, next_row, 0),
               std::min(config_.strip_rows, owner.size.rows - next_row), owner.size.depth);

  Matrix b = next_step.b;
  int64_t runs = next_step.size.depth, length = next_step.size.columns;
  if (next_step.kept.filled) {
    // Panels that a loop packed are still near from its last trip, and fetching them evicts those in use.
    if (next_step.kept.data == step.kept.data || !config_.pack_b) return;
    b = as_matrix({next_step.kept.data, next_step.kept.panel_stride});
    runs = ceil_div(next_step.size.columns, tiles_.panel_width);
    length = next_step.size.depth * tiles_.panel_width;
  } else if (b.column_stride != 1) {
    b = transposed(b);
    std::swap(runs, length);
  }
  const int64_t first = runs * row / step.size.rows;
  add_prefetch(prefetches, from(b, first, 0), runs * end / step.size.rows - first, length);
}

BlockMultiplier::StepOfB BlockMultiplier::prepare_b(const BlockOperands& step) const {
  const Matrix& b = step.b;
  const int64_t depth = step.size.depth, columns = step.size.columns;
  if (const KeptPanels& kept = step.kept; kept.data) {
    if (!kept.filled) packs_.read_panels(b, depth, columns, kept.data, tiles_.panel_width, kept.panel_stride);
    return {b, 0, {kept.data, tiles_.panel_width, kept.panel_stride}};
  }
  if (config_.method != GemmMethod::Tiles || (!config_.pack_b && columns % tiles_.lanes == 0)) {
    return {b, columns, {}};
  }
  // The micro-kernel loads whole vectors, so a ragged last panel is always packed.
  const int64_t direct = config_.pack_b ? 0 : columns - columns % tiles_.panel_width;
  const int64_t width = std::min<int64_t>(tiles_.panel_width, round_up(columns - direct, tiles_.lanes));
  const int64_t panel_stride = scratch_stride(depth * width);
  float* panels = b_scratch.reserve<float>(ceil_div(columns - direct, width) * panel_stride);
  packs_.read_panels(from(b, 0, direct), depth, columns - direct, panels, width, panel_stride);
  return {b, direct, {panels, width, panel_stride}};
}

Matrix BlockMultiplier::prepare_a(const Matrix& a, int64_t rows, int64_t depth) const {
  if (!config_.pack_a) return a;
  const int64_t stride = scratch_stride(depth);
  const FloatRows packed{a_scratch.reserve<float>(rows * stride), stride};
  packs_.read(a, rows, depth, packed);
  return as_matrix(packed);
}

void BlockMultiplier::multiply_strip(const Extents& size, const Matrix& a, const StepOfB& b, FloatRows c,
                                     bool add, const Prefetches& prefetches, const HalfSums& half) const {
  if (config_.method != GemmMethod::Tiles) {
    const bool combines = config_.method == GemmMethod::CombineRows;
    const FloatRows rows{reinterpret_cast<float*>(a.data), a.row_stride};
    if (half.share)
      return (combines ? thin_.combine_in_half : thin_.dot_in_half)(size, rows, b.source, c, add, half);
    return (combines ? thin_.combine_rows : thin_.dot_columns)(size, rows, b.source, c, add);
  }
  const int64_t direct = b.direct_columns;
  if (direct > 0) {
    const Panels in_place{reinterpret_cast<const float*>(b.source.data), b.source.row_stride,
                          tiles_.panel_width};
    tiles_.multiply({size.rows, size.depth, direct}, a, in_place, c, add, prefetches, half);
  }
  if (direct < size.columns) {
    tiles_.multiply({size.rows, size.depth, size.columns - direct}, a, b.packed, {c.data + direct, c.stride},
                    add, direct > 0 ? Prefetches() : prefetches, from(half, 0, 0, direct));
  }
}

}  // namespace popxl
