// Walks a row of adjacent elements a vector at a time.
#pragma once

#include "kernels/simd/math.h"

namespace popxl::POPXL_ISA {

// The part of a row that fills a vector, and the part at its end that does not.
struct Whole {
  int64_t column;

  template <class T>
  POPXL_INLINE Floats read(const T* row, float) const {
    return load(row + column);
  }
  template <class T>
  POPXL_INLINE void write(T* row, Floats values) const {
    store(row + column, values);
  }
};

struct Tail {
  int64_t column;
  int count;

  template <class T>
  POPXL_INLINE Floats read(const T* row, float padding) const {
    return lane_numbers() < count ? load_first(row + column, count) : splat(padding);
  }
  template <class T>
  POPXL_INLINE void write(T* row, Floats values) const {
    store_first(row + column, values, count);
  }
};

template <class Visit>
POPXL_INLINE void for_each_part(int64_t begin, int64_t end, Visit visit) {
  for (; begin + kLanes <= end; begin += kLanes) visit(Whole{begin});
  if (begin < end) visit(Tail{begin, static_cast<int>(end - begin)});
}

POPXL_INLINE float greatest_lane(Floats values) {
  return fold_lanes(values, [](Floats a, Floats b) { return at_least(a, b); });
}

// Only a hint, so the element need not exist.
template <class T>
POPXL_INLINE void prefetch(const T* element, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(element) + ahead * sizeof(T)));
}

}  // namespace popxl::POPXL_ISA
