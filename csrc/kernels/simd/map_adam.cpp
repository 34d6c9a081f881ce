// The map's loop for a whole Adam update.
#include "kernels/simd/map_lanes.h"

namespace popxl::POPXL_ISA {
namespace {

constexpr int64_t kFetchAhead = 256;  // floats

template <bool kCorrects, bool kDecays>
void adam_loop(const Place* places, const Wiring& wiring, Extent extent) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const auto row_of = [&](int32_t place) {
      return reinterpret_cast<float*>(places[place].address + row * places[place].row_stride);
    };
    const auto arg = [&](int index) { return row_of(wiring.args[index]); };
    Floats factors[kAdamArgs];
    for (int index = kFirstKeep; index < kAdamArgs; ++index) factors[index] = splat(*arg(index));
    const float* const streams[] = {arg(kWeight), arg(kFirstMoment), arg(kSecondMoment), arg(kGradient)};
    float* const targets[] = {row_of(wiring.target), arg(kAdamArgs), arg(kAdamArgs + 1)};

    const auto update = [&](auto read, auto write) __attribute__((always_inline)) {
      const Floats weight = read(streams[kWeight]), gradient = read(streams[kGradient]);
      const Floats m = read(streams[kFirstMoment]) * factors[kFirstKeep] + gradient * factors[kFirstGain];
      const Floats v =
          read(streams[kSecondMoment]) * factors[kSecondKeep] + gradient * factors[kSecondGain] * gradient;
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

Loop find(const LoopKey& key) {
  if (key.op == MapOp::Adam) return adam_loop<false, false>;
  if (key.op == MapOp::AdamW) return adam_loop<false, true>;
  if (key.op == MapOp::CorrectedAdam) return adam_loop<true, false>;
  return key.op == MapOp::CorrectedAdamW ? adam_loop<true, true> : nullptr;
}

}  // namespace

const LoopFinder& adam_loops() {
  static const LoopFinder finder = find;
  return finder;
}

}  // namespace popxl::POPXL_ISA
