// What the two implementations of the matmul kernel share.
#pragma once

#include <memory>

#include "kernels/half_partials.h"
#include "runtime/kernel.h"

namespace popxl {

// The last two axes of an operand.
inline int64_t rows_of(const Operand& matrix) { return matrix.shape.end()[-2]; }
inline int64_t columns_of(const Operand& matrix) { return matrix.shape.back(); }

// Where a matrix starts, given its row-major index over the batch axes.
inline char* batch_data(const Operand& operand, Slots slots, int64_t batch) {
  int64_t offset = 0;
  for (int axis = operand.rank() - 3; batch > 0; --axis) {
    offset += batch % operand.shape[axis] * operand.strides[axis];
    batch /= operand.shape[axis];
  }
  return operand.data(slots) + offset * size_of(operand.dtype);
}

// Both take a checked spec whose product has elements. The first is for kVectorFloat.
std::unique_ptr<Kernel> make_float_matmul(const KernelSpec& spec, const std::optional<HalfPartials>& half);
std::unique_ptr<Kernel> make_plain_matmul(const KernelSpec& spec);

}  // namespace popxl
