// Takes finished float32 values to a kernel's result, through its epilogue if it has one.
#pragma once

#include "kernels/map.h"
#include "kernels/window.h"

namespace popxl {

// Its inputs and then its outputs.
std::vector<Operand*> operands_of(MapSpec& map);

// A kernel's epilogue, or else a map that stores its one result. Input 0 has the result's shape and dtype.
MapSpec result_map(const KernelSpec& spec);

// The map over the positions `first`, `first + step` and so on of each spatial axis.
MapSpec subsampled(MapSpec map, const Triple& first, const Triple& step);

// The map with as few pixel axes as its strides allow.
MapSpec with_merged_pixels(MapSpec map);

class ImageWriter {
 public:
  explicit ImageWriter(MapSpec map);

  // `values` has a row per pixel.
  void write(Slots slots, const ImageRegion& region, FloatRows values) const;

  // The region's own memory, if values that are put there need no `write`.
  std::optional<FloatRows> in_place(Slots slots, const ImageRegion& region) const;

  // Lists the memory that writing a region will touch.
  void list_prefetches(Slots slots, const ImageRegion& region, Prefetches& prefetches) const;

 private:
  MapSpec map_;  // with merged pixels
  BlockMap block_map_;
  int64_t rows_;  // on the last of those axes
  std::vector<Operand> streamed_;
};

}  // namespace popxl
