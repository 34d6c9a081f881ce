// The `any_outside` kernel, which checks indices. It compares bit patterns, so it serves either signedness.
#include "kernels/arity.h"
#include "runtime/cancellation.h"
#include "runtime/visit_dtype.h"

namespace popxl {
namespace {

template <class Bits>
class AnyOutside : public Kernel {
 public:
  explicit AnyOutside(const KernelSpec& spec)
      : x_(spec.reads[0]),
        y_(spec.writes[0]),
        count_(x_.elements()),
        first_(static_cast<Bits>(spec.attribute<int64_t>("first"))),
        span_(static_cast<Bits>(spec.attribute<int64_t>("span"))),
        ignored_(static_cast<Bits>(spec.attribute<int64_t>("ignored"))) {}

  void run(Slots slots) const override {
    const Bits* x = reinterpret_cast<const Bits*>(x_.data(slots));
    Bits found = 0;
    for_each_polling(
        count_, [&](int64_t i) { found |= (static_cast<Bits>(x[i] - first_) > span_) & (x[i] != ignored_); });
    *y_.data(slots) = found != 0;
  }

 private:
  Operand x_;
  Operand y_;
  int64_t count_;
  Bits first_;
  Bits span_;
  Bits ignored_;
};

std::unique_ptr<Kernel> make_any_outside(const KernelSpec& spec) {
  require_reads(spec, 1);
  require(spec.reads[0].contiguous(), "x must be contiguous");
  require(spec.writes[0].dtype == DType::Bool && spec.writes[0].elements() == 1, "y must be one bool");
  return visit_dtype(spec.reads[0].dtype, [&]<class T>(T) -> std::unique_ptr<Kernel> {
    if constexpr (IsInteger<T>) return construct<AnyOutside<std::make_unsigned_t<T>>>(spec);
    throw std::invalid_argument("x must hold integers");
  });
}

const KernelRegistration registration("any_outside", make_any_outside);

}  // namespace
}  // namespace popxl
