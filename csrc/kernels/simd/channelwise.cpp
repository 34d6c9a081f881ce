// Pooling and depthwise convolution: each pixel visits its taps with a few vectors of channels at a time.
#include "kernels/channelwise_leaves.h"
#include "kernels/simd/gemm_lanes.h"

namespace popxl::POPXL_ISA {
namespace {

using Op = ChannelwiseOp;

// Folds one tap into one vector of a pixel's result.
template <Op kOp, class T>
POPXL_INLINE Floats combine(Floats so_far, Floats source, char* partner, int64_t channel, int lanes,
                            Floats own) {
  float* factors = reinterpret_cast<float*>(partner);
  if constexpr (kOp == Op::Largest) {
    const Floats larger = source > so_far ? source : so_far;
    return source != source ? source : larger;
  } else if constexpr (kOp == Op::Mean) {
    return so_far + source;
  } else if constexpr (kOp == Op::Weighted) {
    return multiply_add(source, load(factors + channel), so_far);
  } else if constexpr (kOp == Op::Shared) {
    return multiply_add(source, splat(*factors), so_far);
  } else if constexpr (kOp == Op::Routed) {
    return load_lanes(reinterpret_cast<const T*>(partner) + channel, lanes) == own ? so_far + source : so_far;
  } else {
    store(factors + channel, multiply_add(source, own, load(factors + channel)));
    return so_far;
  }
}

// `lanes` is how many of each vector's are real.
template <Op kOp, class T, int kVectors>
POPXL_INLINE void run_vectors(const ChannelwiseLine& given, int64_t channel, int lanes, FloatRows result) {
  const ChannelwiseLine line = given;  // which no store can alias
  const Tapped &source = line.source, &partner = line.partner;
  for (int64_t pixel = 0; pixel < line.pixels; ++pixel) {
    const Reach reach = line.reaches[pixel];
    const int64_t taps = line.outer_taps[0] * line.outer_taps[1] * reach.count;
    Floats values[kVectors], own[kVectors] = {};
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      values[v] = splat(kOp == Op::Largest && taps ? -__builtin_inff() : 0.0f);
      if constexpr (kOp == Op::Routed || kOp == Op::Accumulate) {
        own[v] = load_lanes(
            reinterpret_cast<const T*>(line.own + pixel * line.own_stride) + channel + v * kLanes, lanes);
      }
    }
    char* from = source.data + reach.position * source.position_stride;
    char* with = partner.data + reach.position * partner.position_stride + reach.tap * partner.tap_stride;
    for (int64_t i = 0; i < line.outer_taps[0]; ++i, from += source.steps[0], with += partner.steps[0]) {
      char *from_row = from, *with_row = with;
      for (int64_t j = 0; j < line.outer_taps[1];
           ++j, from_row += source.steps[1], with_row += partner.steps[1]) {
        char *from_tap = from_row, *with_tap = with_row;
        for (int64_t k = 0; k < reach.count; ++k, from_tap += source.steps[2], with_tap += partner.steps[2]) {
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            const int64_t at = channel + v * kLanes;
            const Floats read = load_lanes(reinterpret_cast<const T*>(from_tap) + at, lanes);
            values[v] = combine<kOp, T>(values[v], read, with_tap, at, lanes, own[v]);
          }
        }
      }
    }
    if constexpr (kOp == Op::Accumulate) continue;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (kOp == Op::Mean && taps) values[v] /= static_cast<float>(taps);
      store(result.data + pixel * result.stride + channel + v * kLanes, values[v]);
    }
  }
}

template <Op kOp, class T>
void run_line(const ChannelwiseLine& line, FloatRows result) {
  int64_t channel = 0;
  for (; channel + 4 * kLanes <= line.channels; channel += 4 * kLanes) {
    run_vectors<kOp, T, 4>(line, channel, kLanes, result);
  }
  if (channel + 2 * kLanes <= line.channels) {
    run_vectors<kOp, T, 2>(line, channel, kLanes, result);
    channel += 2 * kLanes;
  }
  for (; channel < line.channels; channel += kLanes) {
    run_vectors<kOp, T, 1>(line, channel, line.channels - channel < kLanes ? line.channels - channel : kLanes,
                           result);
  }
}

template <class T>
ChannelwiseLoop loop_for(Op op) {
  constexpr ChannelwiseLoop loops[] = {run_line<Op::Largest, T>,  run_line<Op::Mean, T>,
                                       run_line<Op::Weighted, T>, run_line<Op::Shared, T>,
                                       run_line<Op::Routed, T>,   run_line<Op::Accumulate, T>};
  return loops[static_cast<int>(op)];
}

ChannelwiseLoop loop(Op op, bool half) { return half ? loop_for<uint16_t>(op) : loop_for<float>(op); }

}  // namespace

const ChannelwiseLeaves& channelwise_leaves() {
  static constexpr ChannelwiseLeaves leaves{loop};
  return leaves;
}

}  // namespace popxl::POPXL_ISA
