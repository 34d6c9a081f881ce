// The innermost loops of a reduction, chosen by dtype and op. Totals are of the dtype's Compute type.
#pragma once

#include <string>

#include "kernels/simd/fold.h"
#include "runtime/dtype.h"

namespace popxl {

struct ReduceLoops {
  void (*start)(void* totals, int64_t count);  // sets them to the identity
  Folds strided;
  Folds vector;  // null unless there are vector loops
  void (*finish)(void* y, int64_t stride, const void* totals, int64_t count);
};

// Refuses an unknown op, or a dtype that the op is not defined for.
ReduceLoops reduce_loops(const std::string& op, DType dtype);

}  // namespace popxl
