// What the row-normalisation kernels and their loops agree on.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"
#include "runtime/isa.h"

namespace popxl {

// Rows that lie end to end, and how to normalise them. A parameter that is not given is null.
struct NormRows {
  int64_t rows;
  int64_t columns;
  float eps;
  bool centred;
  const void* x;
  const void* weight;
};

struct RowNormLoops {
  void (*forward)(const NormRows&, const void* bias, void* y);
  // With a weight, it adds the rows' shares of the parameters' gradients to the two sums, which are padded to
  // whole vectors.
  void (*backward)(const NormRows&, const void* dy, void* dx, float* weight_sums, float* bias_sums);
  // Adds `count` sums that lie `pitch` apart, in order, and rounds them into `total`.
  void (*add_up)(const float* sums, int64_t count, int64_t pitch, int64_t columns, void* total);
};

POPXL_DISPATCH(RowNormLoops, row_norm_loops, DType)

}  // namespace popxl
