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

// Each adds the dense runs to the table, and needs column strides of 1.
struct ScatterAddLoops {
  MoveBlock float16;
  MoveBlock float32;
};

POPXL_DISPATCH(ScatterAddLoops, scatter_add_loops)

}  // namespace popxl
