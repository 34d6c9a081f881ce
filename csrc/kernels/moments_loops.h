// The inner loop of `channel_moments`, of which there is a copy for each instruction set.
#pragma once

#include "kernels/gemm_loops.h"

namespace popxl {

// For each channel, with d its values less an origin: the sums of d, d * d, dy and dy * d.
template <class T>
struct MomentSums {
  static constexpr int64_t kChannels = 256;

  alignas(64) T origin[kChannels], d[kChannels], dd[kChannels], dy[kChannels], dyd[kChannels];
};

// Takes an origin near the rows' mean. Both have adjacent channels and one dtype, and dy's data may be null.
using MomentsLoop = void (*)(const Matrix& x, const Matrix& dy, int64_t rows, int64_t channels,
                             MomentSums<float>& sums);

POPXL_DISPATCH(MomentsLoop, moments_loop, DType)

}  // namespace popxl
