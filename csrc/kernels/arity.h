// Checks of how many operands a kernel was given.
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

// For kernels that may have an epilogue: the one operand written, or else the placeholder that stands for it.
inline const Operand& result_of(const KernelSpec& spec) {
  if (!spec.map) {
    require(spec.writes.size() == 1, "it writes one operand");
    return spec.writes[0];
  }
  require(spec.writes.empty(), "with an epilogue it writes nothing itself");
  require(!spec.map->inputs.empty() && spec.map->inputs[0].slot == kIndexSlot,
          "an epilogue's first input must be a placeholder");
  return spec.map->inputs[0];
}

}  // namespace popxl
