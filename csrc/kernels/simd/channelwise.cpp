// Pooling and depthwise convolution: each pixel visits its taps with a few vectors of channels at a time.
#include "kernels/channelwise_loops.h"
#include "kernels/simd/gemm_lanes.h"

namespace popxl::POPXL_ISA {
namespace {

using Op = ChannelwiseOp;

// Folds one tap into one vector of a pixel's result.
template <Op kOp, class T>
POPXL_INLINE Floats combine(Floats so_far, Floats source, char* second, int64_t channel, int lanes,
                            Floats own) {
  float* factors = reinterpret_cast<float*>(second);
  if constexpr (kOp == Op::Max) {
    const Floats larger = source > so_far ? source : so_far;
    return source != source ? source : larger;
  } else if constexpr (kOp == Op::Mean) {
    return so_far + source;
  } else if constexpr (kOp == Op::Convolve) {
    return multiply_add(source, load(factors + channel), so_far);
  } else if constexpr (kOp == Op::MeanGrad) {
    return multiply_add(source, splat(*factors), so_far);
  } else if constexpr (kOp == Op::MaxGrad) {
    return load_lanes(reinterpret_cast<const T*>(second) + channel, lanes) == own ? so_far + source : so_far;
  } else {
    store(factors + channel, multiply_add(source, own, load(factors + channel)));
    return so_far;
  }
}

// `lanes` is how many of each vector's are real.
template <Op kOp, class T, int kVectors>
POPXL_INLINE void run_vectors(const ChannelwiseLine& given, int64_t channel, int lanes, FloatRows result) {
  const ChannelwiseLine line = given;  // which no store can alias
  const TapOperand &source = line.source, &second = line.second;
  for (int64_t pixel = 0; pixel < line.pixels; ++pixel) {
    const TapRange range = line.tap_ranges[pixel];
    const int64_t taps = line.outer_taps[0] * line.outer_taps[1] * range.count;
    Floats values[kVectors], own[kVectors] = {};
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      values[v] = splat(kOp == Op::Max && taps ? -__builtin_inff() : 0.0f);
      if constexpr (kOp == Op::MaxGrad || kOp == Op::WeightGrad) {
        own[v] = load_lanes(
            reinterpret_cast<const T*>(line.own + pixel * line.own_stride) + channel + v * kLanes, lanes);
      }
    }
    char* from = source.data + range.position * source.position_stride;
    char* with = second.data + range.position * second.position_stride + range.tap * second.tap_stride;
    for (int64_t i = 0; i < line.outer_taps[0]; ++i, from += source.steps[0], with += second.steps[0]) {
      char *from_row = from, *with_row = with;
      for (int64_t j = 0; j < line.outer_taps[1];
           ++j, from_row += source.steps[1], with_row += second.steps[1]) {
        char *from_tap = from_row, *with_tap = with_row;
        for (int64_t k = 0; k < range.count; ++k, from_tap += source.steps[2], with_tap += second.steps[2]) {
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            const int64_t at = channel + v * kLanes;
            const Floats read = load_lanes(reinterpret_cast<const T*>(from_tap) + at, lanes);
            values[v] = combine<kOp, T>(values[v], read, with_tap, at, lanes, own[v]);
          }
        }
      }
    }
    if constexpr (kOp == Op::WeightGrad) continue;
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

}  // namespace

ChannelwiseLoop channelwise_loop(Op op, DType dtype) {
  return visit_vector_float(dtype, [op]<class T>(T) {
    constexpr ChannelwiseLoop loops[] = {run_line<Op::Max, T>,      run_line<Op::Mean, T>,
                                         run_line<Op::Convolve, T>, run_line<Op::MeanGrad, T>,
                                         run_line<Op::MaxGrad, T>,  run_line<Op::WeightGrad, T>};
    return loops[static_cast<int>(op)];
  });
}

}  // namespace popxl::POPXL_ISA
