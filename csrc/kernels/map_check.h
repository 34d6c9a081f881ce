// Checks a map, and restates it in steps that each have a loop.
#pragma once

#include <span>
#include <vector>

#include "kernels/map_loop.h"
#include "runtime/kernel.h"

namespace popxl {

inline std::span<const StepDefinition> step_definitions() {
  const auto [rows, size] = baseline::step_table();
  return {rows, size};
}

struct CheckedStep {
  MapOp op;
  DType dtype;  // of the last argument
  DType result;
  std::vector<int> args;
  const StepDefinition* definition = nullptr;  // among `step_definitions`, unless the interpreter made it
};

// Values are numbered as in a MapSpec. Every step is needed by a result, and an index input is of a 32-bit
// or 64-bit integer dtype.
struct CheckedMap {
  std::vector<Operand> operands;  // the inputs, then the outputs
  int inputs = 0;
  std::vector<CheckedStep> steps;
  std::vector<int> results;

  int values() const { return inputs + static_cast<int>(steps.size()); }
};

// Operands that overlap at all are the very same view.
inline bool share_memory(const Operand& a, const Operand& b) {
  return a.slot == b.slot && a.offset == b.offset;
}

CheckedMap check_map(const MapSpec& spec);

// Roughly how many float32 additions take as long.
int cost_of(const CheckedStep& step);

// Removes the steps that no result needs, and renumbers the rest.
void drop_unused_steps(CheckedMap& map);

}  // namespace popxl
