// What convolution and pooling share: images, and a window that slides over them.
#pragma once

#include <array>
#include <bit>

#include "kernels/channelwise_loops.h"
#include "kernels/gemm.h"
#include "runtime/kernel.h"

namespace popxl {

// An entry per spatial axis. Operands with fewer than three get leading axes of size 1.
using Triple = std::array<int64_t, 3>;

inline int64_t volume(const Triple& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

// A non-empty operand of floats, [count, *spatial, channels]. A weight is an image per filter.
struct Image {
  explicit Image(const Operand& operand);

  // A pixel is a position on all axes but the last. They are numbered in row-major order.
  int64_t pixels() const { return count * volume(sizes); }
  int64_t element_size() const { return size_of(dtype); }
  char* at(Slots slots, int64_t element) const { return slots[slot] + offset + element * element_size(); }

  int slot;
  int64_t offset;  // in bytes
  DType dtype;
  int64_t count, image_stride;
  int64_t channels, channel_stride;
  Triple sizes{1, 1, 1}, strides{};
};

// A place is one position of the window, which gives one output pixel, and a tap is one of its elements.
// On each axis, tap k of place p reads position p * stride + k * dilation - start, which may be outside.
struct Window {
  Triple taps, stride, dilation, start;
};

// An attribute with an entry per spatial axis of `image`, each at least `least`.
Triple spatial_attribute(const KernelSpec& spec, const char* name, const Operand& image, int64_t least);

Window window_of(const KernelSpec& spec, const Operand& image, const Triple& taps);

// From a place to an input of `size`. Taps are 1 apart, and positions the dilation.
TapRange taps_of_place(const Window& window, int axis, int64_t place, int64_t size);

// From a position of the input back to the places that read it, of which there are `places` in all. Each step
// goes forward through the places and back through the taps.
struct BackwardSteps {
  int64_t place;
  int64_t tap;
};
BackwardSteps backward_steps(const Window& window, int axis);
TapRange taps_of_position(const Window& window, int axis, int64_t position, int64_t places);

// A stretch of pixels along the last spatial axis.
struct Line {
  int64_t image;
  Triple first;
  int64_t length;
};

// Calls visit(line, how many pixels came before it) for the lines that make up a run of pixels.
template <class Visit>
void for_each_line(const Triple& sizes, int64_t pixel, int64_t pixels, const Visit& visit) {
  const int64_t row = pixel / sizes[2], plane = row / sizes[1];
  Line line{plane / sizes[0], {plane % sizes[0], row % sizes[1], pixel % sizes[2]}, 0};
  for (int64_t done = 0; done < pixels; done += line.length) {
    line.length = std::min(sizes[2] - line.first[2], pixels - done);
    visit(std::as_const(line), done);
    line.first[2] = 0;
    if (++line.first[1] < sizes[1]) continue;
    line.first[1] = 0;
    if (++line.first[0] < sizes[0]) continue;
    line.first[0] = 0;
    ++line.image;
  }
}

struct Range {
  int64_t first;
  int64_t count;
};

// One of the pieces of `length` into which `total` is cut.
inline Range nth_range(int64_t index, int64_t length, int64_t total) {
  return {index * length, std::min(length, total - index * length)};
}

// Into how many parts to cut a sum: a power of two, which threads share evenly, and no more than either
// limit.
inline int64_t parts_for(int64_t worthwhile, int64_t wanted) {
  return std::bit_floor<uint64_t>(std::clamp<int64_t>(worthwhile, 1, wanted));
}

// Some pixels, and some of their channels.
struct ImageRegion {
  int64_t pixel;
  int64_t pixels;
  int64_t channel;
  int64_t channels;
};

}  // namespace popxl
