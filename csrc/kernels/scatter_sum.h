// The float32 `scatter` that sums along a long axis, where adding one value after another would drift.
#pragma once

#include "kernels/lookup.h"
#include "runtime/kernel.h"

namespace popxl::lookup {

// Up to this many values are added to the table one by one.
inline constexpr int64_t kLongestSerialSum = 2048;

std::unique_ptr<Kernel> make_long_sum(const Operands& operands);

}  // namespace popxl::lookup
