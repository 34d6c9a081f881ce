// The transforms of Winograd's F(2x2, 3x3), of which there is a copy for each instruction set.
#pragma once

#include "kernels/gemm_loops.h"

namespace popxl {

// Each works on runs of `length` floats: one for each position of a square, in row-major order.
struct WinogradLoops {
  // From the 9 runs of `taps` to the 16 of `target`.
  void (*transform_filters)(FloatRows taps, int64_t length, FloatRows target);
  // In place. Each of the rows holds 16 runs.
  void (*transform_patches)(FloatRows patches, int64_t rows, int64_t length);
  // From the 16 runs of each row of `sums`, to two rows of each of `upper` and `lower`.
  void (*transform_sums)(FloatRows sums, int64_t rows, int64_t length, FloatRows upper, FloatRows lower);
  // Whether no value is NaN, infinite, or so large that a transform could make it so.
  bool (*are_bounded)(FloatRows values, int64_t rows, int64_t length);
};

POPXL_DISPATCH(const WinogradLoops&, winograd_loops)

}  // namespace popxl
