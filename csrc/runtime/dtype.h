// Element types as they are stored.
#pragma once

#include <cstdint>
#include <string_view>

namespace popxl {

enum class DType : uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float8_143,
  Float8_152,
  Float16,
  Float32,
  Float64,
  Complex64,
  Complex128
};

DType parse_dtype(std::string_view name);
const char* name_of(DType dtype);
int64_t size_of(DType dtype);

// True of float16 and float32, the two floats that vector loops compute with.
bool is_vector_float(DType dtype);

}  // namespace popxl
