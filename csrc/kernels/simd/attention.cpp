#include "kernels/attention_loops.h"
#include "kernels/simd/math.h"
#include "kernels/simd/row_parts.h"

namespace popxl::POPXL_ISA {
namespace {

POPXL_INLINE Floats greater_sum(Floats greatest, Floats sums) {
  return at_least(greatest, sums < kInfinity ? sums : splat(kInfinity));
}

float greatest_row(FloatRows values, int64_t rows, int64_t columns) {
  Floats greatest{};
  for (int64_t row = 0; row < rows; ++row) {
    Floats sums{};
    for_each_part(0, columns, [&](auto part) {
      const Floats x = part.read(values.data + row * values.stride, 0);
      sums = multiply_add(x, x, sums);
    });
    greatest = greater_sum(greatest, splat(sum_lanes(sums)));
  }
  return greatest[0];
}

float greatest_column(FloatRows values, int64_t rows, int64_t columns) {
  Floats greatest{};
  for_each_part(0, columns, [&](auto part) {
    const auto square = [&](int64_t row) {
      const Floats x = part.read(values.data + row * values.stride, 0);
      return x * x;
    };
    Floats sums{};
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4)
      sums += (square(row) + square(row + 1)) + (square(row + 2) + square(row + 3));
    for (; row < rows; ++row) sums += square(row);
    greatest = greater_sum(greatest, sums);
  });
  return greatest_lane(greatest);
}

float order(const float* low, float* high, int64_t columns) {
  Floats floor = splat(-kInfinity);
  Ints is_wild{};
  for_each_part(0, columns, [&](auto part) {
    const Floats a = part.read(low, -kInfinity), b = part.read(high, -kInfinity);
    is_wild |= ~((a < kInfinity) & (b < kInfinity));
    floor = at_least(floor, at_most(a, b));
    part.write(high, at_least(a, b));
  });
  return any(is_wild) ? __builtin_nanf("") : greatest_lane(floor);
}

void cover(const float* row, int64_t columns, float threshold, Columns& found) {
  const auto is_below = [&](int64_t column) {
    const Floats x = column + kLanes <= columns
                         ? load(row + column)
                         : Tail{column, static_cast<int>(columns - column)}.read(row, -kInfinity);
    return !any(~(x < threshold));
  };
  int64_t first = 0, last = (columns - 1) / kLanes * kLanes;
  while (first < found.begin && is_below(first)) first += kLanes;
  while (last >= found.end && is_below(last)) last -= kLanes;
  found.begin = lesser(found.begin, first);
  if (last >= found.end) found.end = lesser(last + kLanes, columns);
}

}  // namespace

const AttentionLoops& attention_loops() {
  static constexpr AttentionLoops loops{greatest_row, greatest_column, order, cover};
  return loops;
}

}  // namespace popxl::POPXL_ISA
