#include "kernels/simd/transpose.h"

#include "kernels/simd/vec.h"

namespace popxl::POPXL_ISA {
namespace {

// Every instruction set interleaves 16 bytes in one step, and memory is the limit before wider vectors help.
typedef uint16_t Row16 __attribute__((vector_size(16)));
typedef uint32_t Row32 __attribute__((vector_size(16)));
typedef uint64_t Row64 __attribute__((vector_size(16)));

#if defined(__clang__)
#define POPXL_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define POPXL_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a){__VA_ARGS__})
#endif

POPXL_INLINE Row16 zip_low(Row16 a, Row16 b) { return POPXL_SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
POPXL_INLINE Row16 zip_high(Row16 a, Row16 b) { return POPXL_SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15); }
POPXL_INLINE Row32 zip_low(Row32 a, Row32 b) { return POPXL_SHUFFLE(a, b, 0, 4, 1, 5); }
POPXL_INLINE Row32 zip_high(Row32 a, Row32 b) { return POPXL_SHUFFLE(a, b, 2, 6, 3, 7); }
POPXL_INLINE Row64 zip_low(Row64 a, Row64 b) { return POPXL_SHUFFLE(a, b, 0, 2); }
POPXL_INLINE Row64 zip_high(Row64 a, Row64 b) { return POPXL_SHUFFLE(a, b, 1, 3); }

// Zipping the first half of the rows with the second, log2(side) times, transposes a square.
template <class T, class Row>
POPXL_INLINE void transpose_square(T* target, int64_t target_row, const T* source, int64_t source_column) {
  constexpr int kSide = sizeof(Row) / sizeof(T);
  Row rows[kSide], zipped[kSide];
  for (int i = 0; i < kSide; ++i) __builtin_memcpy(&rows[i], source + i * source_column, sizeof(Row));
#pragma GCC unroll 3
  for (int round = 1; round < kSide; round *= 2) {
    for (int i = 0; i < kSide / 2; ++i) {
      zipped[2 * i] = zip_low(rows[i], rows[i + kSide / 2]);
      zipped[2 * i + 1] = zip_high(rows[i], rows[i + kSide / 2]);
    }
    for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
  }
  for (int i = 0; i < kSide; ++i) __builtin_memcpy(target + i * target_row, &rows[i], sizeof(Row));
}

// The last square in each direction steps back to fit, and so copies some elements twice.
template <class T, class Row>
void transpose_squares(T* target, int64_t target_row, const T* source, int64_t source_column, int64_t rows,
                       int64_t columns) {
  constexpr int kSide = sizeof(Row) / sizeof(T);
  for (int64_t next_row = 0; next_row < rows; next_row += kSide) {
    const int64_t row = next_row + kSide <= rows ? next_row : rows - kSide;
    for (int64_t next_column = 0; next_column < columns; next_column += kSide) {
      const int64_t column = next_column + kSide <= columns ? next_column : columns - kSide;
      transpose_square<T, Row>(target + row * target_row + column, target_row,
                               source + column * source_column + row, source_column);
    }
  }
}

// Planes to pixels, and back. With the channel count fixed, the compiler finds the shuffles.
template <int Channels, class T>
void interleave(T* __restrict pixels, const T* __restrict planes, int64_t plane_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    for (int channel = 0; channel < Channels; ++channel) {
      pixels[i * Channels + channel] = planes[channel * plane_stride + i];
    }
  }
}

template <int Channels, class T>
void deinterleave(T* __restrict planes, int64_t plane_stride, const T* __restrict pixels, int64_t count) {
#if !defined(__clang__)
#pragma GCC ivdep
#endif
  for (int64_t i = 0; i < count; ++i) {
    for (int channel = 0; channel < Channels; ++channel) {
      planes[channel * plane_stride + i] = pixels[i * Channels + channel];
    }
  }
}

template <class T>
void transpose_elements(T* target, int64_t target_row, const T* source, int64_t source_column, int64_t rows,
                        int64_t columns) {
  if (rows > columns) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        target[row * target_row + column] = source[column * source_column + row];
      }
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      target[row * target_row + column] = source[column * source_column + row];
    }
  }
}

template <class T, class Row>
void transpose(char* target_bytes, const char* source_bytes, int64_t rows, int64_t columns,
               const CopyStrides& strides) {
  constexpr int kSide = sizeof(Row) / sizeof(T);
  T* target = reinterpret_cast<T*>(target_bytes);
  const T* source = reinterpret_cast<const T*>(source_bytes);
  const int64_t target_row = strides.target_row, source_column = strides.source_column;
  if (rows >= kSide && columns >= kSide) {
    return transpose_squares<T, Row>(target, target_row, source, source_column, rows, columns);
  }
  if (target_row == columns) {
    if (columns == 2) return interleave<2>(target, source, source_column, rows);
    if (columns == 3) return interleave<3>(target, source, source_column, rows);
    if (columns == 4) return interleave<4>(target, source, source_column, rows);
  }
  if (source_column == rows) {
    if (rows == 2) return deinterleave<2>(target, target_row, source, columns);
    if (rows == 3) return deinterleave<3>(target, target_row, source, columns);
    if (rows == 4) return deinterleave<4>(target, target_row, source, columns);
  }
  transpose_elements(target, target_row, source, source_column, rows, columns);
}

}  // namespace

CopyTile transpose_loop(int64_t size) {
  if (size == 2) return transpose<uint16_t, Row16>;
  if (size == 4) return transpose<uint32_t, Row32>;
  return size == 8 ? transpose<uint64_t, Row64> : nullptr;
}

}  // namespace popxl::POPXL_ISA
