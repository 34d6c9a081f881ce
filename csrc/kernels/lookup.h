// What `gather` and `scatter` share. Each pairs a dense operand with the elements of a table that indices
// name. Their loops look up a block of indices, and move one run of elements for each.
#pragma once

#include "kernels/tiles.h"
#include "kernels/visit_dtype.h"
#include "runtime/require.h"

namespace popxl::lookup {

enum { kDense, kIndices, kTable, kOperands };

inline constexpr int64_t kBlock = 256;  // indices looked up at a time
inline constexpr int64_t kOutOfRange = -1;

// Element strides from one run to the next, along a run, and along the table's indexed axis.
struct Strides {
  int64_t dense_row;
  int64_t table_row;
  int64_t dense_column;
  int64_t table_column;
  int64_t table_axis;
};

// One run of `columns` elements for each of `rows` positions.
struct Block {
  char* dense;
  char* table;
  const int64_t* positions;
  int64_t rows;
  int64_t columns;
};

// Turns indices of any integer dtype into positions on the table's axis, or kOutOfRange.
class IndexReader {
 public:
  IndexReader(DType dtype, int64_t limit) : size_(size_of(dtype)), limit_(limit) {
    visit_dtype(dtype, [this]<class T>(T) {
      require(IsInteger<T>, "indices must be integers");
      if constexpr (IsInteger<T>) read_ = read_as<T>;
    });
  }

  void read(int64_t* positions, const char* indices, int64_t offset, int64_t stride, int64_t count) const {
    read_(positions, indices + offset * size_, stride, count, limit_);
  }

 private:
  template <class T>
  static void read_as(int64_t* positions, const char* indices, int64_t stride, int64_t count,
                      uint64_t limit) {
    for (int64_t i = 0; i < count; ++i) {
      const auto index = static_cast<uint64_t>(reinterpret_cast<const T*>(indices)[i * stride]);
      positions[i] = index < limit ? static_cast<int64_t>(index) : kOutOfRange;
    }
  }

  void (*read_)(int64_t*, const char*, int64_t, int64_t, uint64_t) = nullptr;
  int64_t size_;
  int64_t limit_;
};

// Checks the operands, and returns the dense operand's axes. The table's stride is zero on the indexed one.
inline Axes checked_axes(const Operand& dense, const Operand& indices, const Operand& table, int64_t axis) {
  require(dense.dtype == table.dtype && dense.rank() == table.rank(),
          "the data must have one dtype and rank");
  require(axis >= 0 && axis < dense.rank(), "axis is out of range");
  require(indices.shape == dense.shape, "there must be one index for each element that moves");
  Axes axes = axes_of({&dense, &indices, &table});
  for (int other = 0; other < dense.rank(); ++other) {
    require(other == axis || dense.shape[other] == table.shape[other], "the shapes must agree off the axis");
    if (other == axis || table.shape[axis] == 0) axes[other].strides[kTable] = 0;
  }
  return axes;
}

// Takes the innermost axis if one index serves all of it, and otherwise gives runs of one element.
inline Axis take_run_axis(Axes& axes) {
  if (!axes.empty() && axes.back().strides[kIndices] == 0) return take_last_axis(axes, kOperands);
  return {1, Dims(kOperands, 0)};
}

inline Strides strides_of(const Axis& rows, const Axis& columns, int64_t table_axis) {
  return {rows.strides[kDense], rows.strides[kTable], columns.strides[kDense], columns.strides[kTable],
          table_axis};
}

}  // namespace popxl::lookup
