// The map's loops that cast and choose, for the dtypes that are too wide for a vector's lanes.
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/map_scalar.h"
#include "runtime/visit_dtype.h"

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

template <IsInteger T>
float round_to_odd(T value) {
  const bool negative = std::cmp_less(value, 0);
  const uint64_t magnitude = negative ? 0 - static_cast<uint64_t>(value) : value;
  const int dropped = std::bit_width(magnitude >> std::numeric_limits<float>::digits);
  const uint64_t leading = magnitude >> dropped;
  const float odd = static_cast<float>((leading | (leading << dropped != magnitude)) << dropped);
  return negative ? -odd : odd;
}

float round_to_odd(std::complex<double> value) { return round_to_odd(value.real()); }

template <class From, class Function>
Loop unary_loop(Function) {
  return scalar_loop<Function, From>;
}

template <class From>
Loop cast_loop(const LoopKey& key) {
  if constexpr (sizeof(From) >= 4) {
    if (key.op == MapOp::CastToOdd) return unary_loop<From>([](From value) { return round_to_odd(value); });
  }
  return visit_dtype(key.result, []<class To>(To) -> Loop {
    constexpr bool has_wide_side = sizeof(From) > 4 || sizeof(To) > 4;
    if constexpr (has_wide_side && !IsNarrowFloat<From> && !IsNarrowFloat<To> && !std::is_same_v<To, From>) {
      return unary_loop<From>([](From value) { return convert<To>(value); });
    }
    return nullptr;
  });
}

template <class T>
Loop where_loop() {
  const auto choose = [](Bool condition, T a, T b) { return condition ? a : b; };
  return scalar_loop<decltype(choose), Bool, T, T>;
}

}  // namespace

Loop find_wide_loop(const LoopKey& key) {
  if (key.op == MapOp::Where)
    return size_of(key.dtype) == 8 ? where_loop<uint64_t>() : where_loop<std::complex<double>>();
  return visit_dtype(key.dtype, [&]<class From>(From) { return cast_loop<From>(key); });
}

}  // namespace popxl
