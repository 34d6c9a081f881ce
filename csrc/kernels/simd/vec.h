// The vector types of the instruction set being compiled, and the few operations that need intrinsics.
//
// Files in this folder hold inner loops over plain pointers, all inside popxl::POPXL_ISA. They call no
// standard-library template: the linker would share its one copy with processors that cannot run it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "runtime/formats.h"
#include "runtime/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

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
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

// A vector's worth of elements of type T, as they lie in memory.
template <class T>
using Packed = std::conditional_t<sizeof(T) == 1, Bytes, std::conditional_t<sizeof(T) == 2, Shorts, Words>>;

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

POPXL_INLINE Words zero_extend(Words words) { return words; }

POPXL_INLINE Words zero_extend(Shorts shorts) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)shorts);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

POPXL_INLINE Words zero_extend(Bytes bytes) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)bytes);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
  return __builtin_convertvector(__builtin_convertvector(bytes, Shorts), Words);
#endif
}

// Keeps the low bits of each lane.
template <class Stored>
POPXL_INLINE Stored truncate(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Stored) == kLanes) {
    const __m128i shorts = (__m128i) __builtin_convertvector(words & 0xff, Shorts);
    return (Stored)_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts));
  }
#endif
  return __builtin_convertvector(words, Stored);
}

// These convert between float32 lanes and a stored float type. `narrow` does all the rounding of vectors.
template <class T>
POPXL_INLINE Floats widen(Packed<T> stored) {
  return T::Format::template decode<Floats>(zero_extend(stored));
}

template <class T>
POPXL_INLINE Packed<T> narrow(Floats values) {
  return truncate<Packed<T>>(T::Format::template encode<Words>(values));
}

template <>
POPXL_INLINE Floats widen<float>(Words stored) {
  return (Floats)stored;
}

template <>
POPXL_INLINE Words narrow<float>(Floats values) {
  return (Words)values;
}

// These sets have instructions for float16.
#if defined(__AVX2__) || defined(__aarch64__)
template <>
POPXL_INLINE Floats widen<Float16>(Shorts stored) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)stored);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)stored);
#else
  return vcvt_f32_f16((float16x4_t)stored);
#endif
}

template <>
POPXL_INLINE Shorts narrow<Float16>(Floats values) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  return (Shorts)vcvt_f16_f32(values);
#endif
}
#endif

// Loads and stores need only element alignment.
template <class T>
POPXL_INLINE Floats load(const T* source) {
  Packed<T> stored;
  __builtin_memcpy(&stored, source, sizeof stored);
  return widen<T>(stored);
}

template <class T>
POPXL_INLINE void store(T* target, Floats values) {
  const Packed<T> stored = narrow<T>(values);
  __builtin_memcpy(static_cast<void*>(target), &stored, sizeof stored);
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
  if constexpr (sizeof(T) == 2) return widen<T>((Shorts)_mm256_maskz_loadu_epi16(mask, source));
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
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(target, mask, values);
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(target, mask, (__m256i)narrow<T>(values));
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
