// What the kernels that work along the last axis share.
#pragma once

#include "kernels/arity.h"
#include "kernels/tiles.h"

namespace popxl {

// Rows of an x and a y that agree on every axis but the last.
class RowPairs {
 public:
  // Neighbouring rows.
  struct Group {
    const char* x;
    char* y;
    int64_t rows;
  };

  // Strides count elements: a `step` is along a row, and a `pitch` from one row of a group to the next.
  struct Shape {
    int64_t x_length, x_step, x_pitch;
    int64_t y_length, y_step, y_pitch;
  };

  static constexpr int64_t kMaxRows = 256;  // in a group

  // `cost` is the work per element of x, in cheap elements. Groups hold `least_rows` where they can.
  RowPairs(const KernelSpec& spec, int64_t cost, int64_t least_rows = 1) {
    require_reads(spec, 1);
    x_ = spec.reads[0];
    y_ = spec.writes[0];
    require(x_.rank() >= 1 && x_.rank() == y_.rank() &&
                std::equal(x_.shape.begin(), x_.shape.end() - 1, y_.shape.begin()),
            "x and y must have a last axis, and agree on the others");
    x_size_ = size_of(x_.dtype);
    y_size_ = size_of(y_.dtype);
    Axes outer = axes_of({&x_, &y_});
    const Axis along = take_last_axis(outer, 2);
    outer = merge_axes(in_memory_order(outer, 0));
    Axis across = take_last_axis(outer, 2);
    if (y_.elements() == 0) across.extent = 0;
    shape_ = {along.extent,    along.strides[0], across.strides[0],
              y_.shape.back(), along.strides[1], across.strides[1]};
    const int64_t row_cost = std::max<int64_t>(along.extent, 1) * cost;
    const int64_t rows = std::clamp(kTaskElements / row_cost, least_rows, kMaxRows);
    tiles_ = Tiles<2>(outer, Tiles<2>::single_row(), {across, rows}, row_cost, has_distinct_elements(y_));
  }

  DType x_dtype() const { return x_.dtype; }
  DType y_dtype() const { return y_.dtype; }
  const Shape& shape() const { return shape_; }

  // Refuses a y that cannot hold positions in x's rows.
  void require_positions() const {
    require(y_.dtype == DType::Int32, "y must be int32");
    require(shape_.x_length <= INT32_MAX, "the last axis is too long for int32 positions");
  }

  // Calls visit(group) until every row is visited, from several threads if there is enough work.
  template <class Visit>
  void for_each(Slots slots, const Visit& visit) const {
    const char* x = x_.data(slots);
    char* y = y_.data(slots);
    tiles_.for_each([&](const Tile<2>& tile) {
      visit(Group{x + tile.offsets[0] * x_size_, y + tile.offsets[1] * y_size_, tile.columns});
    });
  }

 private:
  Operand x_;
  Operand y_;
  int64_t x_size_;
  int64_t y_size_;
  Shape shape_;
  Tiles<2> tiles_;
};

}  // namespace popxl
