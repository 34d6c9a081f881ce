// The map kernel as another kernel's epilogue.
#pragma once

#include "kernels/gemm_loops.h"
#include "kernels/map_program.h"
#include "kernels/strided.h"

namespace popxl {

// A map over operands of shape [..., M, N], applied a rectangle at a time. Input 0 is a placeholder in the
// index slot, of a dtype in kVectorFloat.
class BlockMap {
 public:
  // With `gives_block`, the map has one result and no output.
  explicit BlockMap(const MapSpec& spec, bool gives_block = false);

  // Runs on the calling thread. Rows are numbered through all batches, in row-major order. Input 0 is
  // `block`, rounded to the placeholder's dtype. `result` is for `gives_block`, and may be `block`.
  void run(Slots slots, int64_t row, int64_t rows, int64_t column, int64_t columns, FloatRows block,
           FloatRows result = {}) const;

 private:
  void run_in_batch(Slots slots, int64_t batch, int64_t row, int64_t rows, int64_t column, int64_t columns,
                    FloatRows block, FloatRows result) const;

  std::vector<Operand> operands_;
  bool gives_block_;
  Axes batch_axes_;
  Axis rows_;
  Axis columns_;
  MapProgram by_rows_;
  MapProgram packed_;
  int64_t packed_columns_ = 0;  // `packed_` is for rectangles up to this wide
};

}  // namespace popxl
