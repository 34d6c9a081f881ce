// Pooling and depthwise convolution: a few pixels visit their taps together, with their channels in vectors.
#include "kernels/channelwise_loops.h"
#include "kernels/simd/gemm_lanes.h"
#include "kernels/simd/math.h"
#include "kernels/simd/row_parts.h"

namespace popxl::POPXL_ISA {
namespace {

using Op = ChannelwiseOp;

// What one vector of a pixel becomes with one more tap. `factor` is what all the pixels share of it.
template <Op kOp, class T>
POPXL_INLINE Floats combine(Floats so_far, Floats source, const T* second, int lanes, Floats own,
                            Floats factor) {
  if constexpr (kOp == Op::Max) return source != source ? source : at_least(so_far, source);
  if constexpr (kOp == Op::Mean) return so_far + source;
  if constexpr (kOp == Op::Convolve) return multiply_add(source, factor, so_far);
  if constexpr (kOp == Op::MeanGrad)
    return multiply_add(source, splat(*reinterpret_cast<const float*>(second)), so_far);
  if constexpr (kOp == Op::MaxGrad) return so_far + (load_lanes(second, lanes) == own ? source : Floats{});
  if constexpr (kOp == Op::TapGrad) return so_far + (load_lanes(second, lanes) == factor ? source : Floats{});
  return (so_far < 0.0f) & ((source == own) | (source != source)) ? factor : so_far;
}

// `lanes` is how many of each vector's are real.
template <Op kOp, class T, int kPixels, int kVectors>
POPXL_INLINE void run_block(const ChannelwiseRun& run, int64_t pixel, int64_t channel, int lanes,
                            FloatRows result) {
  constexpr bool kHasWeights = kOp == Op::Convolve || kOp == Op::WeightGrad;
  const auto for_each_vector = [](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < kPixels * kVectors; ++i) visit(i / kVectors, i % kVectors);
  };
  const auto vector_at = [](const char* first, int v) __attribute__((always_inline)) {
    return reinterpret_cast<const T*>(first) + v * kLanes;
  };
  char *sources[kPixels], *seconds[kPixels];
#pragma GCC unroll 4
  for (int p = 0; p < kPixels; ++p) {
    sources[p] = run.source.data + (pixel + p) * run.source.step + channel * sizeof(T);
    asm("" : "+r"(sources[p]));  // or each vector gets an offset of its own, on the stack
    if (kHasWeights) seconds[p] = run.second.data + channel * sizeof(float);
    if (kOp == Op::MeanGrad) seconds[p] = run.second.data + (pixel + p) * run.second.step;
    if (kOp == Op::MaxGrad || kOp == Op::TapGrad) {
      seconds[p] = run.second.data + (pixel + p) * run.second.step + channel * sizeof(T);
      asm("" : "+r"(seconds[p]));
    }
    if (kOp == Op::Max || kOp == Op::Mean || kOp == Op::FirstTap) seconds[p] = nullptr;
  }
  Floats values[kPixels][kVectors], own[kPixels][kVectors] = {};
  for_each_vector([&](int p, int v) __attribute__((always_inline)) {
    values[p][v] = splat(kOp == Op::Max && run.tap_count ? -__builtin_inff()
                         : kOp == Op::FirstTap           ? -1.0f
                                                         : 0.0f);
    if constexpr (kOp == Op::MaxGrad || kOp == Op::FirstTap || kOp == Op::WeightGrad) {
      const char* first = run.own.data + (pixel + p) * run.own.step + channel * sizeof(T);
      own[p][v] = load_lanes(vector_at(first, v), lanes);
      if (v * kLanes % 16 == 0) prefetch(first + v * kLanes * sizeof(T), run.pixels_ahead * run.own.step);
    }
  });
  const Tap* const end = run.taps + run.tap_count;
  for (const Tap* tap = end - run.new_taps; tap != end; ++tap) {
    const int64_t ahead = tap->source + run.pixels_ahead * run.source.step;
    for_each_vector([&](int p, int v) __attribute__((always_inline)) {
      if (v * kLanes % 16 == 0) prefetch(sources[p], ahead + v * kLanes * sizeof(T));
    });
  }
  for (const Tap* tap = run.taps; tap != end; ++tap) {
    const int64_t source = tap->source, second = tap->second;
    float* const weights = reinterpret_cast<float*>(seconds[0] + second);
    Floats factors[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      factors[v] = kHasWeights ? load(weights + v * kLanes) : splat(run.first_number + tap->number);
    for_each_vector([&](int p, int v) __attribute__((always_inline)) {
      const Floats read = load_lanes(vector_at(sources[p] + source, v), lanes);
      if constexpr (kOp == Op::WeightGrad) {
        factors[v] = multiply_add(read, own[p][v], factors[v]);
        if (p + 1 == kPixels) store(weights + v * kLanes, factors[v]);
      } else {
        const T* other = vector_at(seconds[p] + second, kOp == Op::MaxGrad || kOp == Op::TapGrad ? v : 0);
        values[p][v] = combine<kOp>(values[p][v], read, other, lanes, own[p][v], factors[v]);
      }
    });
  }
  if constexpr (kOp == Op::WeightGrad) return;
  for_each_vector([&](int p, int v) __attribute__((always_inline)) {
    if (kOp == Op::Mean && run.tap_count) values[p][v] /= static_cast<float>(run.tap_count);
    store_lanes(result.data + (pixel + p) * result.stride + channel + v * kLanes, values[p][v], lanes);
  });
}

template <Op kOp, class T, int kPixels, int kVectors>
POPXL_INLINE void run_channels(const ChannelwiseRun& run, int64_t pixel, FloatRows result) {
  int64_t channel = 0;
  for (; channel + kVectors * kLanes <= run.channels; channel += kVectors * kLanes)
    run_block<kOp, T, kPixels, kVectors>(run, pixel, channel, kLanes, result);
  for (; channel < run.channels; channel += kLanes)
    run_block<kOp, T, kPixels, 1>(run, pixel, channel, lesser(run.channels - channel, kLanes), result);
}

template <Op kOp, class T>
void run_pixels(const ChannelwiseRun& __restrict run, FloatRows result) {
  // With 16 registers, an op that holds two vectors for each of its results takes half as many pixels.
  constexpr int kPixels = kRegisters == 16 && (kOp == Op::MaxGrad || kOp == Op::FirstTap) ? 2 : 4;
  int64_t pixel = 0;
  for (; pixel + kPixels <= run.pixels; pixel += kPixels)
    run_channels<kOp, T, kPixels, 2>(run, pixel, result);
  for (; pixel < run.pixels; ++pixel) run_channels<kOp, T, 1, 4>(run, pixel, result);
}

}  // namespace

ChannelwiseLoop channelwise_loop(Op op, DType dtype) {
  return visit_vector_float(dtype, [op]<class T>(T) {
    constexpr ChannelwiseLoop loops[] = {run_pixels<Op::Max, T>,      run_pixels<Op::Mean, T>,
                                         run_pixels<Op::Convolve, T>, run_pixels<Op::MeanGrad, T>,
                                         run_pixels<Op::MaxGrad, T>,  run_pixels<Op::FirstTap, T>,
                                         run_pixels<Op::TapGrad, T>,  run_pixels<Op::WeightGrad, T>};
    return loops[static_cast<int>(op)];
  });
}

}  // namespace popxl::POPXL_ISA
