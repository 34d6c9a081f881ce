#include "kernels/softmax.h"

#include "kernels/simd/math.h"
#include "kernels/simd/row_parts.h"

namespace popxl::POPXL_ISA {
namespace {

// Adds term(part) over a row. A long row is added in blocks, which keeps the rounding error small.
template <class Term>
POPXL_INLINE float sum_row(int64_t columns, Term term) {
  constexpr int64_t kBlock = 64 * kLanes;
  const auto sum_block = [&](int64_t begin, int64_t end) {
    Floats sums{};
    for_each_part(begin, end, [&](auto part) { sums += term(part); });
    return sum_lanes(sums);
  };
  if (columns <= kBlock) return sum_block(0, columns);
  double total = 0;
  for (int64_t begin = 0; begin < columns; begin += kBlock) {
    total += sum_block(begin, begin + kBlock < columns ? begin + kBlock : columns);
  }
  return static_cast<float>(total);
}

POPXL_INLINE float greatest_lane(Floats values) {
  return fold_lanes(values, [](Floats a, Floats b) { return at_least(a, b); });
}

// It may skip a NaN, which reaches every result through the sum.
template <class T>
POPXL_INLINE float row_maximum(const T* row, int64_t columns) {
  Floats greatest = splat(-kInfinity);
  for_each_part(0, columns, [&](auto part) { greatest = at_least(greatest, part.read(row, -kInfinity)); });
  return greatest_lane(greatest);
}

template <class T>
POPXL_INLINE T* row_at(RowsOf rows, int64_t row) {
  return reinterpret_cast<T*>(rows.data) + row * rows.stride;
}

// Rows of up to kVectors vectors, of which only the last may be partial, have passes without inner loops.
template <class T, int kVectors>
POPXL_INLINE void forward_short(RowsOf x, RowsOf y, int64_t rows, int64_t columns) {
  constexpr int kLast = kVectors - 1;
  const Tail tail{kLast * kLanes, static_cast<int>(columns - kLast * kLanes)};
  Floats terms[kMaxGroupRows][kVectors];
  for (int64_t row = 0; row < rows; ++row) {
    Floats greatest = terms[row][kLast] = tail.read(row_at<T>(x, row), -kInfinity);
    for (int i = 0; i < kLast; ++i) {
      terms[row][i] = load(row_at<T>(x, row) + i * kLanes);
      greatest = at_least(greatest, terms[row][i]);
    }
    const float maximum = greatest_lane(greatest);
    for (Floats& term : terms[row]) term -= maximum;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (Floats& term : terms[row]) term = exp_of_negative(term);
  }
  for (int64_t row = 0; row < rows; ++row) {
    Floats sums = terms[row][kLast];
    for (int i = 0; i < kLast; ++i) sums += terms[row][i];
    const float factor = 1.0f / sum_lanes(sums);
    for (int i = 0; i < kLast; ++i) store(row_at<T>(y, row) + i * kLanes, terms[row][i] * factor);
    tail.write(row_at<T>(y, row), terms[row][kLast] * factor);
  }
}

template <class T>
[[gnu::flatten]] void forward(const RowsOf* operands, int64_t rows, int64_t columns, float* scratch) {
  const RowsOf x = operands[0], y = operands[1];
  if (columns <= kLanes) return forward_short<T, 1>(x, y, rows, columns);
  if (columns <= 2 * kLanes) return forward_short<T, 2>(x, y, rows, columns);
  const int64_t pitch = (columns + kLanes - 1) & -kLanes;
  const bool keeps = rows * pitch <= kSoftmaxScratch;
  float maxima[kMaxGroupRows], sums[kMaxGroupRows];
  const auto exponential = [&](int64_t row, auto part) {
    return exp_of_negative(part.read(row_at<T>(x, row), -kInfinity) - maxima[row]);
  };

  for (int64_t row = 0; row < rows; ++row) maxima[row] = row_maximum(row_at<T>(x, row), columns);
  for (int64_t row = 0; row < rows; ++row) {
    sums[row] = sum_row(columns, [&](auto part) {
      const Floats term = exponential(row, part);
      // This pass is long enough to hide the memory traffic of the other two.
      prefetch(row_at<T>(x, row) + part.column, rows * x.stride);
      prefetch(row_at<T>(y, row) + part.column, 0);
      if (keeps) store(scratch + row * pitch + part.column, term);
      return term;
    });
  }
  for (int64_t row = 0; row < rows; ++row) {
    const Floats factor = splat(1.0f / sums[row]);
    for_each_part(0, columns, [&](auto part) {
      const Floats term = keeps ? load(scratch + row * pitch + part.column) : exponential(row, part);
      part.write(row_at<T>(y, row), term * factor);
    });
  }
}

template <class T>
[[gnu::flatten]] void backward(const RowsOf* operands, int64_t rows, int64_t columns, float*) {
  const RowsOf ys = operands[0], gs = operands[1], dxs = operands[2];
  float sums[kMaxGroupRows];
  for (int64_t row = 0; row < rows; ++row) {
    const T *y = row_at<T>(ys, row), *g = row_at<T>(gs, row);
    sums[row] = sum_row(columns, [&](auto part) { return part.read(y, 0) * part.read(g, 0); });
  }
  for (int64_t row = 0; row < rows; ++row) {
    const T *y = row_at<T>(ys, row), *g = row_at<T>(gs, row);
    const Floats sum = splat(sums[row]);
    for_each_part(0, columns, [&](auto part) {
      part.write(row_at<T>(dxs, row), part.read(y, 0) * (part.read(g, 0) - sum));
    });
  }
}

}  // namespace

SoftmaxLoops softmax_loops(DType dtype) {
  return visit_vector_float(dtype, []<class T>(T) { return SoftmaxLoops{forward<T>, backward<T>}; });
}

}  // namespace popxl::POPXL_ISA
