#include "kernels/map_fuse.h"

#include <algorithm>

namespace popxl {
namespace {

class Fuser {
 public:
  Fuser(const CheckedMap& map, const std::vector<Access>& access) : map_(map), uses_(map.values()) {
    for (int input = 0; input < map.inputs; ++input) {
      scalar_.push_back(access[input] == Access::Uniform || access[input] == Access::PerRow);
    }
    for (const CheckedStep& step : map.steps) {
      scalar_.push_back(std::ranges::all_of(step.args, [&](int arg) -> bool { return scalar_[arg]; }));
      for (int arg : step.args) ++uses_[arg];
    }
    for (int result : map.results) ++uses_[result];
  }

  const std::vector<bool>& scalars() const { return scalar_; }

  CheckedStep fused(const CheckedStep& step) const {
    const bool is_float = is_in(step.dtype, kVectorFloat);
    if (is_float && (step.op == MapOp::Add || step.op == MapOp::Sub)) return with_product(step);
    if (is_float && step.op == MapOp::Div) return with_root(step);
    if (step.dtype == DType::UInt32 && step.op == MapOp::BitwiseOr) return with_shifts(step);
    return step;
  }

 private:
  // The step that makes a value, if it is of this op, varies along a row and has no other use.
  const CheckedStep* absorbable(int value, MapOp op, DType dtype) const {
    if (value < map_.inputs || uses_[value] != 1 || scalar_[value]) return nullptr;
    const CheckedStep& step = map_.steps[value - map_.inputs];
    return step.op == op && step.dtype == dtype ? &step : nullptr;
  }

  CheckedStep with_product(const CheckedStep& step) const {
    int other = step.args[0];
    const CheckedStep* product = absorbable(step.args[1], MapOp::Mul, step.dtype);
    if (!product && step.op == MapOp::Add) {
      other = step.args[1];
      product = absorbable(step.args[0], MapOp::Mul, step.dtype);
    }
    if (!product) return step;
    int a = product->args[0], b = product->args[1];
    if (scalar_[a]) std::swap(a, b);
    return {step.op == MapOp::Add ? MapOp::AddProduct : MapOp::SubProduct,
            step.dtype,
            step.result,
            {other, a, b}};
  }

  // The scaling that adaptive optimisers share.
  CheckedStep with_root(const CheckedStep& step) const {
    const CheckedStep* sum = absorbable(step.args[1], MapOp::Add, step.dtype);
    if (!sum) return step;
    for (int side : {0, 1}) {
      const CheckedStep* root = absorbable(sum->args[side], MapOp::Sqrt, step.dtype);
      if (!root) continue;
      return {MapOp::DivByRoot, step.dtype, step.result, {step.args[0], root->args[0], sum->args[1 - side]}};
    }
    return step;
  }

  CheckedStep with_shifts(const CheckedStep& step) const {
    for (int side : {0, 1}) {
      const CheckedStep* left = absorbable(step.args[side], MapOp::ShiftLeft, step.dtype);
      const CheckedStep* right = absorbable(step.args[1 - side], MapOp::ShiftRight, step.dtype);
      if (!left || !right || left->args[0] != right->args[0]) continue;
      if (!scalar_[left->args[1]] || !scalar_[right->args[1]]) continue;
      return {MapOp::Rotate, step.dtype, step.result, {left->args[0], left->args[1], right->args[1]}};
    }
    return step;
  }

  const CheckedMap& map_;
  std::vector<int> uses_;
  std::vector<bool> scalar_;
};

}  // namespace

CheckedMap fuse_steps(CheckedMap map, const std::vector<Access>& access) {
  fuse_adam(map, Fuser(map, access).scalars());
  const Fuser fuser(map, access);
  for (CheckedStep& step : map.steps) step = fuser.fused(step);
  drop_unused_steps(map);
  return map;
}

}  // namespace popxl
