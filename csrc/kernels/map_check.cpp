#include "kernels/map_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "runtime/formats.h"
#include "runtime/require.h"

namespace popxl {
namespace {

void require_of(const MapStep& step, bool holds, const char* fault, const char* detail = "") {
  if (!holds) throw std::invalid_argument(step.op + " " + fault + detail);
}

bool is_value(int value, const std::vector<DType>& dtypes) {
  return value >= 0 && static_cast<size_t>(value) < dtypes.size();
}

bool gives(const StepDefinition& definition, DType dtype, DType result) {
  if (definition.op == MapOp::Cast) return true;
  if (definition.op == MapOp::RoundAtRandom) return dtype == DType::UInt32 && result == DType::Float16;
  if (definition.op == MapOp::Bitcast) return result != DType::Bool && size_of(result) == size_of(dtype);
  return result == (definition.gives_bool ? DType::Bool : dtype);
}

// `dtypes` are those of the earlier values.
const StepDefinition& check_step(const MapStep& step, const std::vector<DType>& dtypes) {
  const std::span<const StepDefinition> rows = step_definitions();
  const auto is_named = [&](const StepDefinition& row) { return row.name == step.op; };
  auto row = std::ranges::find_if(rows, is_named);
  require_of(step, row != rows.end(), "is not an op");
  require_of(step, step.args.size() == row->arity, "has the wrong number of arguments");
  for (int arg : step.args) require_of(step, is_value(arg, dtypes), "may use only earlier values");

  const DType dtype = dtypes[step.args.back()];
  const bool has_condition = row->op == MapOp::Where;
  require_of(step, !has_condition || dtypes[step.args[0]] == DType::Bool, "needs a bool condition");
  const bool rounds = row->op == MapOp::RoundAtRandom;
  require_of(step, !rounds || dtypes[step.args[0]] == DType::Float32, "needs a float32 to round");
  require_of(step, dtypes[step.args[has_condition || rounds]] == dtype, "needs arguments of one dtype");
  row = std::find_if(row, rows.end(),
                     [&](const auto& each) { return is_named(each) && is_in(dtype, each.kinds); });
  require_of(step, row != rows.end(), "does not take ", name_of(dtype));
  require_of(step, gives(*row, dtype, step.dtype), "cannot give ", name_of(step.dtype));
  return *row;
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
bool is_narrow_float(DType dtype) { return is_in(dtype, kFloat8 | kVectorFloat) && size_of(dtype) < 4; }

// Casts have loops to and from a few dtypes only. This is one to pass through on the way, or else `to`.
DType intermediate_dtype(DType from, DType to) {
  if (from == DType::Float32 || to == DType::Float32) return to;
  if (is_narrow_float(from) || is_narrow_float(to)) return DType::Float32;
  if (is_wide(from) || is_wide(to) || from == DType::Int32) return to;
  return DType::Int32;
}

// Whether a cast to a narrow float would round twice by way of float32. An integer does so only if it is too
// long for float32 and yet does not overflow `to`.
bool rounds_twice(DType from, DType to) {
  if (!is_in(from, kInteger)) return from == DType::Float64 || from == DType::Complex128;
  const auto holds_long_integers = []<class T>(T) { return std::isfinite(float(T(0x1p24f))); };
  return size_of(from) >= 4 && is_in(to, kVectorFloat) && visit_vector_float(to, holds_long_integers);
}

int append(CheckedMap& map, CheckedStep step) {
  map.steps.push_back(std::move(step));
  return map.values() - 1;
}

int append_cast(CheckedMap& map, int value, DType from, DType to) {
  if (from == to) return value;
  const DType next = intermediate_dtype(from, to);
  const bool to_odd = is_narrow_float(to) && rounds_twice(from, to);
  const int cast = append(map, {to_odd ? MapOp::CastToOdd : MapOp::Cast, from, next, {value}});
  return append_cast(map, cast, next, to);
}

int append_step(CheckedMap& map, CheckedStep step) {
  if (step.op == MapOp::Bitcast) return step.args[0];
  if (step.op == MapOp::Cast) return append_cast(map, step.args[0], step.dtype, step.result);
  return append(map, std::move(step));
}

// Returns the value that stands for the input. An index of an unusual dtype is counted in int64 and cast.
int add_input(CheckedMap& map, int input) {
  Operand& operand = map.operands[input];
  const bool countable = is_in(operand.dtype, kInteger) && size_of(operand.dtype) >= 4;
  if (operand.slot != kIndexSlot || countable) return input;
  return append_cast(map, input, DType::Int64, std::exchange(operand.dtype, DType::Int64));
}

}  // namespace

int cost_of(const CheckedStep& step) {
  if (step.op == MapOp::DivByRoot) return 7;
  if (step.args.size() == kAdamArgs) return 12;
  const Cost cost = step.definition ? step.definition->cost : Cost::Low;
  const bool is_vectorised = is_in(step.dtype, kVectorFloat) || step.op == MapOp::RoundAtRandom;
  if (cost == Cost::High) return is_vectorised ? 10 : 100;
  if (cost == Cost::Medium) return is_vectorised ? 3 : 30;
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
    renamed.push_back(add_input(map, input));
  }
  for (const MapStep& step : spec.steps) {
    const StepDefinition& definition = check_step(step, dtypes);
    std::vector<int> args;
    for (int arg : step.args) args.push_back(renamed[arg]);
    renamed.push_back(append_step(
        map, {definition.op, dtypes[step.args.back()], step.dtype, std::move(args), &definition}));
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
