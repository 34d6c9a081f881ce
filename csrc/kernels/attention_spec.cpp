#include <cmath>

#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "runtime/require.h"
#include "runtime/scratch.h"

namespace popxl {
namespace {

constexpr int64_t kMaxKeys = 1 << 20, kMaxWidth = 1 << 12;
constexpr size_t kMaxProducts = 4;

// The map with only one stage's result, and with that stage's placeholder as input 0.
std::optional<BlockMap> stage_of(MapSpec map, int stage) {
  const bool is_rounded = stage == kWeights || stage == kScoresGrad;  // by the softmax's loops
  const bool is_plain = map.results[stage] == stage;
  if (is_plain && (is_rounded || map.inputs[stage].dtype == DType::Float32)) return std::nullopt;
  const auto swap = [stage](int& value) { value = value == stage ? 0 : value == 0 ? stage : value; };
  std::swap(map.inputs[0], map.inputs[stage]);
  for (MapStep& step : map.steps) std::ranges::for_each(step.args, swap);
  map.results = {map.results[stage]};
  swap(map.results[0]);
  return BlockMap(map, true);
}

}  // namespace

Attention::Attention(const KernelSpec& spec) : gradient_bound(spec.attribute<double>("gradient_bound")) {
  require(spec.map && spec.map->inputs.size() >= kStages && spec.map->results.size() == kStages &&
              spec.map->outputs.empty(),
          "expected a map with an input and a result for each stage, and no outputs");
  const Operand& all = spec.map->inputs[kWeights];
  require(all.rank() >= 2 && all.elements() > 0, "the scores must be matrices with elements");
  queries = rows_of(all), keys = columns_of(all), softmax_dtype = all.dtype;
  require(keys <= kMaxKeys, "too many keys");
  require_vector_float(softmax_dtype);
  for (int stage = 0; stage < kStages; ++stage) {
    require(spec.map->inputs[stage].shape == all.shape, "a map's operands must have one shape");
    stages[stage] = stage_of(*spec.map, stage);
  }

  const Dims& shared = spec.attribute<Dims>("shared");
  require(std::ssize(shared) == all.rank() - 1, "`shared` needs a flag for each axis but the last");
  rows_share_masks = shared.back() != 0;
  for (int axis = all.rank() - 3; axis >= 0; batches *= all.shape[axis--]) {
    owners.insert(owners.begin(), {all.shape[axis], {shared[axis] ? 0 : batches}});
  }

  const auto checked = [&](const std::vector<Operand>& operands, size_t index) -> const Operand& {
    require(index < operands.size(), "wrong number of operands");
    const Operand& operand = operands[index];
    require_vector_float(operand.dtype);
    require(operand.rank() == all.rank() && operand.elements() > 0 &&
                std::equal(all.shape.begin(), all.shape.end() - 2, operand.shape.begin()),
            "operands must have elements, and the batch axes of the scores");
    return operand;
  };
  size_t reads = 0;
  const auto add_pair = [&] {
    const Operand &a = checked(spec.reads, reads++), &b = checked(spec.reads, reads++);
    require(rows_of(a) == queries && columns_of(b) == keys && columns_of(a) == rows_of(b) &&
                rows_of(b) <= kMaxWidth,
            "a pair of factors must give the scores' shape");
    factors.insert(factors.end(), {{a, true, true}, {b, false, false}});
    return factors.size() - 2;
  };

  const Dims &of_gradient = spec.attribute<Dims>("of_gradient"),
             &transposed = spec.attribute<Dims>("transposed");
  const size_t count = transposed.size();
  require(count > 0 && count <= kMaxProducts && of_gradient.size() == count, "wrong number of products");
  if (spec.attribute<int64_t>("resumes")) {
    kept = checked(spec.reads, reads++);
  } else {
    scores = add_pair();
    if (spec.writes.size() > count) kept = checked(spec.writes, count);
  }
  require(!kept || (kept->shape == all.shape && kept->dtype == DType::Float32 &&
                    has_distinct_elements(*kept) && (keys == 1 || kept->strides.back() == 1)),
          "the probabilities are kept as rows of float32");
  if (std::ranges::any_of(of_gradient, [](int64_t flag) { return flag != 0; })) weights_grad = add_pair();
  for (size_t i = 0; i < count; ++i) {
    const Operand &factor = checked(spec.reads, reads++), &result = checked(spec.writes, i);
    require(rows_of(factor) == (transposed[i] ? queries : keys) &&
                rows_of(result) == (transposed[i] ? keys : queries) &&
                columns_of(factor) == columns_of(result) && columns_of(result) <= kMaxWidth,
            "a product's shapes do not fit");
    require(has_distinct_elements(result), "each element of a result needs an address of its own");
    products.push_back({result, factors.size(), of_gradient[i] != 0, transposed[i] != 0});
    factors.push_back({factor, false, transposed[i] != 0});
  }
  require(reads == spec.reads.size() && spec.writes.size() == count + (scores && kept),
          "wrong number of operands");
}

// The stage is monotonic in each score, so its values at the two bounds enclose all that it can give.
Columns Attention::visible_keys(Slots slots, int64_t row, int64_t rows) const {
  constexpr float kGap = 128;  // exp(-104) is 0 already
  thread_local Scratch scratch;
  float *low = scratch.reserve<float>(2 * keys), *high = low + keys;
  const Columns all{0, keys};
  Columns found{keys, 0};
  if (rows_share_masks) rows = 1;
  for (int64_t at = row + rows - 1; at >= row && found.size() < keys; --at) {
    std::fill_n(low, keys, -kScoreBound);
    std::fill_n(high, keys, kScoreBound);
    for (float* values : {low, high}) run_stage(kScores, slots, at, 1, all, {values, 0}, {values, 0});
    const float floor = loops.order(low, high, keys);
    if (!std::isfinite(floor)) return all;
    loops.cover(high, keys, floor - kGap, found);
  }
  return found;
}

}  // namespace popxl
