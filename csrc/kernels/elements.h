// Moves runs of elements that are known only by their size.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace popxl {

// Returns visit.operator()<size>(), for the size of any dtype.
template <class Visit>
auto visit_size(int64_t size, const Visit& visit) {
  if (size == 1) return visit.template operator()<1>();
  if (size == 2) return visit.template operator()<2>();
  if (size == 4) return visit.template operator()<4>();
  if (size == 8) return visit.template operator()<8>();
  return visit.template operator()<16>();
}

// Copies from Piece to twice Piece bytes, as two pieces that may overlap.
template <int Piece>
inline void copy_both_ends(char* target, const char* source, int64_t bytes) {
  std::memcpy(target, source, Piece);
  std::memcpy(target + bytes - Piece, source + bytes - Piece, Piece);
}

// Like memcpy of at least one byte, without the cost of a call when the run is short.
inline void copy_adjacent(char* target, const char* source, int64_t bytes) {
  if (bytes > 64) {
    std::memcpy(target, source, bytes);
  } else if (bytes > 32) {
    copy_both_ends<32>(target, source, bytes);
  } else if (bytes >= 16) {
    copy_both_ends<16>(target, source, bytes);
  } else if (bytes >= 8) {
    copy_both_ends<8>(target, source, bytes);
  } else if (bytes >= 4) {
    copy_both_ends<4>(target, source, bytes);
  } else if (bytes >= 2) {
    copy_both_ends<2>(target, source, bytes);
  } else {
    *target = *source;
  }
}

// Strides count elements.
template <int Size>
inline void copy_strided(char* target, int64_t target_stride, const char* source, int64_t source_stride,
                         int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(target + i * target_stride * Size, source + i * source_stride * Size, Size);
  }
}

// The C library has the widest stores, so a long run is mostly copied from its own beginning.
template <int Size>
inline void fill_adjacent(char* target, const char* element, int64_t count) {
  constexpr int64_t kPattern = 2048 / Size;
  const int64_t stored = std::min(count, kPattern);
  char value[Size];
  std::memcpy(value, element, Size);
#pragma GCC unroll 4
  for (int64_t i = 0; i < stored; ++i) std::memcpy(target + i * Size, value, Size);
  for (int64_t done = kPattern; done < count; done += kPattern) {
    copy_adjacent(target + done * Size, target, std::min(kPattern, count - done) * Size);
  }
}

// Copies at least one element, in the quickest way that the strides allow.
template <int Size>
inline void copy_run(char* target, int64_t target_stride, const char* source, int64_t source_stride,
                     int64_t count) {
  if (target_stride == 1 && source_stride == 1) return copy_adjacent(target, source, count * Size);
  if (target_stride == 1 && source_stride == 0) return fill_adjacent<Size>(target, source, count);
  copy_strided<Size>(target, target_stride, source, source_stride, count);
}

}  // namespace popxl
