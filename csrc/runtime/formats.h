// How each float that is narrower than float32 is stored, widened and rounded.
//
// A format decodes its bits to float32, exactly, and encodes a float32 by rounding to nearest, ties to even.
// Each is written once for scalars and vectors: Float and Word are float and uint32_t, or vectors of them.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"

#define POPXL_INLINE inline __attribute__((always_inline))

namespace popxl {

inline constexpr uint32_t kSignBit = 0x80000000, kInfinityBits = 0x7f800000;  // of float32

template <class To, class From>
POPXL_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

// Shifts out the low bits, rounding to nearest, ties to even.
template <int kDropped, class Word>
POPXL_INLINE Word round_off(Word bits) {
  return (bits + ((1u << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
}

struct Float16Format {
  using Bits = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  // 0.5 has the last place of a subnormal, so adding it to one leaves its ten bits, rounded, at the bottom.
  static constexpr uint32_t kHalf = 0x3f000000;

  template <class Float, class Word>
  static POPXL_INLINE Float decode(Word bits) {
    const Word magnitude = bits & 0x7fff, normal = (magnitude << 13) + kRebias;
    const Word value = magnitude < 0x400     ? bits_as<Word>(bits_as<Float>(magnitude | kHalf) - 0.5f)
                       : magnitude >= 0x7c00 ? normal + kRebias
                                             : normal;
    return bits_as<Float>(value | (bits & 0x8000) << 16);
  }

  template <class Word, class Float>
  static POPXL_INLINE Word encode(Float value) {
    const Word bits = bits_as<Word>(value), magnitude = bits & ~kSignBit;
    const Word special = magnitude > kInfinityBits ? Word{} + 0x7e00 : Word{} + 0x7c00;
    const Word code = magnitude >= 0x47800000  ? special
                      : magnitude < 0x38800000 ? bits_as<Word>(bits_as<Float>(magnitude) + 0.5f) - kHalf
                                               : round_off<13>(magnitude - kRebias);
    return code | (bits >> 16 & 0x8000);
  }
};

// The upper half of a float32.
struct BFloat16Format {
  using Bits = uint16_t;

  template <class Float, class Word>
  static POPXL_INLINE Float decode(Word bits) {
    return bits_as<Float>(bits << 16);
  }

  template <class Word, class Float>
  static POPXL_INLINE Word encode(Float value) {
    const Word bits = bits_as<Word>(value);
    return value != value ? bits >> 16 | 0x40 : round_off<16>(bits);  // rounding could make a NaN a number
  }
};

// There is no infinity and no negative zero: the sign bit alone is NaN.
template <int kMantissa, uint32_t kBias>
struct Float8Format {
  using Bits = uint8_t;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127 - kBias) << 23, kMinNormal = kRebias + (1 << 23);

  template <class Float, class Word>
  static POPXL_INLINE Float decode(Word bits) {
    const Word magnitude = bits & 0x7f, normal = (magnitude << kDropped) + kRebias;
    const Word subnormal = bits_as<Word>(2.0f * bits_as<Float>(normal) - bits_as<float>(kMinNormal));
    const Word value = (magnitude >> kMantissa == 0 ? subnormal : normal) | (bits << 24 & kSignBit);
    return bits_as<Float>(bits == 0x80 ? Word{} + 0x7fc00000 : value);
  }

  template <class Word, class Float>
  static POPXL_INLINE Word encode(Float value) {
    const Word bits = bits_as<Word>(value), magnitude = bits & ~kSignBit;
    // The last place of this number is a subnormal's, so adding it rounds as needed.
    constexpr uint32_t kRounder = kMinNormal + (kDropped << 23);
    const Word subnormal = bits_as<Word>(bits_as<Float>(magnitude) + bits_as<float>(kRounder)) - kRounder;
    const Word code = magnitude < kMinNormal ? subnormal : round_off<kDropped>(magnitude - kRebias);
    const Word signed_code = code == 0 ? code : code | (bits >> 24 & 0x80);
    return code > 0x7f ? Word{} + 0x80 : signed_code;
  }
};

// One stored element. simd/vec.h loads and stores vectors of them.
template <class ElementFormat>
struct NarrowFloat {
  using Format = ElementFormat;
  typename Format::Bits bits;

  NarrowFloat() = default;
  POPXL_INLINE explicit NarrowFloat(float value) : bits(Format::template encode<uint32_t>(value)) {}
  POPXL_INLINE explicit operator float() const { return Format::template decode<float>(uint32_t{bits}); }
};

using Float16 = NarrowFloat<Float16Format>;
using BFloat16 = NarrowFloat<BFloat16Format>;
using Float8_143 = NarrowFloat<Float8Format<3, 8>>;
using Float8_152 = NarrowFloat<Float8Format<2, 16>>;

#define POPXL_VISIT_CASE(Name, name, Type) \
  case DType::Name:                        \
    return visit(Type{});

// Returns visit(T{}) for the storage type T of a dtype in kVectorFloat. Kernels get their loops this way.
template <class Visit>
POPXL_INLINE auto visit_vector_float(DType dtype, const Visit& visit) {
  switch (dtype) {
    POPXL_VECTOR_FLOATS(POPXL_VISIT_CASE)
    default:
      __builtin_unreachable();
  }
}

}  // namespace popxl
