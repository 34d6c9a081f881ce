// What the loops for half partials do to a running sum after each block of products.
#pragma once

#include "kernels/simd/gemm_lanes.h"

namespace popxl::POPXL_ISA {

// It keeps a NaN.
POPXL_INLINE Floats saturated(Floats sum) {
  const Floats largest = splat(65504);
  sum = largest < sum ? largest : sum;
  return -largest > sum ? -largest : sum;
}

POPXL_INLINE const float* noise_at(const HalfSums& half, uint32_t position) {
  return half.noise + position % HalfSums::kLevels;
}

// One of the two float16 values around each lane, or one beyond the largest.
POPXL_INLINE Floats dithered(Floats sum, const float* noise) {
  const Ints binade = (Ints)sum & 0x7f800000, least = Ints{} + 0x38800000;
  // Floats near this are float16's spacing apart. For an infinity the exponent wraps, so that it stays
  // finite.
  const Floats large = (Floats)((Words)(binade > least ? binade : least) + 0x06c00000);
  return multiply_add(large, load(noise), sum) + large - large;
}

POPXL_INLINE Floats as_float16(Floats sum) { return widen<Float16>(narrow<Float16>(sum)); }

}  // namespace popxl::POPXL_ISA
