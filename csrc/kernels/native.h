// Machine code that a back end has made, and what the engine lends it.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "kernels/map_loop.h"

namespace popxl {

// Applies a step's loop to `count` adjacent elements. A step of one argument ignores `b`.
using RunStep = void (*)(Loop loop, void* target, const void* a, const void* b, int64_t count);

// Row i of an operand starts `stride` bytes times i after `first`, or times `sources[i]` if it has those.
struct OperandRows {
  char* first;
  int64_t stride;
  const int64_t* sources;
};

// Computes the rows from `begin` to below `end`, which are at least one, given each read and then each write.
// Code that may run for long calls `should_stop` now and then, and on a result other than 0 returns one at
// once.
using RowsFunction = int32_t (*)(const OperandRows* operands, int64_t begin, int64_t end, char* scratch,
                                 int32_t (*should_stop)(), RunStep run_step);

// A `native` kernel names one by its number, and then shares it. Only one thread at a time may make one, drop
// one or load a plan.
class NativeCode : public std::enable_shared_from_this<NativeCode> {
 public:
  // The function lasts as long as its owner.
  NativeCode(uintptr_t address, std::shared_ptr<void> owner);
  NativeCode(const NativeCode&) = delete;
  ~NativeCode();

  const RowsFunction function;
  const int64_t number;

 private:
  std::shared_ptr<void> owner_;
};

// The address of the active instruction set's loop for a step with a formula, for a cast to or from float32,
// or for "round_to_odd".
uintptr_t step_loop(std::string_view name, DType dtype, DType result);

}  // namespace popxl
