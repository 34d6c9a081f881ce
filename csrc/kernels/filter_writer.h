// Takes finished blocks of a weight's gradient to the result, through its epilogue if it has one.
#pragma once

#include "kernels/conv.h"

namespace popxl {

// A map over weights as one over a matrix with a row for each filter, which runs through the taps of one
// channel after another. It is empty if strides cannot express that.
std::optional<MapSpec> with_filter_rows(MapSpec map);

struct FilterBlock {
  int64_t group;
  Range inputs;
  Range outputs;
};

class FilterWriter {
 public:
  // `filters` describe the result. An epilogue must suit `with_filter_rows`.
  FilterWriter(const Filters& filters, const MapSpec& result);

  // `sums` is the first tap's float32 matrix of inputs by outputs, one of whose strides is 1.
  void write(Slots slots, const FilterBlock& block, const Matrix& sums, int64_t tap_stride) const;

  // Lists the memory that writing a block will touch.
  void list_prefetches(Slots slots, const FilterBlock& block, Prefetches& prefetches) const;

 private:
  ImageRegion region_of(const FilterBlock& block) const;

  Filters filters_;
  int64_t taps_;
  std::optional<ImageWriter> rows_;
  const PackLoops& packs_ = pack_loops();
};

}  // namespace popxl
