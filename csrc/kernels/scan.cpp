// The `scan` kernel.
#include "kernels/combine.h"
#include "kernels/last_axis.h"

namespace popxl {
namespace {

using ScanGroup = void (*)(const RowPairs::Group& group, const RowPairs::Shape& shape);

// Enough rows to use whole cache lines when the scan runs across memory.
constexpr int64_t kMinRowsTogether = 64;

// A running total of floats is kept in double precision, or a long one would drift.
template <class T>
using Total = std::conditional_t<IsFloat<T>, double,
                                 std::conditional_t<IsComplex<T>, std::complex<double>, Compute<T>>>;

template <class T>
T take_in(Total<T>& total, T x) {
  total = Sum::apply(total, static_cast<Total<T>>(static_cast<Compute<T>>(x)));
  return static_cast<T>(static_cast<Compute<T>>(total));
}

template <class T>
void scan_each(const RowPairs::Group& group, const RowPairs::Shape& shape) {
  const int64_t length = shape.x_length, x_step = shape.x_step, y_step = shape.y_step;
  for (int64_t row = 0; row < group.rows; ++row) {
    const T* x = reinterpret_cast<const T*>(group.x) + row * shape.x_pitch;
    T* y = reinterpret_cast<T*>(group.y) + row * shape.y_pitch;
    Total<T> total{};
    for_each_polling(length, [&](int64_t i) { y[i * y_step] = take_in(total, x[i * x_step]); });
  }
}

template <class T>
void scan_together(const RowPairs::Group& group, const RowPairs::Shape& shape) {
  const auto [length, x_step, x_pitch, y_length, y_step, y_pitch] = shape;
  const int64_t rows = group.rows;
  Total<T> totals[RowPairs::kMaxRows];
  std::fill_n(totals, rows, Total<T>{});
  for (int64_t i = 0; i < length; ++i) {
    if ((i + 1) % (kPollElements / RowPairs::kMaxRows) == 0) poll_cancellation();
    const T* x = reinterpret_cast<const T*>(group.x) + i * x_step;
    T* y = reinterpret_cast<T*>(group.y) + i * y_step;
    for (int64_t row = 0; row < rows; ++row) {
      y[row * y_pitch] = take_in(totals[row], x[row * x_pitch]);
    }
  }
}

class Scan : public Kernel {
 public:
  explicit Scan(const KernelSpec& spec) : rows_(spec, 2) {
    const RowPairs::Shape shape = rows_.shape();
    require(shape.x_length == shape.y_length && rows_.x_dtype() == rows_.y_dtype(),
            "x and y must have one shape and dtype");
    const bool across_memory = shape.x_pitch != 0 && std::abs(shape.x_pitch) < std::abs(shape.x_step);
    if (across_memory) rows_ = RowPairs(spec, 1, kMinRowsTogether);
    scan_ = visit_accepted<Sum>(rows_.x_dtype(), [&]<class T>(T) -> ScanGroup {
      return across_memory ? scan_together<T> : scan_each<T>;
    });
  }

  void run(Slots slots) const override {
    rows_.for_each(slots, [this](const RowPairs::Group& group) { scan_(group, rows_.shape()); });
  }

 private:
  RowPairs rows_;
  ScanGroup scan_;
};

const KernelRegistration registration("scan", construct<Scan>);

}  // namespace
}  // namespace popxl
