// What `gather` and `scatter` share. Each pairs a dense operand with the elements of a table that indices
// name. They look up a block of indices (the rows), and move each index's elements (the columns).
#pragma once

#include <functional>

#include "kernels/simd/lookup_block.h"
#include "kernels/tiles.h"
#include "runtime/kernel.h"

namespace popxl::lookup {

enum { kDense, kIndices, kTable, kOperands };

struct Operands {
  Operand dense;
  Operand indices;
  Operand table;
  int64_t axis;

  // Checks the operands, and returns the dense operand's axes. The table's stride is zero on the indexed one.
  Axes checked_axes() const;
};

// Takes the innermost axis if one index serves all of it, and otherwise gives an axis of size 1.
Axis take_columns(Axes& axes);

// Gives the loop for runs of about `columns` elements with these strides.
using ChooseMove = std::function<MoveBlock(const LookupStrides& strides, int64_t columns)>;

class Mover {
 public:
  Mover() = default;
  Mover(const Operands& operands, const Axis& rows, const Axis& columns, const ChooseMove& choose);

  // The work per element, in cheap elements.
  int64_t cost() const { return by_runs_ ? 1 : 4; }

  // How many of the rows and columns one block should take.
  std::pair<int64_t, int64_t> block_shape(int64_t rows, int64_t columns) const;

  // Moves the block that starts at the tile's offsets.
  void move(Slots slots, const Tile<kOperands>& tile) const;

 private:
  void move_by_columns(const LookupBlock& block) const;

  Operands operands_;
  int64_t size_;
  int64_t index_size_;
  int64_t index_stride_;
  int64_t limit_;
  ReadIndices read_;
  bool by_runs_;  // whether a row's elements lie closer together than a column's
  LookupStrides strides_;
  LookupStrides slice_strides_;  // with rows and columns exchanged, for indices that count upwards
  MoveBlock move_;
  MoveBlock move_slice_;
};

// The float32 `scatter` that sums along a long axis, where adding one value after another would drift.
std::unique_ptr<Kernel> make_long_sum(const Operands& operands);

}  // namespace popxl::lookup
