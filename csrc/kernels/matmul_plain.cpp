// matmul for float64, complex numbers and integers: a plain loop over blocks.
#include <algorithm>
#include <type_traits>

#include "kernels/gemm.h"
#include "kernels/matmul.h"
#include "runtime/cancellation.h"
#include "runtime/thread_pool.h"
#include "runtime/visit_dtype.h"

namespace popxl {
namespace {

template <class T>
struct Complex {
  T real, imaginary;
};

template <class T>
Complex<T> multiply_add(Complex<T> a, Complex<T> b, Complex<T> sum) {
  return {sum.real + (a.real * b.real - a.imaginary * b.imaginary),
          sum.imaginary + (a.real * b.imaginary + a.imaginary * b.real)};
}

// Integers are unsigned here, and narrow ones must not be promoted to int, which could overflow.
template <class T>
T multiply_add(T a, T b, T sum) {
  using Wide = std::common_type_t<T, unsigned>;
  return static_cast<T>(Wide{sum} + Wide{a} * Wide{b});
}

template <class T>
class PlainMatmul final : public Kernel {
 public:
  explicit PlainMatmul(const KernelSpec& spec) : a_(spec.reads[0]), b_(spec.reads[1]), c_(spec.writes[0]) {}

  void run(Slots slots) const override {
    const int64_t rows = rows_of(c_), columns = columns_of(c_);
    const int64_t row_blocks = ceil_div(rows, kRows), column_blocks = ceil_div(columns, kColumns);
    const int64_t blocks = c_.elements() / (rows * columns) * row_blocks * column_blocks;
    const int64_t block_size = std::min(rows, kRows) * std::min(columns, kColumns);
    const int64_t per_task = 1 + kTaskWork / block_size / (columns_of(a_) + 1);
    parallel_for(ceil_div(blocks, per_task), [&](int64_t task) {
      for (int64_t block = task * per_task; block < std::min(blocks, (task + 1) * per_task); ++block) {
        const int64_t strip = block / column_blocks;
        run_block(slots, strip / row_blocks, strip % row_blocks * kRows, block % column_blocks * kColumns);
      }
    });
  }

 private:
  static constexpr int64_t kRows = 32, kColumns = 512 / sizeof(T), kTaskWork = 1 << 16, kPollDepth = 1 << 12;

  struct View {
    T* data;
    int64_t row_stride, column_stride;
    T& operator()(int64_t row, int64_t column) const {
      return data[row * row_stride + column * column_stride];
    }
  };

  static View view(const Operand& operand, Slots slots, int64_t batch) {
    T* data = reinterpret_cast<T*>(batch_data(operand, slots, batch));
    return {data, operand.strides.end()[-2], operand.strides.back()};
  }

  void run_block(Slots slots, int64_t batch, int64_t row, int64_t column) const {
    const int64_t rows = std::min(kRows, rows_of(c_) - row), depth = columns_of(a_);
    const int64_t columns = std::min(kColumns, columns_of(c_) - column);
    T sums[kRows][kColumns], b_row[kColumns];
    for (int64_t i = 0; i < rows; ++i) std::fill_n(sums[i], columns, T{});
    if (depth > 0) {
      const View a = view(a_, slots, batch), b = view(b_, slots, batch);
      for (int64_t k = 0; k < depth; ++k) {
        if ((k + 1) % kPollDepth == 0) poll_cancellation();
        for (int64_t j = 0; j < columns; ++j) b_row[j] = b(k, column + j);
        for (int64_t i = 0; i < rows; ++i) {
          const T factor = a(row + i, k);
          for (int64_t j = 0; j < columns; ++j) sums[i][j] = multiply_add(factor, b_row[j], sums[i][j]);
        }
      }
    }
    const View c = view(c_, slots, batch);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) c(row + i, column + j) = sums[i][j];
    }
  }

  Operand a_, b_, c_;
};

}  // namespace

std::unique_ptr<Kernel> make_plain_matmul(const KernelSpec& spec) {
  return visit_dtype(spec.reads[0].dtype, [&]<class T>(T) -> std::unique_ptr<Kernel> {
    if constexpr (IsInteger<T>) return construct<PlainMatmul<std::make_unsigned_t<T>>>(spec);
    if constexpr (IsComplex<T>) return construct<PlainMatmul<Complex<typename T::value_type>>>(spec);
    if constexpr (kKindOf<T> == kFloat64) return construct<PlainMatmul<T>>(spec);
    throw std::invalid_argument("bool and float8 cannot be multiplied");
  });
}

}  // namespace popxl
