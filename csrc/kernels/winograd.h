// What 3x3 convolutions by Winograd's method share. The result is cut into square tiles, and a tile of side s
// takes (s + 2)^2 products for each pair of channels, not 9 s^2.
#pragma once

#include "kernels/conv.h"
#include "kernels/winograd_loops.h"

namespace popxl {

class WinogradTiles {
 public:
  static constexpr int64_t kTaps = 9;

  // The cheapest tiles of `result` with a side up to `largest`, unless none apply or beat the plain product.
  static std::optional<WinogradTiles> choose(const Image& image, const Window& window, const Filters& filters,
                                             const Image& result, int largest);

  int64_t positions() const { return (side + 2) * (side + 2); }

  // Room for `tiles` squares of runs of `length`, with the runs of one position together.
  Squares squares(float* data, int64_t tiles, int64_t length) const {
    return {data, scratch_stride(tiles * length), length};
  }
  int64_t floats(int64_t tiles, int64_t length) const { return positions() * scratch_stride(tiles * length); }

  // Transforms some channels of the squares of an image that start `start` before each tile.
  void read(Slots slots, const Image& image, const Triple& start, Range tiles, Range channels,
            decltype(WinogradLoops::from_patches) transform, Squares target) const;

  // The part of an image that the next as many tiles will be the first to read, roughly.
  ImageRegion ahead(const Image& image, Range tiles, Range channels) const;

  int side;
  Triple grid;  // of each image
  int64_t count;
  WinogradLoops loops;
};

// 1 or -1 if a filter's nine taps are adjacent, in order or in reverse, and otherwise 0.
inline int64_t tap_direction(const Filters& filters) {
  const Triple& strides = filters.storage.strides;
  return std::abs(strides[2]) == 1 && strides[1] == 3 * strides[2] ? strides[2] : 0;
}

}  // namespace popxl
