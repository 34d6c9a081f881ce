#pragma once

#include "runtime/kernel.h"
#include "runtime/require.h"

namespace popxl {

// For kernels that write one operand and have no epilogue.
inline void require_reads(const KernelSpec& spec, size_t reads) {
  require(spec.reads.size() == reads && spec.writes.size() == 1,
          reads == 1 ? "it reads one operand and writes one" : "it reads two operands and writes one");
  require(!spec.map, "it takes no map");
}

}  // namespace popxl
