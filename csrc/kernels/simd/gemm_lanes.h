// Lane operations for the matrix product: partial loads and stores, and transposition.
#pragma once

#include "kernels/gemm_loops.h"
#include "kernels/simd/vec.h"

namespace popxl::POPXL_ISA {

// Calls use(data) with a pointer to the matrix's storage type.
template <class Use>
POPXL_INLINE void with_elements(const Matrix& matrix, Use use) {
  visit_vector_float(matrix.dtype, [&]<class T>(T) { use(reinterpret_cast<T*>(matrix.data)); });
}

template <class T>
__attribute__((noinline)) Floats load_first_out_of_line(const T* source, int count) {
  return load_first(source, count);
}

// Like load_first and store_first, but free when `count` is known to be kLanes.
template <class T>
POPXL_INLINE Floats load_lanes(const T* source, int count) {
  if (count == kLanes) return load(source);
  // Without a masked load it takes a loop, which is too much code to repeat in every unrolled tail.
  constexpr bool kMasked = kLanes == 16 || (kLanes == 8 && sizeof(T) == 4);
  return kMasked ? load_first(source, count) : load_first_out_of_line(source, count);
}

template <class T>
POPXL_INLINE void store_lanes(T* target, Floats values, int count) {
  if (count == kLanes) return store(target, values);
  if constexpr (kLanes == 16) return store_first(target, values, count);
  // AVX2's masked store is microcoded on AMD, and slower than pieces of 4, 2 and 1.
  T lanes[kLanes];
  store(lanes, values);
#pragma GCC unroll 4
  for (int piece = kLanes / 2; piece > 0; piece /= 2) {
    const int at = count & -2 * piece;
    if (count & piece) __builtin_memcpy(target + at, lanes + at, piece * sizeof(T));
  }
}

// Picks lanes from `a` followed by `b`. The choice must be a constant once inlined.
POPXL_INLINE Floats pick_lanes(Floats a, Floats b, Ints choice) {
#if defined(__clang__)
  Floats picked;
  for (int lane = 0; lane < kLanes; ++lane) {
    picked[lane] = choice[lane] < kLanes ? a[choice[lane]] : b[choice[lane] - kLanes];
  }
  return picked;
#else
  return __builtin_shuffle(a, b, choice);
#endif
}

// Within each group of four lanes, turns a0 a1 a2 a3 and b0 b1 b2 b3 into a0 b0 a1 b1 and a2 b2 a3 b3.
POPXL_INLINE void interleave(Floats& a, Floats& b) {
  const Ints lane = lane_numbers(), choice = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * kLanes;
  const Floats low = pick_lanes(a, b, choice);
  b = pick_lanes(a, b, choice + 2);
  a = low;
}

// Swaps a's odd groups of `kGroup` lanes with b's even ones.
template <int kGroup>
POPXL_INLINE void swap_groups(Floats& a, Floats& b) {
  const Ints lane = lane_numbers(), choice = (lane & ~kGroup) + (lane & kGroup) * (kLanes / kGroup);
  const Floats low = pick_lanes(a, b, choice);
  b = pick_lanes(a, b, choice + kGroup);
  a = low;
}

// Transposes the 4 x 4 matrix that four vectors hold in each group of four lanes.
POPXL_INLINE void transpose_fours(Floats* rows) {
  Floats a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  interleave(a, b);
  interleave(c, d);
  swap_groups<2>(a, c);
  swap_groups<2>(b, d);
  rows[0] = a, rows[1] = c, rows[2] = b, rows[3] = d;
}

template <int kGroup>
POPXL_INLINE void transpose_groups(Floats (&rows)[kLanes]) {
  if constexpr (kGroup < kLanes) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if (!(row & kGroup)) swap_groups<kGroup>(rows[row], rows[row | kGroup]);
    }
    transpose_groups<2 * kGroup>(rows);
  }
}

POPXL_INLINE void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int row = 0; row < kLanes; row += 4) transpose_fours(rows + row);
  transpose_groups<4>(rows);
}

// Lane i of the result, for i below 4, is the sum of all lanes of vectors[i].
POPXL_INLINE Floats sum_lanes_of_four(Floats a, Floats b, Floats c, Floats d) {
  interleave(a, b);
  interleave(c, d);
  Floats first = a + b, second = c + d;
  swap_groups<2>(first, second);
  Floats sums = first + second;
#pragma GCC unroll 2
  for (int distance = 4; distance < kLanes; distance *= 2) {
    sums += pick_lanes(sums, sums, lane_numbers() ^ distance);
  }
  return sums;
}

}  // namespace popxl::POPXL_ISA
