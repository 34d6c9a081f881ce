// The float32 matrix product's inner loops, of which there is a copy for each instruction set.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"
#include "runtime/isa.h"

namespace popxl {

// A strided view of elements of a dtype in kVectorFloat.
struct Matrix {
  char* data;
  int64_t row_stride;
  int64_t column_stride;
  DType dtype = DType::Float32;
};

// Row-major float32 values.
struct FloatRows {
  float* data;
  int64_t stride;
};

// The right operand of the micro-kernel: groups of `panel_width` columns, each row-major. Rows are readable
// up to a whole number of vectors.
struct Panels {
  const float* data;
  int64_t row_stride;
  int64_t panel_stride;
};

// A matrix whose elements are the addresses of runs of float16 values.
struct RunTable {
  const void* const* runs;
  int64_t row_stride;
  int64_t column_stride;
};

// The product of a rows x depth and a depth x columns matrix.
struct Extents {
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

// Memory that will be needed soon. The micro-kernel fetches it into L2 a few lines at a time as it computes.
struct Prefetches {
  static constexpr int kLineBytes = 64, kCapacity = 8;

  struct Runs {
    uintptr_t address;
    int64_t stride;  // in bytes
    int64_t count;
    int64_t lines;  // in each
  };

  Runs areas[kCapacity];
  int size = 0;
  int64_t lines = 0;
};

// How to add up in float16. Each share of the depth has a running sum, which is rounded after every block.
struct HalfSums {
  static constexpr int kBlock = 16, kLevels = 4096;
  static constexpr float kNoiseScale = 0x1p-23f / 1.5f;  // the micro-kernel multiplies by its inverse anyway

  int64_t share = 0;  // zero for float32 sums
  bool saturate = false;
  // To round at random, a block takes noise[(its offset * offset_step + position + row * row_step + column)
  // % kLevels]. Without offsets it rounds to nearest.
  const uint32_t* offsets = nullptr;
  const float* noise = nullptr;
  uint32_t position = 0, offset_step = 0, row_step = 0;
};

// Several products of one size, and how many floats apart their operands lie.
struct Batch {
  int64_t count = 1;
  int64_t a_stride = 0, b_stride = 0, c_stride = 0;
};

// Here and in ThinLoops, a function sets c to a b, or with `add` adds that to it. `a` is always float32.
struct TileLoops {
  int lanes;
  int tile_rows;
  int panel_width;
  void (*multiply)(const Extents& size, const Matrix& a, const Panels& b, FloatRows c, bool add,
                   const Prefetches& prefetches, const HalfSums& half);
  void (*multiply_each)(const Batch& batch, const Extents& size, const Matrix& a, const Panels& b,
                        FloatRows c, bool add, const Prefetches& prefetches);
};

// For products with so few rows that they read each element of `b` once, in place.
struct ThinLoops {
  static constexpr int kMaxDottedRows = 16;

  using Multiply = void (*)(const Extents& size, FloatRows a, const Matrix& b, FloatRows c, bool add);
  Multiply combine_rows;  // b's column stride is 1
  Multiply dot_columns;   // b's row stride is 1
  // The same two for float16 running sums and a float16 b.
  using InHalf = void (*)(const Extents& size, FloatRows a, const Matrix& b, FloatRows c, bool add,
                          const HalfSums& half);
  InHalf combine_in_half, dot_in_half;
  // Each element of `a` has a factor for each column. b's rows are padded to whole vectors.
  void (*lanewise_in_half)(const Extents& size, RunTable a, FloatRows b, FloatRows c, bool add,
                           const HalfSums& half);
};

struct PackLoops {
  // Pads each row of the target with zeros to a whole number of vectors.
  void (*read)(const Matrix& source, int64_t rows, int64_t columns, FloatRows target);
  // Likewise, into panels whose row stride is `width`.
  void (*read_panels)(const Matrix& source, int64_t rows, int64_t columns, float* target, int64_t width,
                      int64_t panel_stride);
  void (*write)(FloatRows source, int64_t rows, int64_t columns, const Matrix& target);
  // Row i of the target gets `length` floats from each of the lines, starting at `i * step`. It copies whole
  // vectors, so each run reads and the last one writes beyond its end.
  void (*join_runs)(FloatRows source, int64_t lines, int64_t step, int64_t length, int64_t rows,
                    FloatRows target);
  // Adds the `count - 1` arrays that follow `values`, in order, to it.
  void (*add_up)(float* values, int64_t length, int64_t count, int64_t stride);
};

POPXL_DISPATCH(const TileLoops&, tile_loops)
POPXL_DISPATCH(const ThinLoops&, thin_loops)
POPXL_DISPATCH(const PackLoops&, pack_loops)

}  // namespace popxl
