#include "runtime/dtype.h"

#include <iterator>
#include <stdexcept>

#include "runtime/visit_dtype.h"

namespace popxl {

#define POPXL_INFO(Name, name, Type) {name, sizeof(Type), kKindOf<Type>},
constexpr DTypeInfo kDTypeInfo[] = {POPXL_DTYPES(POPXL_INFO)};

DType parse_dtype(std::string_view name) {
  for (size_t i = 0; i < std::size(kDTypeInfo); ++i) {
    if (name == kDTypeInfo[i].name) return static_cast<DType>(i);
  }
  throw std::invalid_argument("unknown dtype " + std::string(name));
}

std::set<std::string> dtype_names(unsigned kinds) {
  std::set<std::string> names;
  for (const DTypeInfo& info : kDTypeInfo) {
    if (info.kind & kinds) names.insert(info.name);
  }
  return names;
}

void require_vector_float(DType dtype) {
  if (is_in(dtype, kVectorFloat)) return;
  throw std::invalid_argument(std::string("expected a float of 16 or 32 bits, not ") + name_of(dtype));
}

}  // namespace popxl
