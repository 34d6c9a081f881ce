#include "kernels/softmax.h"

#include "kernels/simd/math.h"
#include "kernels/simd/row_parts.h"

namespace popxl::POPXL_ISA {
namespace {

constexpr int kUnroll = 4;

// Calls visit(part) over a row, and passes combine() the results, several at a time to shorten its chain.
template <class Visit, class Combine>
POPXL_INLINE Floats fold_row(int64_t begin, int64_t end, Floats total, Visit visit, Combine combine) {
  for (; begin + kUnroll * kLanes <= end; begin += kUnroll * kLanes) {
    Floats terms[kUnroll];
    visit(terms, Whole{begin});
    total = combine(total, combine(combine(terms[0], terms[1]), combine(terms[2], terms[3])));
  }
  for_each_part(begin, end, [&](auto part) {
    Floats terms[1];
    visit(terms, part);
    total = combine(total, terms[0]);
  });
  return total;
}

// Calls visit(term, its part) for terms that start at `first`.
template <int kCount, class Part, class Visit>
POPXL_INLINE void for_each_term(Floats (&terms)[kCount], Part first, Visit visit) {
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i, first.column += kLanes) visit(terms[i], first);
}

// A long row is added in blocks, which keeps the rounding error small.
template <class Visit>
POPXL_INLINE float sum_row(int64_t columns, Visit visit) {
  constexpr int64_t kBlock = 128 * kLanes;
  double total = 0;
  for (int64_t begin = 0; begin < columns; begin += kBlock) {
    const auto add = [](Floats a, Floats b) { return a + b; };
    total += sum_lanes(fold_row(begin, lesser(begin + kBlock, columns), Floats{}, visit, add));
  }
  return static_cast<float>(total);
}

// It may skip a NaN, which reaches every result through the sum.
template <class T>
POPXL_INLINE float row_maximum(const T* row, int64_t columns) {
  const auto read = [&](auto& terms, auto first) {
    for_each_term(terms, first, [&](Floats& term, auto part) { term = part.read(row, -kInfinity); });
  };
  return greatest_lane(
      fold_row(0, columns, splat(-kInfinity), read, [](Floats a, Floats b) { return at_least(a, b); }));
}

// 2^32 e^x for x up to 0. The factor cancels in a softmax, and spares this the care that subnormals need.
constexpr int kExpShift = 32;
POPXL_INLINE Floats shifted_exp(Floats x) {
  constexpr float kBias = kRounder + 127 + kExpShift, kLeast = -110.2f;  // there the power of two is 0
  x = at_least(x, splat(kLeast));
  const Floats biased = multiply_add(x, splat(kLog2E), splat(kBias)), n = biased - kBias;
  const Floats r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  return polynomial(r, 1.0f, 1.0f, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366277f, 0.0013870724f) *
         (Floats)((Words)biased << 23);
}

template <class R>
POPXL_INLINE Floats rounded(Floats values) {
  return widen<R>(narrow<R>(values));
}

template <class T>
POPXL_INLINE T* row_at(RowsOf rows, int64_t row) {
  return reinterpret_cast<T*>(rows.data) + row * rows.stride;
}

// Rows of up to kVectors vectors, of which only the last may be partial, have passes without inner loops.
template <class T, class Y, class R, int kVectors>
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
    for (Floats& term : terms[row]) term = shifted_exp(term);
  }
  for (int64_t row = 0; row < rows; ++row) {
    Floats sums = terms[row][kLast];
    for (int i = 0; i < kLast; ++i) sums += terms[row][i];
    const float factor = 1.0f / sum_lanes(sums);
    for (int i = 0; i < kLast; ++i) store(row_at<Y>(y, row) + i * kLanes, rounded<R>(terms[row][i] * factor));
    tail.write(row_at<Y>(y, row), rounded<R>(terms[row][kLast] * factor));
  }
}

// Reads T, rounds to R and writes Y.
template <class T, class Y, class R>
[[gnu::flatten]] void forward(const RowsOf* operands, int64_t rows, int64_t columns, float* scratch) {
  const RowsOf x = operands[0], y = operands[1];
  if (columns <= kLanes) return forward_short<T, Y, R, 1>(x, y, rows, columns);
  if (columns <= 2 * kLanes) return forward_short<T, Y, R, 2>(x, y, rows, columns);
  const int64_t pitch = (columns + kLanes - 1) & -kLanes;
  const bool keeps = rows * pitch <= kSoftmaxScratch;
  float maxima[kMaxGroupRows], sums[kMaxGroupRows];
  for (int64_t row = 0; row < rows; ++row) maxima[row] = row_maximum(row_at<T>(x, row), columns);
  for (int64_t row = 0; row < rows; ++row) {
    const T* from = row_at<T>(x, row);
    const Floats maximum = splat(maxima[row]);
    sums[row] = sum_row(columns, [&](auto& terms, auto first) {
      for_each_term(terms, first, [&](Floats& term, auto part) {
        term = shifted_exp(part.read(from, -kInfinity) - maximum);
      });
      // This pass is long enough to hide the memory traffic of the other two.
      for (size_t byte = 0; byte < sizeof terms; byte += 64) {
        prefetch(from + first.column, rows * x.stride + byte / sizeof(float));
        prefetch(row_at<Y>(y, row) + first.column, byte / sizeof(float));
      }
      if (!keeps) return;
      for_each_term(terms, first,
                    [&](Floats& term, auto part) { store(scratch + row * pitch + part.column, term); });
    });
  }
  for (int64_t row = 0; row < rows; ++row) {
    const Floats factor = splat(1.0f / sums[row]);
    Y* to = row_at<Y>(y, row);
    for_each_part(0, columns, [&](auto part) {
      const Floats term = keeps ? load(scratch + row * pitch + part.column)
                                : shifted_exp(part.read(row_at<T>(x, row), -kInfinity) - maxima[row]);
      part.write(to, rounded<R>(term * factor));
    });
  }
}

template <class T, class R>
[[gnu::flatten]] void backward(const RowsOf* operands, int64_t rows, int64_t columns, float*) {
  const RowsOf ys = operands[0], gs = operands[1], dxs = operands[2];
  float sums[kMaxGroupRows];
  for (int64_t row = 0; row < rows; ++row) {
    const T *y = row_at<T>(ys, row), *g = row_at<T>(gs, row);
    sums[row] = sum_row(columns, [&](auto& terms, auto first) {
      for_each_term(terms, first, [&](Floats& term, auto part) { term = part.read(y, 0) * part.read(g, 0); });
    });
  }
  for (int64_t row = 0; row < rows; ++row) {
    const T *y = row_at<T>(ys, row), *g = row_at<T>(gs, row);
    const Floats sum = splat(sums[row]);
    for_each_part(0, columns, [&](auto part) {
      part.write(row_at<T>(dxs, row), rounded<R>(part.read(y, 0) * (part.read(g, 0) - sum)));
    });
  }
}

template <class T>
[[gnu::flatten]] void exp_sums(const RowsOf* operands, int64_t rows, int64_t columns, float*) {
  const RowsOf x = operands[0];
  float maxima[kMaxGroupRows];
  for (int64_t row = 0; row < rows; ++row) maxima[row] = row_maximum(row_at<T>(x, row), columns);
  for (int64_t row = 0; row < rows; ++row) {
    const T* from = row_at<T>(x, row);
    const Floats maximum = splat(maxima[row]);
    const float sum = sum_row(columns, [&](auto& terms, auto first) {
      for_each_term(terms, first, [&](Floats& term, auto part) {
        term = shifted_exp(part.read(from, -kInfinity) - maximum);
      });
      for (size_t byte = 0; byte < sizeof terms; byte += 64) {
        prefetch(from + first.column, rows * x.stride + byte / sizeof(float));
      }
    });
    if (sum != sum) {
      for_each_part(0, columns, [&](auto part) {
        if (const Floats values = part.read(from, 0); any(values != values)) maxima[row] = sum;
      });
    }
    *row_at<float>(operands[1], row) = maxima[row];
    *row_at<float>(operands[2], row) = sum / (1ll << kExpShift);
  }
}

}  // namespace

SoftmaxLoops softmax_loops(DType dtype) {
  return visit_vector_float(dtype, []<class T>(T) {
    return SoftmaxLoops{forward<T, T, float>, backward<T, float>,       forward<float, float, T>,
                        backward<float, T>,   forward<T, float, float>, exp_sums<T>};
  });
}

}  // namespace popxl::POPXL_ISA
