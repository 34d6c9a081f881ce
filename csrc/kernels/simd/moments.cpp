// Sums over a block of pixels. A few rows at a time are read across all the channels, in the order of memory.
#include "kernels/moments_loops.h"
#include "kernels/simd/row_parts.h"

namespace popxl::POPXL_ISA {
namespace {

constexpr int64_t kOriginRows = 16, kBandRows = 8;

template <class T, bool kHasDy>
POPXL_INLINE void add_band(const T* x, int64_t x_stride, const T* dy, int64_t dy_stride, int64_t rows,
                           int64_t channels, MomentSums<float>& sums) {
  for_each_part(0, channels, [&](auto part) __attribute__((always_inline)) {
    const int64_t at = part.column;
    const Floats origin = load(sums.origin + at);
    Floats d{}, dd{}, total{}, dyd{};
#pragma GCC unroll 8
    for (int64_t row = 0; row < rows; ++row) {
      const Floats deviation = part.read(x + row * x_stride, 0) - origin;
      prefetch(x + row * x_stride + at, 2 * kBandRows * x_stride);
      d += deviation;
      dd = multiply_add(deviation, deviation, dd);
      if constexpr (kHasDy) {
        const Floats gradient = part.read(dy + row * dy_stride, 0);
        prefetch(dy + row * dy_stride + at, 2 * kBandRows * dy_stride);
        total += gradient;
        dyd = multiply_add(gradient, deviation, dyd);
      }
    }
    store(sums.d + at, load(sums.d + at) + d);
    store(sums.dd + at, load(sums.dd + at) + dd);
    if (!kHasDy) return;
    store(sums.dy + at, load(sums.dy + at) + total);
    store(sums.dyd + at, load(sums.dyd + at) + dyd);
  });
}

template <class T>
void sum_block(const Matrix& x_matrix, const Matrix& dy_matrix, int64_t rows, int64_t channels,
               MomentSums<float>& sums) {
  const T *x = reinterpret_cast<const T*>(x_matrix.data), *dy = reinterpret_cast<const T*>(dy_matrix.data);
  const int64_t x_stride = x_matrix.row_stride, dy_stride = dy_matrix.row_stride;
  for_each_part(0, channels, [&](auto part) {
    const int64_t count = lesser(rows, kOriginRows);
    const Floats first = part.read(x, 0);  // so that equal values are their own origin
    Floats total{};
    for (int64_t row = 1; row < count; ++row) total += part.read(x + row * x_stride, 0) - first;
    store(sums.origin + part.column, first + total * (1.0f / count));
    float* const all[] = {sums.d, sums.dd, sums.dy, sums.dyd};
    for (float* each : all) store(each + part.column, Floats{});
  });
  for (int64_t row = 0; row < rows; row += kBandRows) {
    const int64_t band = lesser(rows - row, kBandRows);
    if (dy) {
      add_band<T, true>(x + row * x_stride, x_stride, dy + row * dy_stride, dy_stride, band, channels, sums);
    } else {
      add_band<T, false>(x + row * x_stride, x_stride, nullptr, 0, band, channels, sums);
    }
  }
}

}  // namespace

MomentsLoop moments_loop(DType dtype) {
  return visit_vector_float(dtype, []<class T>(T) -> MomentsLoop { return sum_block<T>; });
}

}  // namespace popxl::POPXL_ISA
