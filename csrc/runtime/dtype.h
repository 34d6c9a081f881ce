// The list of dtypes, and the questions that kernels ask of one.
#pragma once

#include <cstdint>
#include <set>
#include <string>

// clang-format off

// A row gives a dtype's enumerator, its name in Python, and the type that stores it (see formats.h).
// Every kernel has vector loops for these floats, which it computes in float32.
#define POPXL_VECTOR_FLOATS(ROW)      \
  ROW(Float16, "float16", Float16)    \
  ROW(BFloat16, "bfloat16", BFloat16) \
  ROW(Float32, "float32", float)

#define POPXL_DTYPES(ROW)                          \
  ROW(Bool, "bool", Bool)                          \
  ROW(Int8, "int8", int8_t)                        \
  ROW(Int16, "int16", int16_t)                     \
  ROW(Int32, "int32", int32_t)                     \
  ROW(Int64, "int64", int64_t)                     \
  ROW(UInt8, "uint8", uint8_t)                     \
  ROW(UInt16, "uint16", uint16_t)                  \
  ROW(UInt32, "uint32", uint32_t)                  \
  ROW(UInt64, "uint64", uint64_t)                  \
  ROW(Float8_143, "float8_143", Float8_143)        \
  ROW(Float8_152, "float8_152", Float8_152)        \
  POPXL_VECTOR_FLOATS(ROW)                         \
  ROW(Float64, "float64", double)                  \
  ROW(Complex64, "complex64", std::complex<float>) \
  ROW(Complex128, "complex128", std::complex<double>)

// clang-format on

namespace popxl {

#define POPXL_ENUMERATOR(Name, name, Type) Name,
enum class DType : uint8_t { POPXL_DTYPES(POPXL_ENUMERATOR) };

// Sets of dtypes, joined with |. Each dtype is in exactly one of the first six.
enum DTypeKinds : unsigned {
  kBool = 1,
  kInteger = 2,
  kFloat8 = 4,
  kVectorFloat = 8,
  kFloat64 = 16,
  kComplex = 32,
  kFloat = kVectorFloat | kFloat64,
  kAnyDType = kBool | kInteger | kFloat8 | kFloat | kComplex,
};

struct DTypeInfo {
  const char* name;
  int64_t size;
  DTypeKinds kind;
};

extern const DTypeInfo kDTypeInfo[];  // in the order of DType

inline const char* name_of(DType dtype) { return kDTypeInfo[static_cast<int>(dtype)].name; }
inline int64_t size_of(DType dtype) { return kDTypeInfo[static_cast<int>(dtype)].size; }
inline bool is_in(DType dtype, unsigned kinds) { return kDTypeInfo[static_cast<int>(dtype)].kind & kinds; }

// What sums of a dtype are accumulated in.
inline DType compute_dtype(DType dtype) { return is_in(dtype, kVectorFloat) ? DType::Float32 : dtype; }
inline bool needs_widening(DType dtype) { return compute_dtype(dtype) != dtype; }

DType parse_dtype(std::string_view name);
std::set<std::string> dtype_names(unsigned kinds);

// Refuses a dtype that has no vector loops.
void require_vector_float(DType dtype);

}  // namespace popxl
