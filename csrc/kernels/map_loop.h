// What the map interpreter and its loops agree on.
#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/dtype.h"
#include "runtime/isa.h"

namespace popxl {

// clang-format off
enum class MapOp : uint8_t {
  // Steps of simd/map_steps.cpp. Only those that the interpreter must recognise have a value of their own.
  Cast, Bitcast, Where, RoundAtRandom, Add, Sub, Mul, Div, Sqrt, BitwiseOr, ShiftLeft, ShiftRight, Other,

  // The rest are the interpreter's own.
  CastToOdd,   // to float32, rounding to odd, after which a second rounding is harmless
  AddProduct,  // a + b * c, with the product rounded
  SubProduct,  // a - b * c, likewise
  DivByRoot,   // a / (sqrt(b) + c), likewise
  Rotate,      // a << b | a >> c
  Adam, AdamW, CorrectedAdam, CorrectedAdamW,  // the new weight, with bias correction and decay as named
  ExtraResult, // a further result of its argument's step, whose place follows that step's arguments
  Copy,        // between any strides
  Index,       // stores each element's address rather than its contents
};

// The arguments of an Adam step: four streams, then scalars. Its two ExtraResults are the new moments.
enum AdamArg {
  kWeight, kFirstMoment, kSecondMoment, kGradient,
  kFirstBeta, kFirstGain, kSecondBeta, kSecondGain, kFirstCorrection, kSecondCorrection, kEpsilon, kDecay, kRate,
  kAdamArgs
};
// clang-format on

// Where a value's elements are for the current tile. Strides count bytes.
struct Place {
  int64_t address;
  int64_t row_stride;
  int64_t column_stride;
};

struct Extent {
  int64_t rows;
  int64_t columns;
};

// Indices of places.
struct PlaceIndices {
  int32_t target;
  int32_t args[kAdamArgs + 2];
};

// Applies one op to a tile that is not empty. Except for Copy and Index, a row's elements are adjacent. The
// target may be the place of an argument.
using Loop = void (*)(const Place* places, const PlaceIndices& indices, Extent extent);

struct LoopKey {
  MapOp op;
  DType dtype;  // of the last argument
  DType result;
  unsigned scalars = 0;  // bit i says that argument i has one element per row
};

// Low is an instruction or two, Medium a division, and High an elementary function.
enum class Cost : uint8_t { Low, Medium, High };

// Here and below, a function that finds a loop returns null for a key that it has none for.
struct StepDefinition {
  std::string_view name;
  size_t arity;
  unsigned kinds;  // the DTypeKinds of its arguments
  MapOp op;
  Cost cost = Cost::Low;
  bool gives_bool = false;
  Loop (*find_loop)(const LoopKey&) = nullptr;  // null for a step without a formula
};

// Every instruction set has the same rows, in the same order.
struct StepTable {
  const StepDefinition* rows;
  size_t size;
};

POPXL_DISPATCH(StepTable, step_table)
POPXL_DISPATCH(Loop, find_fused_loop, const LoopKey&)
POPXL_DISPATCH(Loop, find_move_loop, const LoopKey&)

// The casts and the `where` that have no vector loop. None takes scalars.
Loop find_wide_loop(const LoopKey& key);

}  // namespace popxl
