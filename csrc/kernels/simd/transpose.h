// Vector loops for copies whose source runs down the rows and whose target runs along the columns.
#pragma once

#include <cstdint>

#include "runtime/isa.h"

namespace popxl {

// Element strides of a two-dimensional copy.
struct CopyStrides {
  int64_t target_row;
  int64_t target_column;
  int64_t source_row;
  int64_t source_column;
};

using CopyTile = void (*)(char* target, const char* source, int64_t rows, int64_t columns,
                          const CopyStrides& strides);

// The loop needs target_column and source_row to be 1. It is null unless elements have 2, 4 or 8 bytes.
POPXL_DISPATCH(CopyTile, transpose_loop, int64_t)

}  // namespace popxl
