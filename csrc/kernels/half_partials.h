// Products whose running sums are float16. `popxl/ops/partials.py` states the rule.
#pragma once

#include <optional>

#include "kernels/gemm_loops.h"
#include "runtime/kernel.h"

namespace popxl {

class HalfPartials {
 public:
  // Null unless the spec has the attribute "share". It checks the number of reads: two, or three with noise.
  static std::optional<HalfPartials> of(const KernelSpec& spec, int64_t depth);

  int64_t share() const { return share_; }

  // For the sums from a row and a column on. The rows of all batches or groups are numbered together. With
  // `transposed`, the micro-kernel's rows are these columns.
  HalfSums at(Slots slots, int64_t row, int64_t column, bool transposed = false) const;

 private:
  int64_t share_;
  bool saturate_;
  std::optional<Operand> offsets_;
};

// The same sums from a place in the micro-kernel's own matrices on. The depth is that of whole shares.
HalfSums from(HalfSums sums, int64_t row, int64_t depth, int64_t column);

// Whole shares that are about `depth` long together.
inline int64_t whole_shares(int64_t depth, int64_t share) {
  return std::max<int64_t>(depth / share, 1) * share;
}

}  // namespace popxl
