#include "runtime/footprint.h"

#include <algorithm>
#include <cstdlib>

namespace popxl {

Footprint::Footprint(const Operand& target)
    : slot_(target.slot), offset_(target.offset), run_bytes_(size_of(target.dtype)) {
  for (int axis = 0; axis < target.rank(); ++axis)
    axes_.push_back({target.shape[axis], target.strides[axis] * run_bytes_, 0});
  merge_axes();
}

Footprint::Footprint(const Operand& table, const Operand& indices, int axis)
    : slot_(table.slot), offset_(table.offset), run_bytes_(size_of(table.dtype)) {
  const int64_t index_bytes = size_of(indices.dtype);
  for (int other = 0; other < table.rank(); ++other) {
    const int64_t stride = other == axis ? 0 : table.strides[other] * run_bytes_;
    axes_.push_back({indices.shape[other], stride, indices.strides[other] * index_bytes});
  }
  lookup_ = Lookup{indices.slot, indices.offset, index_bytes, static_cast<uint64_t>(table.shape[axis]),
                   table.strides[axis] * run_bytes_};
  merge_axes();
  int64_t runs = 1;
  for (const Axis& each : axes_) runs *= each.extent;
  if (runs > table.bytes() / kUndoBlockBytes) *this = Footprint(table);
}

// Takes into the run each axis that leaves only small gaps and that one index serves.
void Footprint::merge_axes() {
  std::sort(axes_.begin(), axes_.end(),
            [](const Axis& a, const Axis& b) { return std::abs(a.stride) < std::abs(b.stride); });
  std::vector<Axis> outer;
  for (const Axis& axis : axes_) {
    if (axis.extent == 0 || axis.index_stride != 0 || std::abs(axis.stride) > run_bytes_ + kUndoBlockBytes) {
      outer.insert(outer.begin(), axis);
    } else {
      offset_ += std::min<int64_t>(axis.stride, 0) * (axis.extent - 1);
      run_bytes_ += std::abs(axis.stride) * (axis.extent - 1);
    }
  }
  axes_ = std::move(outer);
}

}  // namespace popxl
