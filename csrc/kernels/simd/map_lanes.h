// How each dtype of up to four bytes fills a vector's 32-bit lanes, and the loop around a vector function.
#pragma once

#include "kernels/map_loop.h"
#include "kernels/simd/math.h"
#include "runtime/visit_dtype.h"

namespace popxl::POPXL_ISA {

// Converts elements of type T between their vector in memory and their vector of lanes.
template <class T>
struct Codec {
  using Stored = Packed<T>;
  using Lanes = Floats;
  static POPXL_INLINE Lanes decode(Stored stored) { return widen<T>(stored); }
  static POPXL_INLINE Stored encode(Lanes lanes) { return narrow<T>(lanes); }
};

template <IsInteger T>
struct Codec<T> {
  using Stored = Packed<T>;
  using Lanes = std::conditional_t<std::is_signed_v<T>, Ints, Words>;
  static constexpr int kSpareBits = 32 - 8 * sizeof(T);

  static POPXL_INLINE Lanes decode(Stored stored) {
    if constexpr (std::is_signed_v<T>) return (Ints)(zero_extend(stored) << kSpareBits) >> kSpareBits;
    return (Lanes)zero_extend(stored);
  }
  static POPXL_INLINE Stored encode(Lanes lanes) { return truncate<Stored>((Words)lanes); }
};

// Lanes are masks, as a comparison gives.
template <>
struct Codec<Bool> {
  using Stored = Bytes;
  using Lanes = Ints;
  static POPXL_INLINE Lanes decode(Stored stored) { return zero_extend(stored) != 0; }
  static POPXL_INLINE Stored encode(Lanes lanes) { return truncate<Bytes>((Words)lanes & 1); }
};

// A count outside the width shifts every bit out, as the instructions of AVX2 and later do.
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

  // Hiding the address stops the compiler from deriving many others, which slows a short loop.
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
template <class Elements, bool kScalar = false>
class Reader : public Cursor {
  using Stored = typename Elements::Stored;
  using Lanes = typename Elements::Lanes;

 public:
  using Cursor::Cursor;

  POPXL_INLINE void begin_row() {
    Cursor::begin_row();
    if constexpr (kScalar) scalar_ = Elements::decode(read_one<Stored>(address_of<Stored>(0)));
  }

  POPXL_INLINE Lanes at(int64_t column) const {
    if constexpr (kScalar) return scalar_;
    return Elements::decode(read<Stored>(address_of<Stored>(column)));
  }

  POPXL_INLINE Lanes first_at(int64_t column, int count) const {
    if constexpr (kScalar) return scalar_;
    return Elements::decode(read_first<Stored>(address_of<Stored>(column), count));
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
[[gnu::flatten]] void vector_loop(const Place* places, const PlaceIndices& indices, Extent extent) {
  const Cursor target(places[indices.target]);
  const auto arg = [&](int i) -> const Place& { return places[indices.args[i]]; };
  if constexpr (__is_same(B, void)) {
    apply_to_rows<kUnroll, Result, Function>(target, extent, A(arg(0)));
  } else if constexpr (__is_same(C, void)) {
    apply_to_rows<kUnroll, Result, Function>(target, extent, A(arg(0)), B(arg(1)));
  } else {
    apply_to_rows<kUnroll, Result, Function>(target, extent, A(arg(0)), B(arg(1)), C(arg(2)));
  }
}

}  // namespace popxl::POPXL_ISA
