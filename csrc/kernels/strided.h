// Simplifies the axes of same-shape operands when a kernel loads, and walks them when it runs.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <utility>
#include <vector>

#include "runtime/operand.h"

namespace popxl {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

struct Axis {
  int64_t extent;
  Dims strides;  // one per operand
};

// Outermost first.
using Axes = std::vector<Axis>;

// The first operand gives the shape. The others must have its rank.
inline Axes axes_of(const std::vector<const Operand*>& operands) {
  Axes axes;
  for (int axis = 0; axis < operands[0]->rank(); ++axis) {
    axes.push_back({operands[0]->shape[axis], {}});
    for (const Operand* operand : operands) axes.back().strides.push_back(operand->strides[axis]);
  }
  return axes;
}

// Drops axes of size 1, and joins neighbours that every operand steps through as one, in row-major order.
inline Axes merge_axes(const Axes& axes) {
  Axes merged;
  for (const Axis& axis : axes) {
    if (axis.extent == 1) continue;
    const auto continues = [&](int64_t inner, int64_t outer) { return inner * axis.extent == outer; };
    if (!merged.empty() && std::ranges::equal(axis.strides, merged.back().strides, continues)) {
      merged.back() = {merged.back().extent * axis.extent, axis.strides};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

// Reorders the axes to follow one operand's memory: its smallest stride comes last.
inline Axes in_memory_order(Axes axes, size_t operand) {
  std::ranges::stable_sort(axes, [operand](const Axis& a, const Axis& b) {
    return std::abs(a.strides[operand]) > std::abs(b.strides[operand]);
  });
  return axes;
}

// False if two positions may share an address, as they do along a zero stride.
inline bool has_distinct_elements(const Operand& operand) {
  Axes axes = merge_axes(in_memory_order(axes_of({&operand}), 0));
  for (int64_t span = 1; !axes.empty(); axes.pop_back()) {
    const int64_t stride = std::abs(axes.back().strides[0]);
    if (stride < span) return false;
    span += (axes.back().extent - 1) * stride;
  }
  return true;
}

// Removes and returns the innermost axis, or one of size 1 if there is none.
inline Axis take_last_axis(Axes& axes, size_t operands) {
  if (axes.empty()) return {1, Dims(operands, 0)};
  Axis last = std::move(axes.back());
  axes.pop_back();
  return last;
}

// One operand's offset at the position numbered `flat` in row-major order.
inline int64_t offset_at(const Axes& axes, size_t operand, int64_t flat) {
  int64_t offset = 0;
  for (auto axis = axes.rbegin(); flat > 0; ++axis) {
    offset += flat % axis->extent * axis->strides[operand];
    flat /= axis->extent;
  }
  return offset;
}

// The positions of some axes in row-major order, as offsets into N operands. Walking allocates nothing.
template <size_t N>
class Walk {
 public:
  using Offsets = std::array<int64_t, N>;

  Walk() = default;  // one position, at offset zero

  explicit Walk(const Axes& axes) {
    for (const Axis& axis : merge_axes(axes)) {
      Step step{axis.extent, {}};
      std::copy_n(axis.strides.begin(), N, step.strides.begin());
      steps_.insert(steps_.begin(), step);
      size_ *= axis.extent;
    }
  }

  int64_t size() const { return size_; }

  // The offsets of the position numbered `flat`, which is below size().
  Offsets at(int64_t flat) const {
    int64_t index[kMaxRank];
    return seek(flat, index);
  }

  // Calls visit(offsets) at the positions from `begin` up to `end`.
  template <class Visit>
  void for_each(int64_t begin, int64_t end, Visit&& visit) const {
    if (begin >= end) return;
    int64_t index[kMaxRank];
    Offsets offsets = seek(begin, index);
    while (true) {
      visit(std::as_const(offsets));
      if (++begin == end) return;
      advance(index, offsets);
    }
  }

 private:
  struct Step {
    int64_t extent;
    Offsets strides;
  };

  Offsets seek(int64_t flat, int64_t* index) const {
    Offsets offsets{};
    for (const Step& step : steps_) {
      const int64_t carried = flat < step.extent ? 0 : flat / step.extent;
      *index = flat - carried * step.extent;
      for (size_t i = 0; i < N; ++i) offsets[i] += *index * step.strides[i];
      flat = carried;
      ++index;
    }
    return offsets;
  }

  void advance(int64_t* index, Offsets& offsets) const {
    for (const Step& step : steps_) {
      for (size_t i = 0; i < N; ++i) offsets[i] += step.strides[i];
      if (++*index < step.extent) return;
      for (size_t i = 0; i < N; ++i) offsets[i] -= step.extent * step.strides[i];
      *index++ = 0;
    }
  }

  std::vector<Step> steps_;  // innermost first
  int64_t size_ = 1;
};

}  // namespace popxl
