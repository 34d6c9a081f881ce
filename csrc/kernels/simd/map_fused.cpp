// The map's loops for stochastic rounding, and for the steps that fusion makes. Those round wherever the
// steps that they replace did.
#include "kernels/simd/map_lanes.h"

namespace popxl::POPXL_ISA {
namespace {

template <class T>
POPXL_INLINE Floats rounded(Floats x) {
  return widen<T>(narrow<T>(x));
}

// Only the last argument may be a scalar.
template <class T, class Function>
Loop ternary(unsigned scalars, Function) {
  using C = Codec<T>;
  if (scalars == 0) return vector_loop<kCheapUnroll<C>, C, Function, Reader<C>, Reader<C>, Reader<C>>;
  return scalars == 4 ? vector_loop<kCheapUnroll<C>, C, Function, Reader<C>, Reader<C>, Reader<C, true>>
                      : nullptr;
}

template <class T>
Loop float_loop(MapOp op, unsigned scalars) {
  using V = Floats;
  if (op == MapOp::AddProduct)
    return ternary<T>(scalars, [](V a, V b, V c) { return a + rounded<T>(b * c); });
  if (op == MapOp::SubProduct)
    return ternary<T>(scalars, [](V a, V b, V c) { return a - rounded<T>(b * c); });
  return ternary<T>(scalars, [](V a, V b, V c) { return a / rounded<T>(rounded<T>(sqrt(b)) + c); });
}

// Both counts are scalars.
Loop rotate_loop() {
  using C = Codec<uint32_t>;
  using Rotate =
      decltype([](Words x, Words left, Words right) { return shift_left(x, left) | shift_right(x, right); });
  return vector_loop<kCheapUnroll<C>, C, Rotate, Reader<C>, Reader<C, true>, Reader<C, true>>;
}

// As popxl/ops/rounding.py defines it. The result is exact in float16, or beyond its range.
struct RandomRounding {
  POPXL_INLINE Floats operator()(Floats x, Words position, Words key) const {
    constexpr uint32_t kKept = 0xffffe000;
    constexpr int32_t kQuietNan = 0x7fc00000, kSmallestNormal = 0x38800000;
    Words noise = (position + ((Words)x & kKept)) * 0x9e3779b9 + key;
    noise = (noise ^ noise >> 15) * 0x846ca68b >> 19;
    const Ints size = (Ints)abs(x), bounded = size < kQuietNan ? size : Ints{} + kQuietNan;
    const Floats lift = (Floats)((bounded < kSmallestNormal) & kSmallestNormal);
    const Floats rounded = (Floats)(((Words)((Floats)bounded + lift) + noise) & kKept) - lift;
    return (Floats)((Words)rounded | ((Words)x ^ (Words)size));
  }
};

Loop rounding_loop(unsigned scalars) {
  using Values = Reader<Codec<float>>;
  using C = Codec<uint32_t>;
  if (scalars == 0) return vector_loop<1, Codec<Float16>, RandomRounding, Values, Reader<C>, Reader<C>>;
  return scalars == 4 ? vector_loop<2, Codec<Float16>, RandomRounding, Values, Reader<C>, Reader<C, true>>
                      : nullptr;
}

constexpr int64_t kFetchAhead = 256;  // floats

template <bool kCorrects, bool kDecays>
void adam_loop(const Place* places, const PlaceIndices& indices, Extent extent) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const auto row_of = [&](int32_t place) {
      return reinterpret_cast<float*>(places[place].address + row * places[place].row_stride);
    };
    const auto arg = [&](int index) { return row_of(indices.args[index]); };
    Floats factors[kAdamArgs];
    for (int index = kFirstBeta; index < kAdamArgs; ++index) factors[index] = splat(*arg(index));
    const float* const streams[] = {arg(kWeight), arg(kFirstMoment), arg(kSecondMoment), arg(kGradient)};
    float* const targets[] = {row_of(indices.target), arg(kAdamArgs), arg(kAdamArgs + 1)};

    const auto update = [&](auto read, auto write) __attribute__((always_inline)) {
      const Floats weight = read(streams[kWeight]), gradient = read(streams[kGradient]);
      const Floats m = read(streams[kFirstMoment]) * factors[kFirstBeta] + gradient * factors[kFirstGain];
      const Floats v =
          read(streams[kSecondMoment]) * factors[kSecondBeta] + gradient * factors[kSecondGain] * gradient;
      const Floats root = sqrt(kCorrects ? v * factors[kSecondCorrection] : v);
      Floats direction = (kCorrects ? m * factors[kFirstCorrection] : m) / (root + factors[kEpsilon]);
      if constexpr (kDecays) direction += weight * factors[kDecay];
      write(targets[0], weight + direction * factors[kRate]);
      write(targets[1], m);
      write(targets[2], v);
    };
    int64_t column = 0;
    for (; column + kLanes <= extent.columns; column += kLanes) {
      for (const float* stream : streams) __builtin_prefetch(stream + column + kFetchAhead);
      update([&](const float* source) { return load(source + column); },
             [&](float* target, Floats values) { store(target + column, values); });
    }
    if (const int rest = extent.columns - column) {
      update([&](const float* source) { return load_first(source + column, rest); },
             [&](float* target, Floats values) { store_first(target + column, values, rest); });
    }
  }
}

}  // namespace

Loop find_fused_loop(const LoopKey& key) {
  using enum MapOp;
  if (key.op == Adam) return adam_loop<false, false>;
  if (key.op == AdamW) return adam_loop<false, true>;
  if (key.op == CorrectedAdam) return adam_loop<true, false>;
  if (key.op == CorrectedAdamW) return adam_loop<true, true>;
  if (key.op == RoundAtRandom) return rounding_loop(key.scalars);
  if (key.op == Rotate) return rotate_loop();
  if (key.op != AddProduct && key.op != SubProduct && key.op != DivByRoot) return nullptr;
  return visit_vector_float(key.dtype, [&]<class T>(T) { return float_loop<T>(key.op, key.scalars); });
}

}  // namespace popxl::POPXL_ISA
