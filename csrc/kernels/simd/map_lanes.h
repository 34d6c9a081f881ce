// How each dtype of up to four bytes fills a vector's 32-bit lanes, and the loop around a function of
// vectors.
#pragma once

#include "kernels/map_loop.h"
#include "kernels/simd/math.h"

namespace popxl::POPXL_ISA {

typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

POPXL_INLINE Words zero_extend(Words words) { return words; }

POPXL_INLINE Words zero_extend(Halves halves) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

POPXL_INLINE Words zero_extend(Bytes bytes) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)bytes);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
  return __builtin_convertvector(__builtin_convertvector(bytes, Halves), Words);
#endif
}

// Keeps the low bits of each lane.
template <class Stored>
POPXL_INLINE Stored truncate(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Stored) == kLanes) {
    const __m128i halves = (__m128i) __builtin_convertvector(words & 0xff, Halves);
    return (Stored)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
  }
#endif
  return __builtin_convertvector(words, Stored);
}

// A format has the vector types of its elements in memory and in lanes, and converts between them.
struct Float32Format {
  using Stored = Words;
  using Lanes = Floats;
  static POPXL_INLINE Lanes decode(Stored stored) { return (Floats)stored; }
  static POPXL_INLINE Stored encode(Lanes lanes) { return (Words)lanes; }
};

struct Float16Format {
  using Stored = Halves;
  using Lanes = Floats;
  static POPXL_INLINE Lanes decode(Stored stored) { return widen(stored); }
  static POPXL_INLINE Stored encode(Lanes lanes) { return narrow(lanes); }
};

// There is no infinity and no negative zero: the sign bit alone is NaN.
template <int kMantissa, uint32_t kBias>
struct Float8Format {
  using Stored = Bytes;
  using Lanes = Floats;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127 - kBias) << 23, kLeastNormal = kRebias + (1 << 23);

  static POPXL_INLINE Lanes decode(Stored stored) {
    const Words bits = zero_extend(stored), magnitude = bits & 0x7f;
    const Floats normal = (Floats)((magnitude << kDropped) + kRebias);
    const Floats subnormal = 2.0f * normal - (Floats)(Words{} + kLeastNormal);
    const Floats value = with_sign(magnitude >> kMantissa == 0 ? subnormal : normal, (Floats)(bits << 24));
    return bits == 0x80 ? splat(__builtin_nanf("")) : value;
  }

  static POPXL_INLINE Stored encode(Lanes lanes) {
    const Words magnitude = (Words)abs(lanes);
    // The last place of this number is a subnormal's, so adding it rounds as needed.
    const Words rounder = Words{} + kLeastNormal + (kDropped << 23);
    const Words subnormal = (Words)(abs(lanes) + (Floats)rounder) - rounder;
    const Words half_up = (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
    const Words code = magnitude < kLeastNormal ? subnormal : (magnitude - kRebias + half_up) >> kDropped;
    const Words signed_code = code == 0 ? code : code | ((Words)lanes >> 24 & 0x80);
    return truncate<Bytes>(code > 0x7f ? Words{} + 0x80 : signed_code);
  }
};

// Lanes are Ints for a signed dtype, and otherwise Words.
template <class StoredVector, class LaneVector>
struct IntegerFormat {
  using Stored = StoredVector;
  using Lanes = LaneVector;
  static constexpr int kSpareBits = 32 - 8 * sizeof(Stored) / kLanes;
  static constexpr bool kSigned = __is_same(Lanes, Ints);

  static POPXL_INLINE Lanes decode(Stored stored) {
    if constexpr (kSigned) return (Ints)(zero_extend(stored) << kSpareBits) >> kSpareBits;
    return (Lanes)zero_extend(stored);
  }
  static POPXL_INLINE Stored encode(Lanes lanes) { return truncate<Stored>((Words)lanes); }
};

using Int32Format = IntegerFormat<Words, Ints>;
using UInt32Format = IntegerFormat<Words, Words>;

// Lanes are masks, as a comparison gives.
struct BoolFormat {
  using Stored = Bytes;
  using Lanes = Ints;
  static POPXL_INLINE Lanes decode(Stored stored) { return zero_extend(stored) != 0; }
  static POPXL_INLINE Stored encode(Lanes lanes) { return truncate<Bytes>((Words)lanes & 1); }
};

template <class Stored>
inline constexpr int64_t kElementSize = sizeof(Stored) / kLanes;

template <class T>
POPXL_INLINE T read(int64_t address) {
  T value;
  __builtin_memcpy(&value, reinterpret_cast<const char*>(address), sizeof value);
  return value;
}

template <class T>
POPXL_INLINE void write(int64_t address, T value) {
  __builtin_memcpy(reinterpret_cast<char*>(address), &value, sizeof value);
}

// Fills every lane with the element at the address.
template <class Stored>
POPXL_INLINE Stored read_one(int64_t address) {
  auto element = Stored{}[0];
  __builtin_memcpy(&element, reinterpret_cast<const char*>(address), sizeof element);
  return Stored{} + element;
}

// Reads `count` elements, fewer than a vector holds. The other lanes are arbitrary.
template <class Stored>
POPXL_INLINE Stored read_first(int64_t address, int count) {
  [[maybe_unused]] const void* source = reinterpret_cast<const void*>(address);
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(Stored) == 64) return (Stored)_mm512_maskz_loadu_epi32(mask, source);
  if constexpr (sizeof(Stored) == 32) return (Stored)_mm256_maskz_loadu_epi16(mask, source);
  if constexpr (sizeof(Stored) == 16) return (Stored)_mm_maskz_loadu_epi8(mask, source);
#else
#if defined(__AVX2__)
  if constexpr (sizeof(Stored) == 32) return (Stored)load_first(static_cast<const float*>(source), count);
#endif
  Stored stored = read_one<Stored>(address);
  if (count > 1) __builtin_memcpy(&stored, source, count * kElementSize<Stored>);
  return stored;
#endif
}

template <class Stored>
POPXL_INLINE void write_first(int64_t address, Stored stored, int count) {
#if defined(__AVX512F__)
  void* target = reinterpret_cast<void*>(address);
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(Stored) == 64) _mm512_mask_storeu_epi32(target, mask, (__m512i)stored);
  if constexpr (sizeof(Stored) == 32) _mm256_mask_storeu_epi16(target, mask, (__m256i)stored);
  if constexpr (sizeof(Stored) == 16) _mm_mask_storeu_epi8(target, mask, (__m128i)stored);
#else
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes - 1 && lane < count; ++lane) {
    write(address + lane * kElementSize<Stored>, stored[lane]);
  }
#endif
}

// Walks the rows of a place.
class Cursor {
 public:
  POPXL_INLINE explicit Cursor(const Place& place) : place_(place), address_(place.address) {}

  // Hiding the address stops the compiler from setting up a web of derived ones, which costs more than a
  // short loop does.
  POPXL_INLINE void begin_row() { asm("" : "+r"(address_)); }
  POPXL_INLINE void next_row() { address_ += place_.row_stride; }

  template <class Stored>
  POPXL_INLINE int64_t address_of(int64_t column) const {
    return address_ + column * kElementSize<Stored>;
  }

 private:
  const Place& place_;
  int64_t address_;
};

// Reads one argument of a loop. A scalar has one element per row.
template <class Format, bool kScalar = false>
class Reader : public Cursor {
  using Stored = typename Format::Stored;
  using Lanes = typename Format::Lanes;

 public:
  using Cursor::Cursor;

  POPXL_INLINE void begin_row() {
    Cursor::begin_row();
    if constexpr (kScalar) scalar_ = Format::decode(read_one<Stored>(address_of<Stored>(0)));
  }

  POPXL_INLINE Lanes at(int64_t column) const {
    if constexpr (kScalar) return scalar_;
    return Format::decode(read<Stored>(address_of<Stored>(column)));
  }

  POPXL_INLINE Lanes first_at(int64_t column, int count) const {
    if constexpr (kScalar) return scalar_;
    return Format::decode(read_first<Stored>(address_of<Stored>(column), count));
  }

 private:
  Lanes scalar_{};
};

// An op of one or two instructions is worth unrolling, where the vectors are wide enough to be the limit.
template <class Result>
inline constexpr int kCheapUnroll = sizeof(typename Result::Stored) == sizeof(Words) && kLanes > 4 ? 4 : 1;

template <int kUnroll, class Result, class Function, class... Readers>
POPXL_INLINE void apply_to_rows(Cursor target, Extent extent, Readers... readers) {
  using Stored = typename Result::Stored;
  while (true) {
    target.begin_row();
    (readers.begin_row(), ...);
    int64_t column = 0;
    if constexpr (kUnroll > 1) {
      for (; column + kUnroll * kLanes <= extent.columns; column += kUnroll * kLanes) {
        Stored results[kUnroll];
        for (int i = 0; i < kUnroll; ++i)
          results[i] = Result::encode(Function{}(readers.at(column + i * kLanes)...));
        for (int i = 0; i < kUnroll; ++i) write(target.address_of<Stored>(column + i * kLanes), results[i]);
      }
      asm("" : "+r"(column));
    }
    for (; column + kLanes <= extent.columns; column += kLanes) {
      write(target.address_of<Stored>(column), Result::encode(Function{}(readers.at(column)...)));
    }
    if (const int rest = extent.columns & (kLanes - 1)) {
      column = extent.columns - rest;
      const Stored last = Result::encode(Function{}(readers.first_at(column, rest)...));
      write_first(target.address_of<Stored>(column), last, rest);
    }
    if (--extent.rows == 0) return;
    target.next_row();
    (readers.next_row(), ...);
  }
}

template <int kUnroll, class Result, class Function, class A, class B = void, class C = void>
[[gnu::flatten]] void vector_loop(const Place* places, const Wiring& wiring, Extent extent) {
  const Cursor target(places[wiring.target]);
  const auto arg = [&](int i) -> const Place& { return places[wiring.args[i]]; };
  if constexpr (__is_same(B, void)) {
    apply_to_rows<kUnroll, Result, Function>(target, extent, A(arg(0)));
  } else if constexpr (__is_same(C, void)) {
    apply_to_rows<kUnroll, Result, Function>(target, extent, A(arg(0)), B(arg(1)));
  } else {
    apply_to_rows<kUnroll, Result, Function>(target, extent, A(arg(0)), B(arg(1)), C(arg(2)));
  }
}

template <class Format, class Result = Format, class Function>
Loop unary(Function) {
  return vector_loop<1, Result, Function, Reader<Format>>;
}

// For an op that costs much more than spreading a scalar, or that seldom has one.
template <class Format, class Function>
Loop plain_binary(const LoopKey& key, Function) {
  return key.scalars == 0 ? vector_loop<1, Format, Function, Reader<Format>, Reader<Format>> : nullptr;
}

template <class Format, class Result = Format, class Function>
Loop binary(const LoopKey& key, Function) {
  using Vector = Reader<Format>;
  using Scalar = Reader<Format, true>;
  constexpr int kUnroll = kCheapUnroll<Result>;
  if (key.scalars == 1) return vector_loop<kUnroll, Result, Function, Scalar, Vector>;
  if (key.scalars == 2) return vector_loop<kUnroll, Result, Function, Vector, Scalar>;
  return vector_loop<kUnroll, Result, Function, Vector, Vector>;
}

template <class Format>
Loop comparison(const LoopKey& key) {
  using V = typename Format::Lanes;
  if (key.op == MapOp::Equal) return binary<Format, BoolFormat>(key, [](V a, V b) { return a == b; });
  if (key.op == MapOp::Greater) return binary<Format, BoolFormat>(key, [](V a, V b) { return a > b; });
  if (key.op == MapOp::GreaterEqual) return binary<Format, BoolFormat>(key, [](V a, V b) { return a >= b; });
  return nullptr;
}

}  // namespace popxl::POPXL_ISA
