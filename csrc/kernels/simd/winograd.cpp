// Winograd's transforms. Each applies a small matrix to the columns of a square, and then to its rows.
#include "kernels/simd/gemm_lanes.h"
#include "kernels/simd/math.h"
#include "kernels/winograd_loops.h"

namespace popxl::POPXL_ISA {
namespace {

// Products of two such values, summed over any number of channels, are far from overflow.
constexpr float kBound = 0x1p50f;

template <int kSize>
struct Strip {
  Floats at[kSize];
};

POPXL_INLINE Strip<4> of_filter(const Strip<3>& g) {
  const Floats ends = g.at[0] + g.at[2];
  return {g.at[0], (ends + g.at[1]) * 0.5f, (ends - g.at[1]) * 0.5f, g.at[2]};
}

POPXL_INLINE Strip<4> of_patch(const Strip<4>& d) {
  return {d.at[0] - d.at[2], d.at[1] + d.at[2], d.at[2] - d.at[1], d.at[1] - d.at[3]};
}

POPXL_INLINE Strip<2> of_sums(const Strip<4>& m) {
  return {m.at[0] + m.at[1] + m.at[2], m.at[1] - m.at[2] - m.at[3]};
}

// `target(row, column)` is where that run of the result starts.
template <int kFrom, int kTo, Strip<kTo> (*kTransform)(const Strip<kFrom>&), class Target>
POPXL_INLINE void transform_runs(FloatRows source, int64_t length, Target target) {
  const auto transform = [&](int64_t at, int lanes) __attribute__((always_inline)) {
    Strip<kFrom> rows[kTo];
#pragma GCC unroll 4
    for (int column = 0; column < kFrom; ++column) {
      Strip<kFrom> given;
#pragma GCC unroll 4
      for (int row = 0; row < kFrom; ++row)
        given.at[row] = load_lanes(source.data + (row * kFrom + column) * source.stride + at, lanes);
      const Strip<kTo> made = kTransform(given);
#pragma GCC unroll 4
      for (int row = 0; row < kTo; ++row) rows[row].at[column] = made.at[row];
    }
#pragma GCC unroll 4
    for (int row = 0; row < kTo; ++row) {
      const Strip<kTo> made = kTransform(rows[row]);
#pragma GCC unroll 4
      for (int column = 0; column < kTo; ++column)
        store_lanes(target(row, column) + at, made.at[column], lanes);
    }
  };
  int64_t at = 0;
  for (; at + kLanes <= length; at += kLanes) transform(at, kLanes);
  if (at < length) transform(at, length - at);
}

void transform_filters(FloatRows taps, int64_t length, FloatRows target) {
  transform_runs<3, 4, of_filter>(
      taps, length, [&](int row, int column) { return target.data + (4 * row + column) * target.stride; });
}

void transform_patches(FloatRows patches, int64_t rows, int64_t length) {
  for (float* patch = patches.data; rows > 0; --rows, patch += patches.stride) {
    transform_runs<4, 4, of_patch>({patch, length}, length,
                                   [&](int row, int column) { return patch + (4 * row + column) * length; });
  }
}

void transform_sums(FloatRows sums, int64_t rows, int64_t length, FloatRows upper, FloatRows lower) {
  for (int64_t tile = 0; tile < rows; ++tile) {
    transform_runs<4, 2, of_sums>({sums.data + tile * sums.stride, length}, length, [&](int row, int column) {
      const FloatRows& line = row == 0 ? upper : lower;
      return line.data + (2 * tile + column) * line.stride;
    });
  }
}

bool are_bounded(FloatRows values, int64_t rows, int64_t length) {
  Ints bounded = Ints{} - 1;
  for (const float* row = values.data; rows > 0; --rows, row += values.stride) {
    int64_t at = 0;
    for (; at + kLanes <= length; at += kLanes) bounded &= abs(load(row + at)) < kBound;
    if (at < length) bounded &= abs(load_first(row + at, length - at)) < kBound;
  }
  return !any(~bounded);
}

}  // namespace

const WinogradLoops& winograd_loops() {
  static constexpr WinogradLoops loops{transform_filters, transform_patches, transform_sums, are_bounded};
  return loops;
}

}  // namespace popxl::POPXL_ISA
