// The vector types of the instruction set being compiled, and the few operations that need intrinsics.
//
// Files in this folder hold leaf loops over plain pointers, all inside popxl::POPXL_ISA. They use no
// standard-library template: the linker would share its one copy with processors that cannot run it.
#pragma once

#include <cstdint>

#include "runtime/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define POPXL_INLINE inline __attribute__((always_inline))

namespace popxl::POPXL_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif
static_assert(kLanes <= kWidestVector);

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

POPXL_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

POPXL_INLINE Floats splat(float value) { return value - Floats{}; }

// a * b + c, in one rounding where the instruction set can.
POPXL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

POPXL_INLINE Floats widen(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Words bits = __builtin_convertvector(halves, Words), magnitude = bits & 0x7fff;
  const Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
  const Words normal = (magnitude << 13) + 0x38000000;
  const Words value = magnitude < 0x400 ? subnormal : magnitude >= 0x7c00 ? normal + 0x38000000 : normal;
  return (Floats)(value | (bits & 0x8000) << 16);
#endif
}

// Rounds to nearest, ties to even.
POPXL_INLINE Halves narrow(Floats values) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Halves)vcvt_f16_f32(values);
#else
  const Words bits = (Words)values, magnitude = bits & 0x7fffffff;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words value = magnitude >= 0x47800000 ? special : magnitude < 0x38800000 ? subnormal : normal;
  return __builtin_convertvector(value | (bits >> 16 & 0x8000), Halves);
#endif
}

// Loads and stores need only element alignment. A uint16_t pointer means float16.
POPXL_INLINE Floats load(const float* source) {
  Floats values;
  __builtin_memcpy(&values, source, sizeof values);
  return values;
}

POPXL_INLINE Floats load(const uint16_t* source) {
  Halves halves;
  __builtin_memcpy(&halves, source, sizeof halves);
  return widen(halves);
}

POPXL_INLINE void store(float* target, Floats values) { __builtin_memcpy(target, &values, sizeof values); }

POPXL_INLINE void store(uint16_t* target, Floats values) {
  const Halves halves = narrow(values);
  __builtin_memcpy(target, &halves, sizeof halves);
}

POPXL_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Reads only the first `count` elements, from 0 to kLanes. The other lanes are zero.
template <class T>
POPXL_INLINE Floats load_first(const T* source, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, source);
  return widen((Halves)_mm256_maskz_loadu_epi16(mask, source));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(source, (__m256i)(lane_numbers() < count));
#endif
  T padded[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) padded[lane] = source[lane];
  return load(padded);
#endif
}

// Writes only the first `count` elements, from 0 to kLanes.
template <class T>
POPXL_INLINE void store_first(T* target, Floats values, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(target, mask, values);
  _mm256_mask_storeu_epi16(target, mask, (__m256i)narrow(values));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskstore_ps(target, (__m256i)(lane_numbers() < count), values);
#endif
  T padded[kLanes];
  store(padded, values);
  for (int lane = 0; lane < count; ++lane) target[lane] = padded[lane];
#endif
}

// Lane i of the result is lane i ^ distance. The distance must be a constant once inlined.
POPXL_INLINE Floats swap_lanes(Floats values, int distance) {
#if defined(__clang__)
  Floats swapped;
  for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = values[lane ^ distance];
  return swapped;
#else
  return __builtin_shuffle(values, lane_numbers() ^ distance);
#endif
}

// Combines all lanes pairwise, in a fixed order.
template <class Combine>
POPXL_INLINE float fold_lanes(Floats values, Combine combine) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    values = combine(values, swap_lanes(values, distance));
  }
  return values[0];
}

POPXL_INLINE float sum_lanes(Floats values) {
  return fold_lanes(values, [](Floats a, Floats b) { return a + b; });
}

}  // namespace popxl::POPXL_ISA
