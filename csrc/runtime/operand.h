#pragma once

#include <cstdint>
#include <vector>

#include "runtime/dtype.h"

namespace popxl {

using Dims = std::vector<int64_t>;

// One replica's base addresses, indexed by slot.
using Slots = char* const*;

inline constexpr size_t kMaxRank = 32;

// A strided view of a slot's memory. Strides count elements, and may be zero or negative.
struct Operand {
  int slot = 0;
  int64_t offset = 0;  // in bytes
  DType dtype = DType::Float32;
  Dims shape;
  Dims strides;

  char* data(Slots slots) const { return slots[slot] + offset; }
  int rank() const { return static_cast<int>(shape.size()); }

  int64_t elements() const {
    int64_t count = 1;
    for (int64_t extent : shape) count *= extent;
    return count;
  }

  bool contiguous() const {
    int64_t expected = 1;
    for (int axis = rank() - 1; axis >= 0; --axis) {
      if (shape[axis] != 1 && strides[axis] != expected) return elements() == 0;
      expected *= shape[axis];
    }
    return true;
  }

  int64_t bytes() const { return elements() * size_of(dtype); }
};

}  // namespace popxl
