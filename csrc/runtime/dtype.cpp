#include "runtime/dtype.h"

#include <iterator>
#include <stdexcept>
#include <string>

namespace popxl {
namespace {

struct Description {
  const char* name;
  int64_t size;
};

// In the order of DType.
constexpr Description kDescriptions[] = {
    {"bool", 1},    {"int8", 1},    {"int16", 2},     {"int32", 4},      {"int64", 8},      {"uint8", 1},
    {"uint16", 2},  {"uint32", 4},  {"uint64", 8},    {"float8_143", 1}, {"float8_152", 1}, {"float16", 2},
    {"float32", 4}, {"float64", 8}, {"complex64", 8}, {"complex128", 16}};

}  // namespace

DType parse_dtype(std::string_view name) {
  for (size_t i = 0; i < std::size(kDescriptions); ++i) {
    if (name == kDescriptions[i].name) return static_cast<DType>(i);
  }
  throw std::invalid_argument("unknown dtype " + std::string(name));
}

const char* name_of(DType dtype) { return kDescriptions[static_cast<int>(dtype)].name; }

int64_t size_of(DType dtype) { return kDescriptions[static_cast<int>(dtype)].size; }

bool is_vector_float(DType dtype) { return dtype == DType::Float16 || dtype == DType::Float32; }

}  // namespace popxl
