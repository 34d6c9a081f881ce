// What the map interpreter and its loops agree on.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"
#include "runtime/isa.h"

namespace popxl {

// clang-format off
enum class MapOp : uint8_t {
  Cast, Bitcast, Where,
  Add, Sub, Mul, Div, Negate, Pow,
  Abs, Sign, Fmod, Maximum, Minimum, Relu, Floor, Ceil, Round,
  Sqrt, Exp, Log, Sin, Cos, Tanh,
  Log2, Log1p, Expm1, Erf, Sigmoid, Gelu, GeluErf, Swish,
  ReluGrad, GeluGrad, GeluErfGrad, SwishGrad,
  Equal, Greater, GreaterEqual, IsNan, IsInf, IsFinite,
  BitwiseAnd, BitwiseOr, BitwiseXor, BitwiseNot, ShiftLeft, ShiftRight,

  // The rest are the interpreter's own.
  CastToOdd,   // to float32, rounding to odd, after which a second rounding is harmless
  AddProduct,  // a + b * c, with the product rounded
  SubProduct,  // a - b * c, likewise
  DivByRoot,  // a / (sqrt(b) + c), likewise
  Rotate,  // a << b | a >> c
  Adam, AdamW, CorrectedAdam, CorrectedAdamW,  // the new weight, with bias correction and decay as named
  Sibling,     // a further result of its argument's step, which follows that step's arguments in the wiring
  Copy,        // between any strides
  Index,       // stores each element's address rather than its contents
};

// The arguments of an Adam step: four streams, then scalars. Its two Siblings are the new moments.
enum AdamArg {
  kWeight, kFirstMoment, kSecondMoment, kGradient,
  kFirstKeep, kFirstGain, kSecondKeep, kSecondGain, kFirstCorrection, kSecondCorrection, kEpsilon, kDecay, kRate,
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
struct Wiring {
  int32_t target;
  int32_t args[kAdamArgs + 2];
};

// Applies one op to a tile that is not empty. Except for Copy and Index, a row's elements are adjacent. The
// target may be the place of an argument.
using Loop = void (*)(const Place* places, const Wiring& wiring, Extent extent);

struct LoopKey {
  MapOp op;
  DType dtype;  // of the last argument
  DType result;
  unsigned scalars = 0;  // bit i says that argument i has one element per row
};

// Returns null for a key that it has no loop for.
using LoopFinder = Loop (*)(const LoopKey&);

POPXL_DISPATCH(LoopFinder, adam_loops)
POPXL_DISPATCH(LoopFinder, float_loops)
POPXL_DISPATCH(LoopFinder, integer_loops)
POPXL_DISPATCH(LoopFinder, moving_loops)

// The arithmetic, and the casts, that have no vector loop. None takes scalars.
Loop find_scalar_loop(const LoopKey& key);
Loop find_scalar_cast(const LoopKey& key);

}  // namespace popxl
