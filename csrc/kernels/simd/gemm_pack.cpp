// Moves blocks between strided operands of any float format and row-major float32 scratch.
#include "kernels/simd/gemm_lanes.h"

namespace popxl::POPXL_ISA {
namespace {

constexpr int kPanelWidth = kRegisters / 8 * kLanes;  // the micro-kernel's, for which copying is unrolled

// The target's rows are padded when `kPad` is set. Otherwise nothing outside the block is written.
template <bool kPad, class From, class To>
POPXL_INLINE void copy_rows(const From* source, int64_t source_stride, int64_t rows, int64_t columns,
                            To* target, int64_t target_stride) {
  const int64_t whole = columns / kLanes * kLanes;
  const int rest = columns - whole;
  for (int64_t row = 0; row < rows; ++row, source += source_stride, target += target_stride) {
    for (int64_t column = 0; column < whole; column += kLanes) {
      Floats values = load(source + column);
      asm("" : "+r"(column));  // keeps the compiler from calling memcpy for a few vectors
      store(target + column, values);
    }
    if (rest == 0) continue;
    const Floats values = load_first(source + whole, rest);
    kPad ? store(target + whole, values) : store_lanes(target + whole, values, rest);
  }
}

// A whole square of kLanes a side. Unlike the loops of transpose.h, this converts its elements.
template <class From, class To>
POPXL_INLINE void transpose_interior(const From* source, int64_t source_stride, To* target,
                                     int64_t target_stride) {
  Floats square[kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row, source += source_stride) {
    asm("" : "+r"(source));  // or every row's address is worked out before the loops, and spilled
    Floats values = load(source);
#if defined(__AVX2__) && !defined(__AVX512F__)
    asm("" : "+x"(values));  // or the square is copied through the stack
#endif
    square[row] = values;
  }
  transpose(square);
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row, target += target_stride) {
    asm("" : "+r"(target));
    store(target, square[row]);
  }
}

template <bool kPad, class From, class To>
void transpose_edge(const From* source, int64_t source_stride, int rows, int columns, To* target,
                    int64_t target_stride) {
  Floats square[kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    square[row] = row < rows ? load_lanes(source + row * source_stride, columns) : Floats{};
  }
  transpose(square);
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row >= columns) break;
    To* line = target + row * target_stride;
    kPad ? store(line, square[row]) : store_lanes(line, square[row], rows);
  }
}

// `rows` and `columns` describe the source.
template <bool kPad, class From, class To>
void transpose_rows(const From* source, int64_t source_stride, int64_t rows, int64_t columns, To* target,
                    int64_t target_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const From* from = source + row * source_stride;
    int64_t column = 0;
    for (; row + kLanes <= rows && column + kLanes <= columns; column += kLanes)
      transpose_interior(from + column, source_stride, target + column * target_stride + row, target_stride);
    for (; column < columns; column += kLanes) {
      transpose_edge<kPad>(from + column, source_stride, lesser(rows - row, kLanes),
                           lesser(columns - column, kLanes), target + column * target_stride + row,
                           target_stride);
    }
  }
}

template <class T>
void gather_rows(const T* source, const Matrix& layout, int64_t rows, int64_t columns, FloatRows target) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const T* from = source + row * layout.row_stride + column * layout.column_stride;
      const int count = lesser(columns - column, kLanes);
      Packed<T> values{};
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {  // in a register: a load after small stores would stall
        if (lane == count) break;
        std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t> bits;
        __builtin_memcpy(&bits, from + lane * layout.column_stride, sizeof bits);
        values[lane] = bits;
      }
      store(target.data + row * target.stride + column, widen<T>(values));
    }
  }
}

template <class T>
void scatter_rows(FloatRows source, int64_t rows, int64_t columns, T* target, const Matrix& layout) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      T* to = target + row * layout.row_stride + column * layout.column_stride;
      const int count = lesser(columns - column, kLanes);
      T values[kLanes];
      store(values, load_first(source.data + row * source.stride + column, count));
      for (int lane = 0; lane < count; ++lane) to[lane * layout.column_stride] = values[lane];
    }
  }
}

template <class T>
void read_as(const T* source, const Matrix& layout, int64_t rows, int64_t columns, FloatRows target) {
  if (layout.column_stride == 1) {
    copy_rows<true>(source, layout.row_stride, rows, columns, target.data, target.stride);
  } else if (layout.row_stride == 1 && rows > 1) {
    transpose_rows<true>(source, layout.column_stride, columns, rows, target.data, target.stride);
  } else {
    gather_rows(source, layout, rows, columns, target);
  }
}

template <class T>
void read_panels_as(const T* source, const Matrix& layout, int64_t rows, int64_t columns, float* target,
                    int64_t width, int64_t panel_stride) {
  // A row-major source is read a few rows at a time across all panels, which is the order it has in memory.
  constexpr int kBand = 8;
  const int64_t band = layout.column_stride == 1 ? kBand : rows, stride = layout.row_stride;
  for (int64_t row = 0; row < rows; row += band) {
    float* panel = target + row * width;
    int64_t column = 0;
    if (layout.column_stride == 1 && width == kPanelWidth && row + kBand <= rows) {
      for (; column + kPanelWidth <= columns; column += kPanelWidth, panel += panel_stride) {
#pragma GCC unroll 32
        for (int at = 0; at < kBand * kPanelWidth; at += kLanes)
          store(panel + at, load(source + (row + at / kPanelWidth) * stride + column + at % kPanelWidth));
      }
    }
    for (; column < columns; column += width, panel += panel_stride) {
      read_as(source + row * layout.row_stride + column * layout.column_stride, layout,
              lesser(rows - row, band), lesser(columns - column, width), {panel, width});
    }
  }
}

template <class T>
void write_as(FloatRows source, int64_t rows, int64_t columns, T* target, const Matrix& layout) {
  if (layout.column_stride == 1) {
    copy_rows<false>(source.data, source.stride, rows, columns, target, layout.row_stride);
  } else if (layout.row_stride == 1 && rows > 1) {
    transpose_rows<false>(source.data, source.stride, rows, columns, target, layout.column_stride);
  } else {
    scatter_rows(source, rows, columns, target, layout);
  }
}

void read(const Matrix& source, int64_t rows, int64_t columns, FloatRows target) {
  with_elements(source, [&](const auto* data) { read_as(data, source, rows, columns, target); });
}

void read_panels(const Matrix& source, int64_t rows, int64_t columns, float* target, int64_t width,
                 int64_t panel_stride) {
  with_elements(source, [&](const auto* data) {
    read_panels_as(data, source, rows, columns, target, width, panel_stride);
  });
}

void write(FloatRows source, int64_t rows, int64_t columns, const Matrix& target) {
  with_elements(target, [&](auto* data) { write_as(source, rows, columns, data, target); });
}

void join_runs(FloatRows source, int64_t lines, int64_t step, int64_t length, int64_t rows,
               FloatRows target) {
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t at = 0; at < length; at += kLanes) {
      const float* from = source.data + line * source.stride + at;
      float* to = target.data + line * length + at;
#pragma GCC unroll 4
      for (int64_t row = 0; row < rows; ++row) store(to + row * target.stride, load(from + row * step));
    }
  }
}

void add_up(float* values, int64_t length, int64_t count, int64_t stride) {
  for (int64_t at = 0; at < length; at += kLanes) {
    const int lanes = lesser(length - at, kLanes);
    Floats sum = load_lanes(values + at, lanes);
    for (int64_t part = 1; part < count; ++part) sum += load_lanes(values + part * stride + at, lanes);
    store_lanes(values + at, sum, lanes);
  }
}

}  // namespace

const PackLoops& pack_loops() {
  static constexpr PackLoops loops{read, read_panels, write, join_runs, add_up};
  return loops;
}

}  // namespace popxl::POPXL_ISA
