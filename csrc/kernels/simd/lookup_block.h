// The unit of work of `gather` and `scatter`, and the vector loops that take one.
#pragma once

#include <cstdint>

#include "runtime/isa.h"

namespace popxl {

inline constexpr int64_t kOutOfRange = -1;

// Element strides from one run to the next, along a run, and along the table's indexed axis.
struct LookupStrides {
  int64_t dense_row;
  int64_t table_row;
  int64_t dense_column;
  int64_t table_column;
  int64_t table_axis;
};

// One run of `columns` elements for each of `rows` positions on the table's axis.
struct LookupBlock {
  char* dense;
  char* table;
  int64_t* positions;
  int64_t rows;
  int64_t columns;
};

using MoveBlock = void (*)(const LookupBlock& block, const LookupStrides& strides);

// Turns indices into positions below `limit`, or kOutOfRange.
using ReadIndices = void (*)(int64_t* positions, const char* indices, int64_t stride, int64_t count,
                             uint64_t limit);

struct LookupLoops {
  ReadIndices read_indices[8];  // for the integers, in the order of DType

  // Each adds the dense runs to the table, and needs column strides of 1.
  MoveBlock add_float16;
  MoveBlock add_float32;
};

POPXL_DISPATCH(LookupLoops, lookup_loops)

}  // namespace popxl
