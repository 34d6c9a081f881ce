// Vector loops that fold floats of 16 or 32 bits into float32 totals.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"
#include "runtime/isa.h"

namespace popxl {

// Total i takes in the elements x[i * stride + j * step], for j below `length`.
struct FoldShape {
  int64_t totals;
  int64_t stride;
  int64_t length;
  int64_t step;
};

using Fold = void (*)(void* totals, const void* x, const FoldShape& shape);

struct Folds {
  Fold rows;     // finishes one total before the next, in any order within it
  Fold columns;  // advances all totals together, in ascending order
};

// Here `rows` needs a step of 1, and `columns` a stride of 1.
struct VectorFolds {
  Folds sum;
  Folds max;
  Folds min;
};

POPXL_DISPATCH(VectorFolds, vector_folds, DType)

}  // namespace popxl
