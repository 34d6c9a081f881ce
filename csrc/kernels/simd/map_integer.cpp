// The map's loops for the common ops on int32 and uint32.
#include "kernels/simd/map_lanes.h"

namespace popxl::POPXL_ISA {
namespace {

// The instructions of AVX2 and later shift every bit out for a count of 32 or more.
POPXL_INLINE Words shift_left(Words x, Words count) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_sllv_epi32(0xffff, (__m512i)x, (__m512i)count);
#elif defined(__AVX2__)
  return (Words)_mm256_sllv_epi32((__m256i)x, (__m256i)count);
#else
  return count < 32 ? x << (count & 31) : Words{};
#endif
}

POPXL_INLINE Words shift_right(Words x, Words count) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_srlv_epi32(0xffff, (__m512i)x, (__m512i)count);
#elif defined(__AVX2__)
  return (Words)_mm256_srlv_epi32((__m256i)x, (__m256i)count);
#else
  return count < 32 ? x >> (count & 31) : Words{};
#endif
}

POPXL_INLINE Ints shift_right(Ints x, Ints count) { return x >> ((Words)count < 32 ? count : Ints{} + 31); }

// Both counts are scalars.
Loop rotate_loop() {
  using F = UInt32Format;
  using Rotate =
      decltype([](Words x, Words left, Words right) { return shift_left(x, left) | shift_right(x, right); });
  return vector_loop<kCheapUnroll<F>, F, Rotate, Reader<F>, Reader<F, true>, Reader<F, true>>;
}

// The ops that treat signed and unsigned integers alike.
Loop wrapping_loop(const LoopKey& key) {
  using enum MapOp;
  using F = UInt32Format;
  using V = Words;
  // clang-format off
  switch (key.op) {
    case Add: return binary<F>(key, [](V a, V b) { return a + b; });
    case Sub: return binary<F>(key, [](V a, V b) { return a - b; });
    case Mul: return binary<F>(key, [](V a, V b) { return a * b; });
    case BitwiseAnd: return binary<F>(key, [](V a, V b) { return a & b; });
    case BitwiseOr: return binary<F>(key, [](V a, V b) { return a | b; });
    case BitwiseXor: return binary<F>(key, [](V a, V b) { return a ^ b; });
    case ShiftLeft: return binary<F>(key, [](V a, V b) { return shift_left(a, b); });
    case Rotate: return rotate_loop();
    default: return nullptr;
  }
  // clang-format on
}

template <class F>
Loop integer_loop(const LoopKey& key) {
  using enum MapOp;
  using V = typename F::Lanes;
  if (const Loop loop = wrapping_loop(key)) return loop;
  // clang-format off
  switch (key.op) {
    case Maximum: return plain_binary<F>(key, [](V a, V b) { return a > b ? a : b; });
    case Minimum: return plain_binary<F>(key, [](V a, V b) { return a < b ? a : b; });
    case ShiftRight: return binary<F>(key, [](V a, V b) { return shift_right(a, b); });
    default: return comparison<F>(key);
  }
  // clang-format on
}

Loop find(const LoopKey& key) {
  if (key.dtype == DType::Int32) return integer_loop<Int32Format>(key);
  return key.dtype == DType::UInt32 ? integer_loop<UInt32Format>(key) : nullptr;
}

}  // namespace

const LoopFinder& integer_loops() {
  static const LoopFinder finder = find;
  return finder;
}

}  // namespace popxl::POPXL_ISA
