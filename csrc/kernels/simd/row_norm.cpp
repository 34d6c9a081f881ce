// A group of rows goes through each pass together. It stays in cache between them, so memory is read once,
// and the latencies of short rows overlap.
#include "kernels/row_norm.h"

#include "kernels/simd/row_parts.h"

namespace popxl::POPXL_ISA {
namespace {

constexpr int64_t kMaxGroupRows = 16, kGroupElements = 1024;

POPXL_INLINE int64_t group_size(int64_t columns) {
  return lesser(kMaxGroupRows, (kGroupElements + columns - 1) / columns);
}

// The means over a row of N terms, which add(part, sums) adds to N vectors. Two sets of those take turns, to
// hide the latency of addition. A long row is added in blocks, which keeps the rounding error small.
template <int N, class Add>
POPXL_INLINE void row_means(int64_t columns, float (&means)[N], Add add) {
  constexpr int64_t kBlock = 128 * kLanes;
  double totals[N] = {};
  for (int64_t column = 0; column < columns;) {
    const int64_t end = lesser(column + kBlock, columns);
    Floats even[N] = {}, odd[N] = {};
    for (; column + 2 * kLanes <= end; column += 2 * kLanes) {
      add(Whole{column}, even);
      add(Whole{column + kLanes}, odd);
    }
    for_each_part(column, end, [&](auto part) { add(part, even); });
    for (int i = 0; i < N; ++i) totals[i] += sum_lanes(even[i] + odd[i]);
    column = end;
  }
  const double share = 1.0 / columns;
  for (int i = 0; i < N; ++i) means[i] = static_cast<float>(totals[i] * share);
}

// Deviations are taken from a first, rounded mean. Their own mean then corrects both them and the variance,
// which so stays accurate however far the row lies from zero.
struct Statistics {
  float rough_mean;
  float correction;
  float factor;

  template <class T>
  POPXL_INLINE void begin(const NormRows& rows, const T* x) {
    float mean[1] = {};
    if (rows.centred) {
      row_means(rows.columns, mean, [&](auto part, Floats* sums) { sums[0] += part.read(x, 0); });
    }
    rough_mean = mean[0];
  }

  // Adds to sums 0 and 1, and returns the deviations, which are zero beyond the row.
  template <class T, class Part>
  POPXL_INLINE Floats add_moments(const T* x, Part part, Floats* sums) const {
    const Floats deviation = part.read(x, rough_mean) - rough_mean;
    sums[0] += deviation;
    sums[1] = multiply_add(deviation, deviation, sums[1]);
    return deviation;
  }

  POPXL_INLINE void finish(const NormRows& rows, const float* means) {
    correction = rows.centred ? means[0] : 0;
    const float variance = means[1] - correction * correction;
    factor = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + rows.eps);
  }

  POPXL_INLINE Floats standardised(Floats x) const { return (x - rough_mean - correction) * factor; }
};

template <class T>
[[gnu::flatten]] void forward(const NormRows& given, const void* given_bias, void* result) {
  const NormRows rows = given;
  const int64_t columns = rows.columns, group = group_size(columns);
  const T *weight = static_cast<const T*>(rows.weight), *bias = static_cast<const T*>(given_bias);
  Statistics statistics[kMaxGroupRows];
  for (int64_t first = 0; first < rows.rows; first += group) {
    const int64_t count = lesser(group, rows.rows - first);
    const T* xs = static_cast<const T*>(rows.x) + first * columns;
    T* ys = static_cast<T*>(result) + first * columns;
    for (int64_t row = 0; row < count; ++row) statistics[row].begin(rows, xs + row * columns);
    for (int64_t row = 0; row < count; ++row) {
      float means[2];
      row_means(columns, means, [&](auto part, Floats* sums) {
        statistics[row].add_moments(xs + row * columns, part, sums);
      });
      statistics[row].finish(rows, means);
    }
    for (int64_t row = 0; row < count; ++row) {
      const Statistics own = statistics[row];
      const T* x = xs + row * columns;
      for_each_part(0, columns, [&](auto part) {
        prefetch(x + part.column, group * columns);
        Floats y = own.standardised(part.read(x, 0));
        if (weight) y *= part.read(weight, 0);
        if (bias) y += part.read(bias, 0);
        part.write(ys + row * columns, y);
      });
    }
  }
}

// With z the standardised row and u = dy * weight, dx = factor * (u - mean(u) - z * mean(u * z)).
template <class T>
[[gnu::flatten]] void backward(const NormRows& given, const void* gradient, void* result, float* weight_sums,
                               float* bias_sums) {
  const NormRows rows = given;
  const int64_t columns = rows.columns, group = group_size(columns);
  const T* weight = static_cast<const T*>(rows.weight);
  const auto weighted = [&](Floats dy, auto part) { return weight ? dy * part.read(weight, 0) : dy; };
  Statistics statistics[kMaxGroupRows];
  float shifts[kMaxGroupRows], slopes[kMaxGroupRows];
  for (int64_t first = 0; first < rows.rows; first += group) {
    const int64_t count = lesser(group, rows.rows - first);
    const T* xs = static_cast<const T*>(rows.x) + first * columns;
    const T* dys = static_cast<const T*>(gradient) + first * columns;
    T* dxs = static_cast<T*>(result) + first * columns;
    for (int64_t row = 0; row < count; ++row) statistics[row].begin(rows, xs + row * columns);
    for (int64_t row = 0; row < count; ++row) {
      Statistics& own = statistics[row];
      float means[4];
      row_means(columns, means, [&](auto part, Floats* sums) {
        const Floats u = weighted(part.read(dys + row * columns, 0), part);
        sums[2] += u;
        sums[3] = multiply_add(u, own.add_moments(xs + row * columns, part, sums), sums[3]);
      });
      own.finish(rows, means);
      shifts[row] = rows.centred ? means[2] : 0;
      slopes[row] = (means[3] - own.correction * shifts[row]) * own.factor;
    }
    for (int64_t row = 0; row < count; ++row) {
      const Statistics own = statistics[row];
      const float shift = shifts[row], slope = slopes[row];
      const T *x = xs + row * columns, *dys_row = dys + row * columns;
      for_each_part(0, columns, [&](auto part) {
        const int64_t at = part.column;
        prefetch(x + at, group * columns);
        prefetch(dys_row + at, group * columns);
        const Floats z = own.standardised(part.read(x, 0)), dy = part.read(dys_row, 0);
        part.write(dxs + row * columns, (weighted(dy, part) - shift - z * slope) * own.factor);
        if (!weight) return;
        store(weight_sums + at, multiply_add(dy, z, load(weight_sums + at)));
        store(bias_sums + at, dy + load(bias_sums + at));
      });
    }
  }
}

template <class T>
void add_up(const float* sums, int64_t count, int64_t pitch, int64_t columns, void* result) {
  for_each_part(0, columns, [&](auto part) {
    Floats total{};
    for (int64_t i = 0; i < count; ++i) total += load(sums + i * pitch + part.column);
    part.write(static_cast<T*>(result), total);
  });
}

}  // namespace

RowNormLoops row_norm_loops(DType dtype) {
  return visit_vector_float(dtype,
                            []<class T>(T) { return RowNormLoops{forward<T>, backward<T>, add_up<T>}; });
}

}  // namespace popxl::POPXL_ISA
