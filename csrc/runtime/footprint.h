// The memory that a write may change, as runs of bytes.
#pragma once

#include <cstring>
#include <optional>
#include <vector>

#include "runtime/operand.h"

namespace popxl {

// An undo log saves whole blocks of this size, so smaller gaps between runs are not worth skipping.
inline constexpr int64_t kUndoBlockBytes = 256;

class Footprint {
 public:
  explicit Footprint(const Operand& target);

  // Only the parts of a table that a scatter's indices name along an axis.
  Footprint(const Operand& table, const Operand& indices, int axis);

  const char* base(Slots slots) const { return slots[slot_]; }

  // Calls visit(start, bytes) for runs that cover the write. They lie within the operand's extent.
  template <class Visit>
  void for_each_run(Slots slots, const Visit& visit) const {
    walk(0, slots[slot_] + offset_, lookup_ ? slots[lookup_->slot] + lookup_->offset : nullptr, visit);
  }

 private:
  // Strides here count bytes.
  struct Axis {
    int64_t extent;
    int64_t stride;
    int64_t index_stride;
  };

  struct Lookup {
    int slot;
    int64_t offset;
    int64_t index_bytes;
    uint64_t limit;
    int64_t stride;
  };

  void merge_axes();

  template <class Visit>
  void walk(size_t depth, char* start, const char* index, const Visit& visit) const {
    if (depth < axes_.size()) {
      const Axis& axis = axes_[depth];
      for (int64_t i = 0; i < axis.extent; ++i)
        walk(depth + 1, start + i * axis.stride, index + i * axis.index_stride, visit);
    } else if (!lookup_) {
      visit(start, run_bytes_);
    } else {
      uint64_t position = 0;  // a negative index reads as a large one, which at worst saves too much
      std::memcpy(&position, index, lookup_->index_bytes);
      if (position < lookup_->limit)
        visit(start + static_cast<int64_t>(position) * lookup_->stride, run_bytes_);
    }
  }

  int slot_;
  int64_t offset_;
  int64_t run_bytes_;
  std::vector<Axis> axes_;
  std::optional<Lookup> lookup_;
};

}  // namespace popxl
