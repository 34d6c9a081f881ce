// What the softmax kernels and their loops agree on.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"
#include "runtime/isa.h"

namespace popxl {

// Rows of adjacent elements. The stride between rows counts elements.
struct RowsOf {
  char* data;
  int64_t stride;
};

// A loop takes a group of rows through each of its passes together, so that their latencies overlap.
inline constexpr int64_t kMaxGroupRows = 32;

// The exponentials of a group are kept between passes, if they fit in this many floats.
inline constexpr int64_t kSoftmaxScratch = 1 << 16;

// `operands` are those read and then the one written, which may be one of the former.
using SoftmaxLoop = void (*)(const RowsOf* operands, int64_t rows, int64_t columns, float* scratch);

struct SoftmaxLoops {
  SoftmaxLoop forward;
  SoftmaxLoop backward;
  // The same on float32 operands, whose results are still rounded to the dtype.
  SoftmaxLoop wide_forward;
  SoftmaxLoop wide_backward;
  SoftmaxLoop to_float32;  // `forward` with a float32 result
  // Writes two operands, with an element for each row: its maximum, and the sum of exp(x - maximum).
  SoftmaxLoop exp_sums;
};

POPXL_DISPATCH(SoftmaxLoops, softmax_loops, DType)

}  // namespace popxl
