// Products with a few rows, whose speed is that at which b arrives from memory.
#include "kernels/simd/half_sums.h"

namespace popxl::POPXL_ISA {
namespace {

constexpr int kMaxRows = kRegisters == 32 ? 4 : 3;
constexpr int kBand = 8;  // rows of b that are swept together
constexpr int kDots = 4;  // columns of b that are swept together

// The more instructions a cache line of b takes, the fewer loads the processor has under way by itself.
template <int kRows, class T>
constexpr bool kNeedsPrefetch = kRows > 1 || sizeof(T) == 2;

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls use(Constant<rows>, first row) on groups of rows.
template <int kRows = kMaxRows, class Use>
POPXL_INLINE void for_row_groups(int64_t row, int64_t rows, Use use) {
  for (; row + kRows <= rows; row += kRows) use(Constant<kRows>{}, row);
  if constexpr (kRows > 1) for_row_groups<kRows - 1>(row, rows, use);
}

// Adds to each row of c a combination of kDepth rows of b.
template <int kRows, int kDepth, class T>
void combine_band(FloatRows a, const T* b, int64_t b_stride, int64_t columns, FloatRows c, bool add) {
  float factors[kRows][kDepth];
  for (int row = 0; row < kRows; ++row) {
    for (int k = 0; k < kDepth; ++k) factors[row][k] = a.data[row * a.stride + k];
  }
  const auto combine = [&](int64_t column, int lanes) __attribute__((always_inline)) {
    Floats sums[kRows] = {};
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k) {
      const Floats values = load_lanes(b + k * b_stride + column, lanes);
      if constexpr (kNeedsPrefetch<kRows, T>) __builtin_prefetch(b + (k + kBand) * b_stride + column);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        sums[row] = multiply_add(splat(factors[row][k]), values, sums[row]);
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      float* target = c.data + row * c.stride + column;
      if (add) sums[row] += load_lanes(target, lanes);
      store_lanes(target, sums[row], lanes);
    }
  };
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) combine(column, kLanes);
  if (column < columns) combine(column, (columns - column) % kLanes);
}

template <class T>
void combine_rows_as(const Extents& size, FloatRows a, const T* b, int64_t b_stride, FloatRows c, bool add) {
  const auto band = [&](auto depth, int64_t k) {
    for_row_groups(0, size.rows, [&](auto rows, int64_t row) {
      combine_band<rows.value, depth.value>({a.data + row * a.stride + k, a.stride}, b + k * b_stride,
                                            b_stride, size.columns, {c.data + row * c.stride, c.stride},
                                            add || k > 0);
    });
  };
  int64_t k = 0;
  for (; k + kBand <= size.depth; k += kBand) band(Constant<kBand>{}, k);
  for (; k < size.depth; ++k) band(Constant<1>{}, k);
}

// Multiplies kRows rows of a by kColumns columns of b.
template <int kRows, int kColumns, class T>
POPXL_INLINE void dot_tile(FloatRows a, const T* b, int64_t b_stride, int64_t depth, FloatRows c, bool add) {
  Floats sums[kRows][kDots] = {};
  const auto step = [&](int64_t k, int lanes) __attribute__((always_inline)) {
    Floats factors[kRows];
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) factors[row] = load_lanes(a.data + row * a.stride + k, lanes);
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column) {
      const Floats values = load_lanes(b + column * b_stride + k, lanes);
      if constexpr (kNeedsPrefetch<kRows, T>) __builtin_prefetch(b + (column + 2 * kDots) * b_stride + k);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        sums[row][column] = multiply_add(factors[row], values, sums[row][column]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) step(k, kLanes);
  if (k < depth) step(k, (depth - k) % kLanes);
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
    const Floats totals = sum_lanes_of_four(sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
    float* target = c.data + row * c.stride;
    for (int column = 0; column < kColumns; ++column) {
      target[column] = add ? target[column] + totals[column] : totals[column];
    }
  }
}

template <class T>
void dot_columns_as(const Extents& size, FloatRows a, const T* b, int64_t b_stride, FloatRows c, bool add) {
  const auto group = [&](auto columns, int64_t column) {
    for_row_groups(0, size.rows, [&](auto rows, int64_t row) {
      dot_tile<rows.value, columns.value>({a.data + row * a.stride, a.stride}, b + column * b_stride,
                                          b_stride, size.depth, {c.data + row * c.stride + column, c.stride},
                                          add);
    });
  };
  int64_t column = 0;
  for (; column + kDots <= size.columns; column += kDots) group(Constant<kDots>{}, column);
  for (; column < size.columns; ++column) group(Constant<1>{}, column);
}

// For each block of the depth it sweeps along a row of c, with the running sums in memory.
template <class T, bool kLanewise>
void sweep_in_half(const Extents& size, const Matrix& a, const Matrix& b, FloatRows c, bool add,
                   const HalfSums& half) {
  constexpr int kWidth = 2048, kVectors = 4;
  Floats running[kWidth / kLanes];
  const int64_t a_step = a.column_stride, b_step = b.row_stride;
  for (int64_t first = 0; first < size.columns; first += kWidth) {
    const int64_t columns = lesser(kWidth, size.columns - first);
    for (int64_t row = 0; row < size.rows; ++row) {
      const uint32_t* offset = half.offsets;
      for (int64_t k = 0, steps, left_in_share = 0; k < size.depth; k += steps) {
        const bool starts_share = left_in_share == 0, adds = add || k >= half.share;
        if (starts_share) left_in_share = lesser(half.share, size.depth - k);
        left_in_share -= steps = lesser(left_in_share, HalfSums::kBlock);
        const uint32_t position =
            half.position + row * half.row_step + first + (offset ? *offset++ * half.offset_step : 0);
        const auto sweep = [&](auto vectors, int64_t column, int lanes) __attribute__((always_inline)) {
          const float* x = reinterpret_cast<const float*>(a.data) + row * a.row_stride + k * a_step;
          const T* y = reinterpret_cast<const T*>(b.data) + k * b_step + first + column;
          Floats sums[vectors.value] = {};
          for (int64_t i = 0; i < steps; ++i, x += a_step, y += b_step) {
            if (!kLanewise) __builtin_prefetch(y + HalfSums::kBlock * b_step, 0, 2);
#pragma GCC unroll 4
            for (int v = 0; v < vectors.value; ++v) {
              const Floats factor =
                  kLanewise ? load_lanes(x + first + column + v * kLanes, lanes) : splat(*x);
              sums[v] = multiply_add(factor, load_lanes(y + v * kLanes, lanes), sums[v]);
            }
          }
#pragma GCC unroll 4
          for (int v = 0; v < vectors.value; ++v, column += kLanes) {
            Floats sum = starts_share ? sums[v] : sums[v] + running[column / kLanes];
            if (half.saturate) sum = saturated(sum);
            if (offset) sum = dithered(sum, noise_at(half, position + column));
            running[column / kLanes] = sum = as_float16(sum);
            float* target = c.data + row * c.stride + first + column;
            if (left_in_share == 0) store_lanes(target, adds ? sum + load_lanes(target, lanes) : sum, lanes);
          }
        };
        int64_t column = 0;
        for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes)
          sweep(Constant<kVectors>{}, column, kLanes);
        for (; column < columns; column += kLanes)
          sweep(Constant<1>{}, column, lesser(kLanes, columns - column));
      }
    }
  }
}

void combine_rows(const Extents& size, FloatRows a, const Matrix& b, FloatRows c, bool add) {
  with_elements(b, [&](const auto* data) { combine_rows_as(size, a, data, b.row_stride, c, add); });
}

void dot_columns(const Extents& size, FloatRows a, const Matrix& b, FloatRows c, bool add) {
  with_elements(b, [&](const auto* data) { dot_columns_as(size, a, data, b.column_stride, c, add); });
}

}  // namespace

const ThinLoops& thin_loops() {
  static constexpr ThinLoops loops{combine_rows, dot_columns, sweep_in_half<Float16, false>,
                                   sweep_in_half<float, true>};
  return loops;
}

}  // namespace popxl::POPXL_ISA
