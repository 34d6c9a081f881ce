// Computes one block of a float32 matrix product on the calling thread.
#pragma once

#include "kernels/gemm_loops.h"
#include "kernels/half_partials.h"
#include "kernels/strided.h"

namespace popxl {

inline int64_t element_size(const Matrix& matrix) { return size_of(matrix.dtype); }

// The part of a matrix that starts at an element.
inline Matrix from(Matrix matrix, int64_t row, int64_t column) {
  matrix.data += (row * matrix.row_stride + column * matrix.column_stride) * element_size(matrix);
  return matrix;
}

inline Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride, matrix.dtype};
}

inline Matrix as_matrix(FloatRows rows) { return {reinterpret_cast<char*>(rows.data), rows.stride, 1}; }

// A row stride for scratch: whole cache lines, and an odd number so that rows fall into different cache sets.
inline int64_t scratch_stride(int64_t columns) { return (ceil_div(columns, 16) | 1) * 16; }

// Adds a block to what is fetched ahead, if there is room and its rows or its columns are contiguous.
void add_prefetch(Prefetches& prefetches, const Matrix& matrix, int64_t rows, int64_t columns);

// All of a block's b as float32 panels. If they are not `filled` yet, multiplying the block fills them.
struct KeptPanels {
  float* data = nullptr;
  int64_t panel_stride = 0;
  bool filled = false;
};

// How many floats a matrix takes as panels, and the part of those that starts at an element.
int64_t packed_floats(int64_t depth, int64_t columns);
KeptPanels panels_in(const float* memory, int64_t depth, bool filled);
KeptPanels from(KeptPanels panels, int64_t row, int64_t column);
// Fills the panels, on all threads.
void pack_panels(const Matrix& b, int64_t depth, int64_t columns, float* memory);

// The operands of a block.
struct BlockOperands {
  Extents size;
  Matrix a;
  Matrix b;
  HalfSums half = {};
  KeptPanels kept = {};
};

enum class GemmMethod { Tiles, CombineRows, DotColumns };

// How a block is computed. Only `method` and `depth_step` affect the order of additions.
struct BlockConfig {
  GemmMethod method;
  bool pack_a;
  bool pack_b;
  bool prefetch;
  int64_t depth_step;
  int64_t strip_rows;
};

// Receives finished rows, numbered within the block, while they are in cache.
class StripSink {
 public:
  virtual void take(int64_t row, int64_t rows, FloatRows values) const = 0;
  // Lists the memory that taking these rows will read.
  virtual void list_prefetches(int64_t row, int64_t rows, Prefetches& prefetches) const = 0;

 protected:
  ~StripSink() = default;
};

// For each step of the depth it packs b, which then stays in L2, and passes a over it in strips of rows.
class BlockMultiplier {
 public:
  explicit BlockMultiplier(const BlockConfig& config) : config_(config) {}

  // The block's extents are at least 1. `next` is the block that is likely to follow, or has no rows.
  void multiply(const BlockOperands& block, const BlockOperands& next, FloatRows c) const;
  void multiply(const BlockOperands& block, const BlockOperands& next, const StripSink& sink) const;

 private:
  // One step of b. The first `direct_columns` are read in place, and the rest from `packed`.
  struct StepOfB {
    Matrix source;
    int64_t direct_columns;
    Panels packed;
  };

  void sweep(const BlockOperands& block, const BlockOperands& next, FloatRows c, const StripSink* sink) const;
  BlockOperands step_at(const BlockOperands& block, int64_t k) const;
  void list_prefetches(const BlockOperands& step, const BlockOperands& next_step, int64_t row,
                       Prefetches& prefetches) const;
  StepOfB prepare_b(const BlockOperands& step) const;
  Matrix prepare_a(const Matrix& a, int64_t rows, int64_t depth) const;
  void multiply_strip(const Extents& size, const Matrix& a, const StepOfB& b, FloatRows c, bool add,
                      const Prefetches& prefetches, const HalfSums& half) const;

  BlockConfig config_;
  const TileLoops& tiles_ = tile_loops();
  const ThinLoops& thin_ = thin_loops();
  const PackLoops& packs_ = pack_loops();
};

}  // namespace popxl
