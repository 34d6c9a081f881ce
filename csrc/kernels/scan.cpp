// The `scan` kernel.
#include "kernels/combine.h"
#include "kernels/last_axis.h"

namespace popxl {
namespace {

using ScanGroup = void (*)(const RowPairs::Group& group, const RowPairs::Shape& shape);

// Enough rows to use whole cache lines when the scan runs across memory.
constexpr int64_t kLeastRowsTogether = 64;

template <class T>
void scan_each(const RowPairs::Group& group, const RowPairs::Shape& shape) {
  const auto [length, x_step, x_pitch, y_length, y_step, y_pitch] = shape;
  for (int64_t row = 0; row < group.rows; ++row) {
    const T* x = reinterpret_cast<const T*>(group.x) + row * x_pitch;
    T* y = reinterpret_cast<T*>(group.y) + row * y_pitch;
    Compute<T> total{};
    for (int64_t begin = 0; begin < length; begin += kPollElements) {
      if (begin > 0) poll_cancellation();
      for (int64_t i = begin, end = std::min(begin + kPollElements, length); i < end; ++i) {
        total = Sum::apply(total, static_cast<Compute<T>>(x[i * x_step]));
        y[i * y_step] = static_cast<T>(total);
      }
    }
  }
}

template <class T>
void scan_together(const RowPairs::Group& group, const RowPairs::Shape& shape) {
  const auto [length, x_step, x_pitch, y_length, y_step, y_pitch] = shape;
  const int64_t rows = group.rows;
  Compute<T> totals[RowPairs::kMostRows];
  std::fill_n(totals, rows, Compute<T>{});
  for (int64_t i = 0; i < length; ++i) {
    if ((i + 1) % (kPollElements / RowPairs::kMostRows) == 0) poll_cancellation();
    const T* x = reinterpret_cast<const T*>(group.x) + i * x_step;
    T* y = reinterpret_cast<T*>(group.y) + i * y_step;
    for (int64_t row = 0; row < rows; ++row) {
      totals[row] = Sum::apply(totals[row], static_cast<Compute<T>>(x[row * x_pitch]));
      y[row * y_pitch] = static_cast<T>(totals[row]);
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
    if (across_memory) rows_ = RowPairs(spec, 1, kLeastRowsTogether);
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
