// The unit of work of `gather` and `scatter`, and the vector loops that take one.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"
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

// Float32 runs, of which `order` lists `rows`, with those that share a position together.
struct GroupedRuns {
  float* table;
  const float* dense;
  const int64_t* positions;
  const int32_t* order;
  int64_t rows;
  int64_t columns;
};

// Adds each group to the table in double precision.
using AddGroups = void (*)(const GroupedRuns& runs, const LookupStrides& strides);
POPXL_DISPATCH(AddGroups, group_adder)

// Null unless the dtype is an integer.
POPXL_DISPATCH(ReadIndices, index_reader, DType)

// Adds the dense runs to the table. It needs a dtype in kVectorFloat, and column strides of 1.
POPXL_DISPATCH(MoveBlock, run_adder, DType)

}  // namespace popxl
