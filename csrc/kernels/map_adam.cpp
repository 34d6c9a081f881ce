// Finds an Adam update among the steps of a map.
#include <algorithm>
#include <array>
#include <optional>

#include "kernels/map_fuse.h"

namespace popxl {
namespace {

constexpr int kNone = -1;
using Pair = std::array<int, 2>;

// Reads a formula back from the steps. A part that does not fit is kNone, and so are all of its parts.
class Matcher {
 public:
  Matcher(const CheckedMap& map, const std::vector<bool>& scalar) : map_(map), scalar_(scalar) {}

  // The step's arguments, and the two moments' new values.
  std::optional<std::pair<CheckedStep, Pair>> adam(int updated) const {
    using enum MapOp;
    const auto [weight, change] = args(updated, Add);
    const auto [direction, rate] = args(change, Mul);
    const Pair decayed = args(direction, Add), decay = args(decayed[1], Mul);
    const bool decays = decay[0] == weight && weight != kNone;
    const auto [numerator, denominator] = args(decays ? decayed[0] : direction, Div);
    const auto [root, epsilon] = args(denominator, Add);
    const int radicand = args(root, Sqrt)[0];
    const Pair first_scaled = args(numerator, Mul), second_scaled = args(radicand, Mul);
    const bool corrects = first_scaled[0] != kNone;
    const Pair moments = corrects ? Pair{first_scaled[0], second_scaled[0]} : Pair{numerator, radicand};

    const Pair first_terms = args(moments[0], Add), second_terms = args(moments[1], Add);
    const auto [first, first_beta] = args(first_terms[0], Mul);
    const auto [gradient, first_gain] = args(first_terms[1], Mul);
    const auto [second, second_beta] = args(second_terms[0], Mul);
    const Pair square = args(second_terms[1], Mul), gained = args(square[0], Mul);
    if (square[1] != gradient || gained[0] != gradient) return std::nullopt;

    // In the order of AdamArg. A factor that is not used repeats another.
    const std::vector<int> found = {weight,
                                    first,
                                    second,
                                    gradient,
                                    first_beta,
                                    first_gain,
                                    second_beta,
                                    gained[1],
                                    corrects ? first_scaled[1] : rate,
                                    corrects ? second_scaled[1] : rate,
                                    epsilon,
                                    decays ? decay[1] : rate,
                                    rate};
    for (int i = 0; i < kAdamArgs; ++i) {
      if (found[i] == kNone || scalar_[found[i]] != (i >= kFirstBeta)) return std::nullopt;
    }
    const MapOp op = decays ? (corrects ? CorrectedAdamW : AdamW) : (corrects ? CorrectedAdam : Adam);
    return std::pair{CheckedStep{op, DType::Float32, DType::Float32, found}, moments};
  }

 private:
  Pair args(int value, MapOp op) const {
    if (value < map_.inputs) return {kNone, kNone};
    const CheckedStep& step = map_.steps[value - map_.inputs];
    if (step.op != op || step.dtype != DType::Float32) return {kNone, kNone};
    return {step.args.front(), step.args.back()};
  }

  const CheckedMap& map_;
  const std::vector<bool>& scalar_;
};

}  // namespace

void fuse_adam(CheckedMap& map, const std::vector<bool>& scalar) {
  const Matcher matcher(map, scalar);
  for (const int updated : map.results) {
    const auto match = matcher.adam(updated);
    if (!match) continue;
    const auto& [step, moments] = *match;
    const auto is_result = [&](int value) { return std::ranges::count(map.results, value) > 0; };
    if (!std::ranges::all_of(moments, is_result)) continue;
    const int fused = map.values();
    map.steps.push_back(step);
    for (int moment = 0; moment < 2; ++moment) {
      map.steps.push_back({MapOp::ExtraResult, DType::Float32, DType::Float32, {fused}});
      std::ranges::replace(map.results, moments[moment], map.values() - 1);
    }
    std::ranges::replace(map.results, int{updated}, fused);
    return drop_unused_steps(map);
  }
}

}  // namespace popxl
