// Casts to and from the dtypes that are too wide for a vector's lanes.
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/map_scalar.h"
#include "kernels/visit_dtype.h"

namespace popxl {
namespace {

template <class To, class From>
To saturate(From value) {
  using Limits = std::numeric_limits<To>;
  if (value != value) return 0;
  if (value <= static_cast<From>(Limits::min())) return Limits::min();
  return value >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(value);
}

template <class To, class From>
To convert(From value) {
  if constexpr (IsBool<From>) {
    return convert<To>(int32_t{value.byte != 0});
  } else if constexpr (IsBool<To>) {
    return Bool(value != From{});
  } else if constexpr (IsComplex<To>) {
    using Part = typename To::value_type;
    if constexpr (IsComplex<From>) return To(value);
    return To(convert<Part>(value));
  } else if constexpr (IsComplex<From>) {
    return convert<To>(value.real());
  } else if constexpr (IsFloat<From> && IsInteger<To>) {
    return saturate<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

// Truncates, and sets the last bit if anything was lost.
float round_to_odd(double value) {
  const float nearest = static_cast<float>(value);
  const uint32_t truncated = std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(value));
  return std::bit_cast<float>(truncated | (nearest != value));
}

template <class T>
concept IsNarrowFloat = IsFloat8<T> || std::is_same_v<T, Half>;

template <class To, class From>
Loop cast_loop() {
  constexpr bool has_wide_side = sizeof(From) > 4 || sizeof(To) > 4;
  if constexpr (has_wide_side && !IsNarrowFloat<From> && !IsNarrowFloat<To> && !std::is_same_v<To, From>) {
    return unary_loop<From>([](From value) { return convert<To>(value); });
  }
  return nullptr;
}

}  // namespace

Loop find_scalar_cast(const LoopKey& key) {
  if (key.op == MapOp::CastToOdd) {
    if (key.dtype == DType::Float64) return unary_loop<double>([](double x) { return round_to_odd(x); });
    return unary_loop<std::complex<double>>([](std::complex<double> x) { return round_to_odd(x.real()); });
  }
  return visit_dtype(key.dtype, [&]<class From>(From) {
    return visit_dtype(key.result, []<class To>(To) { return cast_loop<To, From>(); });
  });
}

}  // namespace popxl
