#include "kernels/map_check.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include "kernels/visit_dtype.h"
#include "runtime/require.h"

namespace popxl {
namespace {

enum Kinds : unsigned {
  kBool = 1,
  kInteger = 2,
  kFloat8 = 4,
  kFloat = 8,
  kComplex = 16,
  kReal = kInteger | kFloat,
  kNumber = kReal | kComplex,
  kAny = kBool | kFloat8 | kNumber,
};

Kinds kind_of(DType dtype) {
  return visit_dtype(dtype, []<class T>(T) {
    return IsBool<T>      ? kBool
           : IsInteger<T> ? kInteger
           : IsFloat8<T>  ? kFloat8
           : IsFloat<T>   ? kFloat
                          : kComplex;
  });
}

struct Signature {
  std::string_view name;
  MapOp op;
  size_t arity;
  unsigned kinds;
  bool gives_bool = false;
};

constexpr Signature kSignatures[] = {
    {"cast", MapOp::Cast, 1, kAny},
    {"bitcast", MapOp::Bitcast, 1, kAny},
    {"where", MapOp::Where, 3, kAny},
    {"add", MapOp::Add, 2, kNumber},
    {"sub", MapOp::Sub, 2, kNumber},
    {"mul", MapOp::Mul, 2, kNumber},
    {"div", MapOp::Div, 2, kNumber},
    {"negate", MapOp::Negate, 1, kNumber},
    {"pow", MapOp::Pow, 2, kNumber},
    {"abs", MapOp::Abs, 1, kReal},
    {"sign", MapOp::Sign, 1, kReal},
    {"fmod", MapOp::Fmod, 2, kReal},
    {"maximum", MapOp::Maximum, 2, kReal},
    {"minimum", MapOp::Minimum, 2, kReal},
    {"relu", MapOp::Relu, 1, kReal},
    {"floor", MapOp::Floor, 1, kReal},
    {"ceil", MapOp::Ceil, 1, kReal},
    {"round", MapOp::Round, 1, kReal},
    {"sqrt", MapOp::Sqrt, 1, kNumber},
    {"exp", MapOp::Exp, 1, kFloat | kComplex},
    {"log", MapOp::Log, 1, kFloat | kComplex},
    {"sin", MapOp::Sin, 1, kFloat | kComplex},
    {"cos", MapOp::Cos, 1, kFloat | kComplex},
    {"tanh", MapOp::Tanh, 1, kFloat | kComplex},
    {"log2", MapOp::Log2, 1, kFloat},
    {"log1p", MapOp::Log1p, 1, kFloat},
    {"expm1", MapOp::Expm1, 1, kFloat},
    {"erf", MapOp::Erf, 1, kFloat},
    {"sigmoid", MapOp::Sigmoid, 1, kFloat},
    {"gelu", MapOp::Gelu, 1, kFloat},
    {"geluerf", MapOp::GeluErf, 1, kFloat},
    {"swish", MapOp::Swish, 1, kFloat},
    {"relu_grad", MapOp::ReluGrad, 2, kFloat},
    {"gelu_grad", MapOp::GeluGrad, 2, kFloat},
    {"geluerf_grad", MapOp::GeluErfGrad, 2, kFloat},
    {"swish_grad", MapOp::SwishGrad, 2, kFloat},
    {"equal", MapOp::Equal, 2, kBool | kNumber, true},
    {"greater", MapOp::Greater, 2, kBool | kReal, true},
    {"greater_equal", MapOp::GreaterEqual, 2, kBool | kReal, true},
    {"isnan", MapOp::IsNan, 1, kFloat, true},
    {"isinf", MapOp::IsInf, 1, kFloat, true},
    {"isfinite", MapOp::IsFinite, 1, kFloat, true},
    {"bitwise_and", MapOp::BitwiseAnd, 2, kBool | kInteger},
    {"bitwise_or", MapOp::BitwiseOr, 2, kBool | kInteger},
    {"bitwise_xor", MapOp::BitwiseXor, 2, kBool | kInteger},
    {"bitwise_not", MapOp::BitwiseNot, 1, kBool | kInteger},
    {"shift_left", MapOp::ShiftLeft, 2, kInteger},
    {"shift_right", MapOp::ShiftRight, 2, kInteger},
};

void require_of(const MapStep& step, bool holds, const char* fault, const char* detail = "") {
  if (!holds) throw std::invalid_argument(step.op + " " + fault + detail);
}

bool is_value(int value, const std::vector<DType>& dtypes) {
  return value >= 0 && static_cast<size_t>(value) < dtypes.size();
}

bool gives(const Signature& signature, DType dtype, DType result) {
  if (signature.op == MapOp::Cast) return true;
  if (signature.op == MapOp::Bitcast) return result != DType::Bool && size_of(result) == size_of(dtype);
  return result == (signature.gives_bool ? DType::Bool : dtype);
}

// `dtypes` are those of the earlier values.
MapOp check_step(const MapStep& step, const std::vector<DType>& dtypes) {
  const Signature* signature = std::ranges::find(kSignatures, step.op, &Signature::name);
  require_of(step, signature != std::end(kSignatures), "is not an op");
  require_of(step, step.args.size() == signature->arity, "has the wrong number of arguments");
  for (int arg : step.args) require_of(step, is_value(arg, dtypes), "may use only earlier values");

  const DType dtype = dtypes[step.args.back()];
  const bool has_condition = signature->op == MapOp::Where;
  require_of(step, !has_condition || dtypes[step.args[0]] == DType::Bool, "needs a bool condition");
  require_of(step, dtypes[step.args[has_condition]] == dtype, "needs arguments of one dtype");
  require_of(step, kind_of(dtype) & signature->kinds, "does not take ", name_of(dtype));
  require_of(step, gives(*signature, dtype, step.dtype), "cannot give ", name_of(step.dtype));
  return signature->op;
}

void check_operands(const MapSpec& spec) {
  require(!spec.outputs.empty(), "a map needs an output");
  require(spec.results.size() == spec.outputs.size(), "a map needs one result per output");
  for (const auto* operands : {&spec.inputs, &spec.outputs}) {
    for (const Operand& operand : *operands) {
      require(operand.shape == spec.outputs[0].shape, "a map's operands must have one shape");
    }
  }
}

bool is_wide(DType dtype) { return size_of(dtype) > 4; }
bool is_narrow_float(DType dtype) { return dtype == DType::Float16 || kind_of(dtype) == kFloat8; }

// Casts have loops to and from a few dtypes only. This is one to stop at on the way, or else `to`. No route
// rounds twice: an integer that float32 cannot hold overflows every narrower float.
DType stopover(DType from, DType to) {
  if (from == DType::Float32 || to == DType::Float32) return to;
  if (is_narrow_float(from) || is_narrow_float(to)) return DType::Float32;
  if (is_wide(from) || is_wide(to) || from == DType::Int32) return to;
  return DType::Int32;
}

int append(CheckedMap& map, CheckedStep step) {
  map.steps.push_back(std::move(step));
  return map.values() - 1;
}

int append_cast(CheckedMap& map, int value, DType from, DType to) {
  if (from == to) return value;
  const DType next = stopover(from, to);
  const bool rounds_early = next != to && (from == DType::Float64 || from == DType::Complex128);
  const int cast = append(map, {rounds_early ? MapOp::CastToOdd : MapOp::Cast, from, next, {value}});
  return append_cast(map, cast, next, to);
}

int append_step(CheckedMap& map, CheckedStep step) {
  if (step.op == MapOp::Bitcast) return step.args[0];
  if (step.op == MapOp::Cast) return append_cast(map, step.args[0], step.dtype, step.result);
  return append(map, std::move(step));
}

// Returns the value that stands for the input. An index of an unusual dtype is counted in int64 and cast.
int adopt_input(CheckedMap& map, int input) {
  Operand& operand = map.operands[input];
  const bool countable = kind_of(operand.dtype) == kInteger && size_of(operand.dtype) >= 4;
  if (operand.slot != kIndexSlot || countable) return input;
  return append_cast(map, input, DType::Int64, std::exchange(operand.dtype, DType::Int64));
}

}  // namespace

int cost_of(const CheckedStep& step) {
  using enum MapOp;
  constexpr MapOp kElementary[] = {Pow,  Fmod,    Exp,   Log,      Sin,         Cos,
                                   Tanh, Log2,    Log1p, Expm1,    Erf,         Sigmoid,
                                   Gelu, GeluErf, Swish, GeluGrad, GeluErfGrad, SwishGrad};
  const bool is_vectorised = is_vector_float(step.dtype);
  if (std::ranges::count(kElementary, step.op) > 0) return is_vectorised ? 5 : 100;
  if (step.op == DivByRoot) return 7;
  if (step.args.size() == kAdamArgs) return 12;
  if (step.op == Div || step.op == Sqrt) return is_vectorised ? 3 : 30;
  return is_wide(step.dtype) ? 4 : 1;
}

void drop_unused_steps(CheckedMap& map) {
  std::vector<bool> used(map.values());
  for (int result : map.results) used[result] = true;
  for (int value = map.values() - 1; value >= map.inputs; --value) {
    if (!used[value]) continue;
    for (int arg : map.steps[value - map.inputs].args) used[arg] = true;
  }
  std::vector<int> renamed(map.inputs);
  std::iota(renamed.begin(), renamed.end(), 0);
  for (CheckedStep& step : std::exchange(map.steps, {})) {
    for (int& arg : step.args) arg = renamed[arg];
    renamed.push_back(used[renamed.size()] ? append(map, std::move(step)) : -1);
  }
  for (int& result : map.results) result = renamed[result];
}

CheckedMap check_map(const MapSpec& spec) {
  check_operands(spec);
  CheckedMap map{spec.inputs, static_cast<int>(spec.inputs.size()), {}, {}};
  // For each value of the MapSpec, its dtype and its number in the CheckedMap.
  std::vector<DType> dtypes;
  std::vector<int> renamed;
  for (int input = 0; input < map.inputs; ++input) {
    dtypes.push_back(spec.inputs[input].dtype);
    renamed.push_back(adopt_input(map, input));
  }
  for (const MapStep& step : spec.steps) {
    const MapOp op = check_step(step, dtypes);
    std::vector<int> args;
    for (int arg : step.args) args.push_back(renamed[arg]);
    renamed.push_back(append_step(map, {op, dtypes[step.args.back()], step.dtype, std::move(args)}));
    dtypes.push_back(step.dtype);
  }
  for (size_t i = 0; i < spec.outputs.size(); ++i) {
    require(is_value(spec.results[i], dtypes), "a map's result must be one of its values");
    require(dtypes[spec.results[i]] == spec.outputs[i].dtype, "a map's output must have its result's dtype");
    map.results.push_back(renamed[spec.results[i]]);
    map.operands.push_back(spec.outputs[i]);
  }
  drop_unused_steps(map);
  return map;
}

}  // namespace popxl
