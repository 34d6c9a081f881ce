// The ways that reductions, scans and scatters combine two values of a Compute type.
#pragma once

#include <limits>
#include <string>

#include "runtime/visit_dtype.h"

namespace popxl {

template <class T>
concept IsOrdered = IsBool<T> || IsInteger<T> || IsFloat<T>;

// Integers wrap, and bools take `or` and `and`.
template <bool Multiplies>
struct Arithmetic {
  template <class T>
  static constexpr bool kAccepts = !IsFloat8<T>;

  template <class C>
  static C identity() {
    return C(Multiplies ? 1 : 0);
  }

  template <class C>
  static C apply(C a, C b) {
    if constexpr (std::is_same_v<C, bool>) {
      return Multiplies ? a & b : a | b;
    } else {
      using Wide = std::conditional_t<IsInteger<C>, Wrapping<C>, C>;
      return static_cast<C>(Multiplies ? Wide(a) * Wide(b) : Wide(a) + Wide(b));
    }
  }
};

// NaN propagates.
template <bool Greatest>
struct Extreme {
  template <class T>
  static constexpr bool kAccepts = IsOrdered<T>;

  template <class C>
  static C identity() {
    using Limits = std::numeric_limits<C>;
    if constexpr (Limits::has_infinity) {
      return Greatest ? -Limits::infinity() : Limits::infinity();
    } else {
      return Greatest ? Limits::min() : Limits::max();
    }
  }

  template <class C>
  static bool is_better(C candidate, C best) {
    return Greatest ? candidate > best : candidate < best;
  }

  template <class C>
  static C apply(C a, C b) {
    const C winner = is_better(b, a) ? b : a;
    return b != b ? b : winner;
  }
};

using Sum = Arithmetic<false>;
using Product = Arithmetic<true>;
using Max = Extreme<true>;
using Min = Extreme<false>;

// Returns visit(T{}) for the dtype's storage type, and refuses a dtype that Op does not accept.
template <class Op, class Visit>
auto visit_accepted(DType dtype, const Visit& visit) {
  return visit_dtype(dtype, [&]<class T>(T) -> decltype(visit(float{})) {
    if constexpr (Op::template kAccepts<T>) {
      return visit(T{});
    } else {
      throw std::invalid_argument(std::string("this is not defined for ") + name_of(dtype));
    }
  });
}

}  // namespace popxl
