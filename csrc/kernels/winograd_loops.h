// The transforms of Winograd's method, of which there is a copy for each instruction set.
#pragma once

#include "kernels/gemm_loops.h"

namespace popxl {

// Squares whose positions, in row-major order, each hold a run of floats that is padded to whole vectors.
struct Squares {
  float* data;
  int64_t position_stride;
  int64_t stride;
};

// Tiles side by side in one image, whose channels are adjacent. What lies outside the image is zero.
struct TileLine {
  static constexpr int64_t kMaxChannels = 128;

  char* image;
  int64_t height, width;
  int64_t row_stride, pixel_stride;
  int64_t top, left;  // of the first tile
  int64_t tiles, channels;
};

// A tile has `side` pixels each way. It reads a patch that is two larger, as the transformed squares are.
// The functions that return a bool tell whether all their results are finite.
struct WinogradLoops {
  void (*from_patches)(const TileLine& line, Squares target);
  void (*from_tiles)(const TileLine& line, Squares target);
  bool (*to_tiles)(Squares source, const TileLine& line);  // the image is float32, with padded channels
  void (*from_filters)(Squares taps, int64_t count, int64_t length, Squares target);
  bool (*to_filters)(Squares source, int64_t count, int64_t length, Squares taps);
  // Each row of the source is `length` runs of nine taps, and becomes a square. The length is whole vectors.
  void (*split_taps)(const Matrix& source, int64_t count, int64_t length, Squares taps);
};

// For a side of 2, 3 or 4, and the dtype of the images that are read.
POPXL_DISPATCH(WinogradLoops, winograd_loops, int, DType)

}  // namespace popxl
