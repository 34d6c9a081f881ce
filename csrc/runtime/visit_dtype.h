// From a DType to the C++ type that stores it, and to the type that it is computed in.
#pragma once

#include <complex>
#include <cstdint>
#include <type_traits>

#include "runtime/formats.h"

namespace popxl {

// Any byte but zero is true. The host may supply such bytes, which a C++ bool must never hold.
struct Bool {
  uint8_t byte;

  Bool() = default;
  explicit Bool(bool value) : byte(value) {}
  explicit operator bool() const { return byte != 0; }
};

template <class T>
concept IsBool = std::is_same_v<T, Bool>;
template <class T>
concept IsInteger = std::is_integral_v<T>;
template <class T>
concept IsNarrowFloat = std::is_same_v<T, NarrowFloat<typename T::Format>>;
template <class T>
concept IsFloat8 = IsNarrowFloat<T> && sizeof(T) == 1;  // it is only stored and cast
template <class T>
concept IsFloat = std::is_floating_point_v<T> || (IsNarrowFloat<T> && !IsFloat8<T>);
template <class T>
concept IsComplex = std::is_same_v<T, std::complex<typename T::value_type>>;

template <class T>
inline constexpr DTypeKinds kKindOf = IsBool<T>        ? kBool
                                      : IsInteger<T>   ? kInteger
                                      : IsFloat8<T>    ? kFloat8
                                      : IsComplex<T>   ? kComplex
                                      : sizeof(T) <= 4 ? kVectorFloat
                                                       : kFloat64;

// What a stored value is compared and accumulated in. static_cast converts both ways.
template <class T>
using Compute = std::conditional_t<IsNarrowFloat<T>, float, std::conditional_t<IsBool<T>, bool, T>>;

// The unsigned type in which an integer's sums and products wrap. Promotion to int could overflow.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) <= 4, uint32_t, uint64_t>;

// Returns visit(T{}) for the dtype's storage type T. Write the visitor as `[&]<class T>(T) { ... }`.
template <class Visit>
decltype(auto) visit_dtype(DType dtype, Visit&& visit) {
  switch (dtype) { POPXL_DTYPES(POPXL_VISIT_CASE) }
  __builtin_unreachable();
}

}  // namespace popxl
