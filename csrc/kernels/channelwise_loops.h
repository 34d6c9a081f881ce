// The inner loops of windows that keep channels apart, of which there is a copy for each instruction set.
#pragma once

#include <cstdint>

#include "kernels/gemm_loops.h"

namespace popxl {

// The taps that join one coordinate to the image on the window's other side: `count` of them, of which the
// first is `tap` and meets `position`.
struct TapRange {
  int64_t position;
  int64_t tap;
  int64_t count;
};

// An operand that is read at each tap. Its channels are adjacent, and the rest is in bytes.
struct TapOperand {
  char* data;               // at the first tap of the two outer axes
  int64_t position_stride;  // these two apply to a TapRange of the last axis
  int64_t tap_stride;
  int64_t steps[3];  // from one tap to the next
};

// A stretch of pixels along the last axis.
struct ChannelwiseLine {
  int64_t pixels;
  int64_t channels;
  int64_t outer_taps[2];
  const TapRange* tap_ranges;  // one per pixel
  TapOperand source;
  TapOperand second;
  const char* own;  // an operand that is read at the pixel itself
  int64_t own_stride;
};

enum class ChannelwiseOp {
  Max,         // of the source, or 0 if there is no tap
  Mean,        // likewise
  Convolve,    // the sum of source * second, where second is float32
  MeanGrad,    // likewise, but second has one value for all channels
  MaxGrad,     // the sum of the source where second == own
  WeightGrad,  // no result: adds source * own to second, which is float32
};

// The rows of `result`, and of a float32 `second` with channels, are padded to whole vectors.
using ChannelwiseLoop = void (*)(const ChannelwiseLine& line, FloatRows result);

POPXL_DISPATCH(ChannelwiseLoop, channelwise_loop, ChannelwiseOp, DType)

}  // namespace popxl
