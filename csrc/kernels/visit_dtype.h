// From a DType to the C++ type that stores it, and to the type that it is computed in.
#pragma once

#include <complex>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "kernels/half.h"
#include "runtime/dtype.h"

namespace popxl {

// Any byte but zero is true. The host may supply such bytes, which a C++ bool must never hold.
struct Bool {
  uint8_t byte;

  Bool() = default;
  explicit Bool(bool value) : byte(value) {}
  explicit operator bool() const { return byte != 0; }
};

// Storage only: float8 has no arithmetic.
struct Float8_143 {
  uint8_t bits;
};
struct Float8_152 {
  uint8_t bits;
};

template <class T>
concept IsBool = std::is_same_v<T, Bool>;
template <class T>
concept IsInteger = std::is_integral_v<T>;
template <class T>
concept IsFloat = std::is_floating_point_v<T> || std::is_same_v<T, Half>;
template <class T>
concept IsFloat8 = std::is_same_v<T, Float8_143> || std::is_same_v<T, Float8_152>;
template <class T>
concept IsComplex = std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

// What a stored value is compared and accumulated in. static_cast converts both ways.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, Half>, float, std::conditional_t<IsBool<T>, bool, T>>;

// The unsigned type in which an integer's sums and products wrap, rather than overflow after promotion to
// int.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) <= 4, uint32_t, uint64_t>;

// Returns visit(T{}) for the dtype's storage type T. Write the visitor as `[&]<class T>(T) { ... }`.
template <class Visit>
decltype(auto) visit_dtype(DType dtype, Visit&& visit) {
  // clang-format off
  switch (dtype) {
    case DType::Bool: return visit(Bool{});
    case DType::Int8: return visit(int8_t{});
    case DType::Int16: return visit(int16_t{});
    case DType::Int32: return visit(int32_t{});
    case DType::Int64: return visit(int64_t{});
    case DType::UInt8: return visit(uint8_t{});
    case DType::UInt16: return visit(uint16_t{});
    case DType::UInt32: return visit(uint32_t{});
    case DType::UInt64: return visit(uint64_t{});
    case DType::Float8_143: return visit(Float8_143{});
    case DType::Float8_152: return visit(Float8_152{});
    case DType::Float16: return visit(Half{});
    case DType::Float32: return visit(float{});
    case DType::Float64: return visit(double{});
    case DType::Complex64: return visit(std::complex<float>{});
    case DType::Complex128: return visit(std::complex<double>{});
  }
  // clang-format on
  throw std::invalid_argument("unknown dtype");
}

}  // namespace popxl
