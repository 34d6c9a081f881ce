// The loops with which attention finds the keys that it may skip.
#pragma once

#include "kernels/gemm_loops.h"

namespace popxl {

// The columns from `begin` up to `end`.
struct Columns {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

struct AttentionLoops {
  // The greatest sum of squares along a row, or down a column. It is infinite if any sum is NaN.
  float (*greatest_row)(FloatRows values, int64_t rows, int64_t columns);
  float (*greatest_column)(FloatRows values, int64_t rows, int64_t columns);
  // Leaves the greater of each pair in `high`. Returns the greatest of the lesser ones, or NaN if any value
  // is NaN or +infinity.
  float (*order)(const float* low, float* high, int64_t columns);
  // Widens `found` until every value outside it is less than `threshold`.
  void (*cover)(const float* row, int64_t columns, float threshold, Columns& found);
};

POPXL_DISPATCH(const AttentionLoops&, attention_loops)

}  // namespace popxl
