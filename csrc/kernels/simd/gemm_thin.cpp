// Products with a few rows, whose speed is that at which b arrives from memory.
#include "kernels/simd/half_sums.h"

namespace popxl::POPXL_ISA {
namespace {

constexpr int kMaxRows = kRegisters == 32 ? 4 : 3;
// So many rows, or columns, of b are swept together. They lie far apart, so that each goes on where its last
// one ended: the processor fetches a few long streams faster than many short ones.
constexpr int kBand = 6, kDots = 4;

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

// Adds to each row of c a combination of kDepth rows of b, which are `gap` apart.
template <int kRows, int kDepth, class T>
void combine_band(FloatRows a, const T* b, int64_t b_stride, int64_t gap, int64_t columns, FloatRows c,
                  bool add) {
  float factors[kRows][kDepth];
  for (int row = 0; row < kRows; ++row) {
    for (int k = 0; k < kDepth; ++k) factors[row][k] = a.data[row * a.stride + k * gap];
  }
  const auto combine = [&](int64_t column, int lanes) __attribute__((always_inline)) {
    Floats sums[kRows] = {};
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k) {
      const Floats values = load_lanes(b + k * gap * b_stride + column, lanes);
      if constexpr (kNeedsPrefetch<kRows, T>) __builtin_prefetch(b + (k * gap + 1) * b_stride + column);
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
  const int64_t gap = size.depth / kBand;
  const auto band = [&](auto depth, int64_t k) {
    for_row_groups(0, size.rows, [&](auto rows, int64_t row) {
      combine_band<rows.value, depth.value>({a.data + row * a.stride + k, a.stride}, b + k * b_stride,
                                            b_stride, gap, size.columns, {c.data + row * c.stride, c.stride},
                                            add || k > 0);
    });
  };
  for (int64_t k = 0; k < gap; ++k) band(Constant<kBand>{}, k);
  for (int64_t k = gap * kBand; k < size.depth; ++k) band(Constant<1>{}, k);
}

// Multiplies kRows rows of a by kColumns columns of b, which are `gap` apart.
template <int kRows, int kColumns, class T>
POPXL_INLINE void dot_tile(FloatRows a, const T* b, int64_t b_stride, int64_t gap, int64_t depth, FloatRows c,
                           bool add) {
  Floats sums[kRows][kDots] = {};
  const auto step = [&](int64_t k, int lanes) __attribute__((always_inline)) {
    Floats factors[kRows];
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) factors[row] = load_lanes(a.data + row * a.stride + k, lanes);
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column) {
      const Floats values = load_lanes(b + column * gap * b_stride + k, lanes);
      if constexpr (kNeedsPrefetch<kRows, T>) __builtin_prefetch(b + (column * gap + 1) * b_stride + k);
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
    for (int column = 0; column < kColumns; ++column) {
      float& target = c.data[row * c.stride + column * gap];
      target = add ? target + totals[column] : totals[column];
    }
  }
}

template <class T>
void dot_columns_as(const Extents& size, FloatRows a, const T* b, int64_t b_stride, FloatRows c, bool add) {
  const int64_t gap = size.columns / kDots;
  const auto group = [&](auto columns, int64_t column) {
    for_row_groups(0, size.rows, [&](auto rows, int64_t row) {
      dot_tile<rows.value, columns.value>({a.data + row * a.stride, a.stride}, b + column * b_stride,
                                          b_stride, gap, size.depth,
                                          {c.data + row * c.stride + column, c.stride}, add);
    });
  };
  for (int64_t column = 0; column < gap; ++column) group(Constant<kDots>{}, column);
  for (int64_t column = gap * kDots; column < size.columns; ++column) group(Constant<1>{}, column);
}

// Some terms that are added in float32, and then to a float16 running sum.
struct HalfBlock {
  int64_t k, steps, left_in_share;  // the last counts the steps after this block
  bool starts_share, adds;
  uint32_t position;  // of the noise

  // Takes the block's sums for a vector of c at a row and a column. The end of a share goes to c.
  POPXL_INLINE void finish(const HalfSums& half, Floats sum, Floats& running, FloatRows c, int64_t row,
                           int64_t column, int lanes) const {
    if (!starts_share) sum += running;
    if (half.saturate) sum = saturated(sum);
    if (half.offsets) sum = dithered(sum, noise_at(half, position + row * half.row_step + column));
    running = sum = as_float16(sum);
    float* target = c.data + row * c.stride + column;
    if (left_in_share > 0) return;
    lanes == kLanes ? store(target, adds ? sum + load(target) : sum) : store_ragged(target, sum, lanes, adds);
  }

  __attribute__((noinline, cold)) static void store_ragged(float* target, Floats sum, int lanes, bool adds) {
    store_lanes(target, adds ? sum + load_lanes(target, lanes) : sum, lanes);
  }
};

template <class Use>
POPXL_INLINE void for_each_block(int64_t depth, bool add, const HalfSums& half, Use use) {
  const uint32_t* offset = half.offsets;
  for (int64_t k = 0, steps, left_in_share = 0; k < depth; k += steps) {
    const bool starts_share = left_in_share == 0;
    if (starts_share) left_in_share = lesser(half.share, depth - k);
    left_in_share -= steps = lesser(left_in_share, HalfSums::kBlock);
    use(HalfBlock{k, steps, left_in_share, starts_share, add || k >= half.share,
                  half.position + (offset ? *offset++ * half.offset_step : 0)});
  }
}

// For each block it sweeps along some rows of c, with the running sums in memory. terms(row, k, column,
// lanes, sums) adds the products of one step to a few vectors.
template <class Terms>
POPXL_INLINE void sweep_in_half(const Extents& size, FloatRows c, bool add, const HalfSums half,
                                Terms terms) {
  constexpr int kRunning = 4096 / kLanes, kVectors = 4;
  Floats running[kRunning];
  for (int64_t first = 0; first < size.columns; first += kRunning * kLanes) {
    const int64_t end = lesser(first + kRunning * kLanes, size.columns);
    const int64_t rows = kRunning / ((end - first + kLanes - 1) / kLanes);
    for (int64_t top = 0; top < size.rows; top += rows) {
      for_each_block(size.depth, add, half, [&](const HalfBlock block) __attribute__((always_inline)) {
        Floats* next = running;
        for (int64_t row = top; row < lesser(top + rows, size.rows); ++row) {
          const auto sweep = [&](auto vectors, int64_t column, int lanes) __attribute__((always_inline)) {
            Floats sums[vectors.value] = {};
            for (int64_t i = 0; i < block.steps; ++i) terms(row, block.k + i, column, lanes, sums);
#pragma GCC unroll 4
            for (int v = 0; v < vectors.value; ++v)
              block.finish(half, sums[v], *next++, c, row, column + v * kLanes, lanes);
          };
          int64_t column = first;
          for (; column + kVectors * kLanes <= end; column += kVectors * kLanes)
            sweep(Constant<kVectors>{}, column, kLanes);
          for (; column < end; column += kLanes) sweep(Constant<1>{}, column, lesser(kLanes, end - column));
        }
      });
    }
  }
}

void combine_in_half(const Extents& size, FloatRows a, const Matrix& b, FloatRows c, bool add,
                     const HalfSums& half) {
  sweep_in_half(
      size, c, add, half,
      [a, b]<int kVectors>(int64_t row, int64_t k, int64_t column, int lanes, Floats(&sums)[kVectors]) {
        const Float16* y = reinterpret_cast<const Float16*>(b.data) + k * b.row_stride + column;
        const Floats factor = splat(a.data[row * a.stride + k]);
        __builtin_prefetch(y + HalfSums::kBlock * b.row_stride, 0, 2);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          sums[v] = multiply_add(factor, load_lanes(y + v * kLanes, lanes), sums[v]);
      });
}

void lanewise_in_half(const Extents& size, RunTable a, FloatRows b, FloatRows c, bool add,
                      const HalfSums& half) {
  sweep_in_half(
      size, c, add, half,
      [a, b]<int kVectors>(int64_t row, int64_t k, int64_t column, int lanes, Floats(&sums)[kVectors]) {
        const Float16* x =
            static_cast<const Float16*>(a.runs[row * a.row_stride + k * a.column_stride]) + column;
        const float* y = b.data + k * b.stride + column;
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          sums[v] = multiply_add(load_lanes(x + v * kLanes, lanes), load(y + v * kLanes), sums[v]);
      });
}

// A whole block of steps for each of kLanes columns of b.
struct Columns {
  using Spare = Float16[kLanes][HalfSums::kBlock];

  // At an edge of b, they are a copy that zeros pad.
  POPXL_INLINE Columns(const Matrix& b, const Extents& size, int64_t k, int64_t column, Spare& spare)
      : data(reinterpret_cast<const Float16*>(b.data) + column * b.column_stride + k),
        stride(b.column_stride) {
    if (__builtin_expect(column + kLanes <= size.columns && k + HalfSums::kBlock <= size.depth, true)) return;
    copy(data, stride, lesser(size.columns - column, kLanes), lesser(size.depth - k, HalfSums::kBlock),
         spare);
    data = spare[0], stride = HalfSums::kBlock;
  }

  __attribute__((noinline)) static void copy(const Float16* from, int64_t stride, int64_t columns,
                                             int64_t steps, Spare& spare) {
    __builtin_memset(static_cast<void*>(spare), 0, sizeof spare);
    for (int64_t i = 0; i < columns; ++i)
      __builtin_memcpy(spare[i], from + i * stride, steps * sizeof(Float16));
  }

  POPXL_INLINE const Float16* next() {
    asm("" : "+r"(data));  // or every address is worked out before the main loop, and spilled
    return (data += stride) - stride;
  }

  const Float16* data;
  int64_t stride;
};

// Fetches the columns from one on, in the order of memory and as fast as `Columns` are read.
class ColumnPrefetcher {
 public:
  ColumnPrefetcher(const Matrix& b, int64_t depth, int64_t column)
      : column_(reinterpret_cast<const Float16*>(b.data) + column * b.column_stride),
        stride_(b.column_stride),
        depth_(depth) {}

  POPXL_INLINE void advance(int64_t steps) {
    for (int i = 0; i < kLanes / 2; ++i) __builtin_prefetch(column_ + k_ + i * 2 * HalfSums::kBlock, 0, 2);
    for (k_ += steps * kLanes; k_ >= depth_; k_ -= depth_) column_ += stride_;
  }

 private:
  const Float16* column_;
  int64_t stride_, depth_, k_ = 0;
};

// Lane i is the dot product of `steps` factors with column i. Every instruction set adds terms that are 8
// apart, and then 2, 1 and 4.
POPXL_INLINE Floats dot_block(const float* a, Columns columns, int steps) {
  constexpr int kParts = HalfSums::kBlock / kLanes, kCount = kLanes == 4 ? 8 : kLanes;
  Floats factors[kParts], v[kCount];
#pragma GCC unroll 4
  for (int part = 0; part < kParts; ++part) {
    const int left = steps - part * kLanes;
    factors[part] = left > 0 ? load_lanes(a + part * kLanes, lesser(left, kLanes)) : Floats{};
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    const Float16* b = columns.next();
#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part) {
      Floats values = load(b + part * kLanes);
      if (steps < HalfSums::kBlock) values = lane_numbers() + part * kLanes < steps ? values : Floats{};
      Floats& sum = v[(part * kLanes + i) % kCount];
      sum = part * kLanes < kCount ? factors[part] * values : multiply_add(factors[part], values, sum);
    }
  }
  if constexpr (kLanes == 16) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) swap_groups<8>(v[i], v[(i + 8) % kCount]), v[i] += v[(i + 8) % kCount];
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) interleave(v[2 * i], v[2 * i + 1]), v[i] = v[2 * i] + v[2 * i + 1];
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i) swap_groups<2>(v[2 * i], v[2 * i + 1]), v[i] = v[2 * i] + v[2 * i + 1];
  if constexpr (kLanes > 4) swap_groups<4>(v[0], v[1]);
  return v[0] + v[1];
}

// One row cannot repay transposing b.
void dot_row_in_half(const Extents size, const float* a, const Matrix b, FloatRows c, bool add,
                     const HalfSums half) {
  Columns::Spare spare;
  for (int64_t column = 0; column < size.columns; column += kLanes) {
    Floats running = {};
    ColumnPrefetcher prefetcher(b, size.depth, column + kLanes);
    for_each_block(size.depth, add, half, [&](const HalfBlock block) __attribute__((always_inline)) {
      prefetcher.advance(block.steps);
      const Columns columns(b, size, block.k, column, spare);
      const Floats sum = block.steps == HalfSums::kBlock ? dot_block(a + block.k, columns, HalfSums::kBlock)
                                                         : dot_block(a + block.k, columns, block.steps);
      block.finish(half, sum, running, c, 0, column, lesser(kLanes, size.columns - column));
    });
  }
}

// `Columns` as a vector for each step.
struct Steps {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Transposing before widening takes half the shuffles. Vector i ends up with steps i and 8 + i.
  POPXL_INLINE void fill(Columns columns) {
    __m256i v[4][8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i)
      v[0][i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(columns.next()));
#pragma GCC unroll 12
    for (int n = 0; n < 12; ++n) {
      const int stage = n / 4, i = n % 4;
      v[stage + 1][2 * i] = _mm256_unpacklo_epi16(v[stage][i], v[stage][i + 4]);
      v[stage + 1][2 * i + 1] = _mm256_unpackhi_epi16(v[stage][i], v[stage][i + 4]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) values[i] = v[3][i];
  }
  POPXL_INLINE Floats at(int step) const {
    return load(reinterpret_cast<const Float16*>(values + step % 8) + step / 8 * 8);
  }

  __m256i values[8];
#else
  POPXL_INLINE void fill(Columns columns) {
    for (int part = 0; part < HalfSums::kBlock / kLanes; ++part) {
      for (int i = 0; i < kLanes; ++i)
        values[part][i] = load(columns.data + i * columns.stride + part * kLanes);
      transpose(values[part]);
    }
  }
  POPXL_INLINE Floats at(int step) const { return values[step / kLanes][step % kLanes]; }

  Floats values[HalfSums::kBlock / kLanes][kLanes];
#endif
};

// It transposes a few blocks of b at a time, so as to use up cache lines, and passes all rows over each
// block.
void dot_rows_in_half(const Extents size, FloatRows a, const Matrix b, FloatRows c, bool add,
                      const HalfSums half) {
  constexpr int kVectors = 4, kBlocks = 4;
  Columns::Spare spare;
  Steps steps[kBlocks][kVectors];
  Floats running[ThinLoops::kMaxDottedRows][kVectors];
  for (int64_t column = 0; column < size.columns; column += kVectors * kLanes) {
    ColumnPrefetcher prefetcher(b, size.depth, column + kVectors * kLanes);
    int next = 0;
    for_each_block(size.depth, add, half, [&](const HalfBlock block) __attribute__((always_inline)) {
      if (block.starts_share || next == kBlocks) {
        next = 0;
        const int64_t depth = lesser(block.steps + block.left_in_share, kBlocks * HalfSums::kBlock);
#pragma GCC unroll 1
        for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 1
          for (int64_t k = 0; k < depth; k += HalfSums::kBlock) {
            prefetcher.advance(lesser(depth - k, HalfSums::kBlock));
            steps[k / HalfSums::kBlock][v].fill({b, size, block.k + k, column + v * kLanes, spare});
          }
        }
      }
      const Steps* y = steps[next++];
      for_row_groups<2>(0, size.rows, [&](auto rows, int64_t top) __attribute__((always_inline)) {
        Floats sums[rows.value][kVectors] = {};
        const float* x[rows.value];
#pragma GCC unroll 4
        for (int row = 0; row < rows.value; ++row) {
          x[row] = a.data + (top + row) * a.stride + block.k;
          asm("" : "+r"(x[row]), "+r"(y));  // as in `Columns`
        }
#pragma GCC unroll 16
        for (int i = 0; i < HalfSums::kBlock; ++i) {
          if (i >= block.steps) break;
#pragma GCC unroll 8
          for (int n = 0; n < rows.value * kVectors; ++n) {
            Floats& sum = sums[n / kVectors][n % kVectors];
            sum = multiply_add(splat(x[n / kVectors][i]), y[n % kVectors].at(i), sum);
          }
        }
#pragma GCC unroll 8
        for (int n = 0; n < rows.value * kVectors; ++n) {
          const int64_t row = n / kVectors, v = n % kVectors, first = column + v * kLanes;
          if (first < size.columns)
            block.finish(half, sums[row][v], running[top + row][v], c, top + row, first,
                         lesser(kLanes, size.columns - first));
        }
      });
    });
  }
}

void dot_in_half(const Extents& size, FloatRows a, const Matrix& b, FloatRows c, bool add,
                 const HalfSums& half) {
  size.rows == 1 ? dot_row_in_half(size, a.data, b, c, add, half)
                 : dot_rows_in_half(size, a, b, c, add, half);
}

void combine_rows(const Extents& size, FloatRows a, const Matrix& b, FloatRows c, bool add) {
  with_elements(b, [&](const auto* data) { combine_rows_as(size, a, data, b.row_stride, c, add); });
}

void dot_columns(const Extents& size, FloatRows a, const Matrix& b, FloatRows c, bool add) {
  with_elements(b, [&](const auto* data) { dot_columns_as(size, a, data, b.column_stride, c, add); });
}

}  // namespace

const ThinLoops& thin_loops() {
  static constexpr ThinLoops loops{combine_rows, dot_columns, combine_in_half, dot_in_half, lanewise_in_half};
  return loops;
}

}  // namespace popxl::POPXL_ISA
