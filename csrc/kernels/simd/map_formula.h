// Makes the loops of a map step from its formula.
//
// The dtypes in kVectorFloat are computed in float32 vectors, or a lane at a time in float64 if the formula
// takes only scalars. int32 and uint32 are computed in vectors if it takes them. Everything else gets a
// scalar loop, in which a bool is an int of 0 or 1.
#pragma once

#include "kernels/map_scalar.h"
#include "kernels/simd/map_lanes.h"

namespace popxl::baseline {
struct InstructionSet;
}

namespace popxl::POPXL_ISA {

// Scalar loops use the standard library, so only the baseline has them, and every set runs those.
struct InstructionSet;
inline constexpr bool kHasScalarLoops = std::is_same_v<InstructionSet, baseline::InstructionSet>;

// Like kInteger, for a formula that ignores signedness. Its arguments are unsigned, so overflow wraps.
inline constexpr unsigned kWrapping = kAnyDType + 1, kWrappingInteger = kInteger | kWrapping;

template <class T>
concept IsScalar = std::is_arithmetic_v<T>;

template <int kArity, unsigned kKinds, Cost kCost, bool kGivesBool, class Formula>
class FormulaLoops {
 public:
  static constexpr StepDefinition define(const char* name, MapOp op) {
    return {name, kArity, kKinds, op, kCost, kGivesBool, find};
  }

 private:
  template <class Arg>
  static constexpr bool kTakes =
      kArity == 1 ? std::is_invocable_v<Formula, Arg> : std::is_invocable_v<Formula, Arg, Arg>;

  // Asking instantiates the formula, so only a dtype that could use the answer may ask.
  template <class T>
  static constexpr bool takes_integer_vectors() {
    if constexpr (IsInteger<T> && sizeof(T) == 4) return kTakes<typename Codec<T>::Lanes>;
    return false;
  }

  struct LaneByLane {
    template <class... Vectors>
    POPXL_INLINE auto operator()(Vectors... args) const {
      std::conditional_t<kGivesBool, Ints, Floats> results{};
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto result = Formula{}(double{args[lane]}...);
        results[lane] = kGivesBool ? -result : result;
      }
      return results;
    }
  };

  template <class T>
  struct OnScalars {
    using Arg = std::conditional_t<IsBool<T>, int,
                                   std::conditional_t<IsInteger<T> && (kKinds & kWrapping), Wrapping<T>, T>>;
    using Result = std::conditional_t<kGivesBool || IsBool<T>, uint8_t, T>;

    Result operator()(auto... args) const { return Result(Formula{}(Arg(Compute<T>(args))...)); }
  };

  // A step that costs little has loops that take either argument as a scalar, rather than spread over a tile.
  template <class T, class Function>
  static Loop in_vectors(unsigned scalars) {
    using Result = Codec<std::conditional_t<kGivesBool, Bool, T>>;
    using Vector = Reader<Codec<T>>;
    using Scalar = Reader<Codec<T>, true>;
    // An elementary function is one long chain, which waits for its own results unless others are
    // interleaved.
    constexpr bool kInterleaves = kCost == Cost::High && kLanes > 4 && !std::is_same_v<Function, LaneByLane>;
    constexpr int kChains = kInterleaves ? 4 : 1;
    if constexpr (kArity == 1) {
      return vector_loop<kChains, Result, Function, Vector>;
    } else if constexpr (kCost == Cost::High) {
      return scalars == 0 ? vector_loop<kChains, Result, Function, Vector, Vector> : nullptr;
    } else {
      constexpr int kUnroll = kCheapUnroll<Result>;
      if (scalars == 1) return vector_loop<kUnroll, Result, Function, Scalar, Vector>;
      if (scalars == 2) return vector_loop<kUnroll, Result, Function, Vector, Scalar>;
      return vector_loop<kUnroll, Result, Function, Vector, Vector>;
    }
  }

  template <class T>
  static Loop loop_for(unsigned scalars) {
    if constexpr (IsInteger<T> && std::is_signed_v<T> && (kKinds & kWrapping)) {
      return loop_for<std::make_unsigned_t<T>>(scalars);
    } else if constexpr (kKindOf<T> == kVectorFloat) {
      return in_vectors<T, std::conditional_t<kTakes<Floats>, Formula, LaneByLane>>(scalars);
    } else if constexpr (takes_integer_vectors<T>()) {
      return in_vectors<T, Formula>(scalars);
    } else if constexpr (!kHasScalarLoops) {
      return nullptr;
    } else if constexpr (kArity == 1) {
      return scalar_loop<OnScalars<T>, T>;
    } else {
      return scalars == 0 ? scalar_loop<OnScalars<T>, T, T> : nullptr;
    }
  }

  static Loop find(const LoopKey& key) {
    return visit_dtype(key.dtype, [&]<class T>(T) -> Loop {
      if constexpr (kKinds & kKindOf<T>) return loop_for<T>(key.scalars);
      return nullptr;
    });
  }
};

template <unsigned kKinds, Cost kCost = Cost::Low, class Formula>
constexpr StepDefinition unary(const char* name, Formula, MapOp op = MapOp::Other) {
  return FormulaLoops<1, kKinds, kCost, false, Formula>::define(name, op);
}

template <unsigned kKinds, Cost kCost = Cost::Low, class Formula>
constexpr StepDefinition binary(const char* name, Formula, MapOp op = MapOp::Other) {
  return FormulaLoops<2, kKinds, kCost, false, Formula>::define(name, op);
}

// A step whose result is bool.
template <int kArity, unsigned kKinds, class Formula>
constexpr StepDefinition predicate(const char* name, Formula) {
  return FormulaLoops<kArity, kKinds, Cost::Low, true, Formula>::define(name, MapOp::Other);
}

}  // namespace popxl::POPXL_ISA
