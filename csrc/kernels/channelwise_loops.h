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

// How many bytes after the first tap's the operands of a tap lie, and likewise its row-major number.
struct Tap {
  int64_t source, second;
  float number;
};

// Evenly spaced pixels that have the same taps. Channels are adjacent, and steps and distances are in bytes.
struct ChannelwiseRun {
  struct Operand {
    char* data;
    int64_t step;
  };

  int64_t pixels, channels;
  const Tap* taps;
  int64_t tap_count;
  float first_number;
  Operand source, second;  // these are read at each tap,
  Operand own;             // and this at the pixel itself
  int64_t new_taps;        // so many of the last taps meet pixels that no earlier window has read
  int64_t pixels_ahead;    // how far ahead those are fetched
};

enum class ChannelwiseOp {
  Max,         // of the source, or 0 if there is no tap
  Mean,        // likewise
  Convolve,    // the sum of source * second, where second is float32
  MeanGrad,    // likewise, but second has one value for all channels
  MaxGrad,     // the sum of the source where second == own
  FirstTap,    // the number of the first tap where the source is NaN or equals own, or else -1
  TapGrad,     // the sum of the source where second is the tap's number
  WeightGrad,  // no result: adds source * own to second, which is float32
};

// The rows of a float32 `second` with channels, are padded to whole vectors.
using ChannelwiseLoop = void (*)(const ChannelwiseRun& run, FloatRows result);

POPXL_DISPATCH(ChannelwiseLoop, channelwise_loop, ChannelwiseOp, DType)

}  // namespace popxl
