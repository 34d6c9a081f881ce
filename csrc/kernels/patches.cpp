#include "kernels/patches.h"

#include "runtime/cancellation.h"
#include "runtime/scratch.h"

namespace popxl {
namespace {

constexpr int64_t kLongPatch = 1 << 16;  // elements, from which copying a strip of patches polls as it goes

thread_local Scratch line_scratch;

std::optional<int64_t> pixel_stride_of(const Image& image) {
  Axes axes{{image.count, {image.image_stride}}};
  for (int axis = 0; axis < 3; ++axis) axes.push_back({image.sizes[axis], {image.strides[axis]}});
  axes = merge_axes(axes);
  return axes.size() > 1 ? std::nullopt : std::optional(take_last_axis(axes, 1).strides[0]);
}

}  // namespace

Patches::Patches(const Image& image, const Window& window, const Triple& places)
    : image_(image), window_(window), places_(places) {
  const int64_t room = image.sizes[2] + window.start[2] - (window.taps[2] - 1) * window.dilation[2];
  inner_end_ = ceil_div(std::max<int64_t>(room, 0), window.stride[2]);
  if (taps() == 1 && window.stride == Triple{1, 1, 1} && window.start == Triple{} && places == image.sizes) {
    pixel_stride_ = pixel_stride_of(image);
  }
}

Patches::Patches(const Image& image) : Patches(image, {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {}}, image.sizes) {}

// Runs are copied in whole vectors, from left to right, so the last may spill over.
int64_t Patches::target_stride(int64_t channels) const {
  return scratch_stride(taps() * channels + (channels % kWidestVector ? kWidestVector : 0));
}

Matrix Patches::view(Slots slots, const ImageRegion& region, FloatRows spare) const {
  if (is_matrix() && !needs_widening(image_.dtype)) return matrix(slots, region);
  read(slots, region, spare);
  return as_matrix(spare);
}

void Patches::read(Slots slots, const ImageRegion& region, FloatRows target) const {
  if (pixel_stride_) return packs_.read(matrix(slots, region), region.pixels, region.channels, target);
  const bool has_short_runs = image_.channel_stride == 1 && region.channels < kWidestVector &&
                              window_.dilation[2] == 1 && window_.stride[2] < window_.taps[2] &&
                              taps() * region.channels < kLongPatch;
  for_each_line(places_, region.pixel, region.pixels, [&](const Line& line, int64_t done) {
    const char* corner =
        image_.at(slots, line.image * image_.image_stride + region.channel * image_.channel_stride);
    TapRange range[3];
    for (int axis : {0, 1}) range[axis] = taps_of_place(window_, axis, line.first[axis], image_.sizes[axis]);
    if (has_short_runs)
      return read_through_lines(corner, range, line, region.channels,
                                {target.data + done * target.stride, target.stride});
    // The places whose windows lie wholly inside the line go together, and the others one by one.
    for (int64_t at = 0, places; at < line.length; at += places) {
      const int64_t place = line.first[2] + at;
      range[2] = taps_of_place(window_, 2, place, image_.sizes[2]);
      places = range[2].count == window_.taps[2] ? std::min(inner_end_ - place, line.length - at) : 1;
      read_places(corner, range, places, region.channels,
                  {target.data + (done + at) * target.stride, target.stride});
    }
  });
}

// Lays the lines of the image out end to end with their padding, after which a row of taps is a single run.
void Patches::read_through_lines(const char* corner, const TapRange (&range)[3], const Line& line,
                                 int64_t channels, FloatRows target) const {
  const Triple &strides = image_.strides, &taps = window_.taps, &dilation = window_.dilation;
  const int64_t start = line.first[2] * window_.stride[2] - window_.start[2];
  const int64_t width = (line.length - 1) * window_.stride[2] + taps[2];
  const int64_t first = std::max<int64_t>(start, 0),
                pixels = std::min(start + width, image_.sizes[2]) - first;
  const int64_t lines = taps[0] * taps[1], stride = width * channels + kWidestVector;
  float* const padded = line_scratch.reserve<float>(lines * stride);
  std::fill_n(padded, lines * stride, 0.0f);
  const bool pixels_adjoin = strides[2] == channels;
  for (int64_t i = 0; i < range[0].count && pixels > 0; ++i) {
    for (int64_t j = 0; j < range[1].count; ++j) {
      const int64_t element = (range[0].position + i * dilation[0]) * strides[0] +
                              (range[1].position + j * dilation[1]) * strides[1] + first * strides[2];
      const Matrix source{const_cast<char*>(corner) + element * image_.element_size(), strides[2],
                          image_.channel_stride, image_.dtype};
      float* const copy =
          padded + ((range[0].tap + i) * taps[1] + range[1].tap + j) * stride + (first - start) * channels;
      packs_.read(source, pixels_adjoin ? 1 : pixels, pixels_adjoin ? pixels * channels : channels,
                  {copy, channels});
    }
  }
  packs_.join_runs({padded, stride}, lines, window_.stride[2] * channels, taps[2] * channels, line.length,
                   target);
}

void Patches::read_places(const char* corner, const TapRange (&range)[3], int64_t places, int64_t channels,
                          FloatRows target) const {
  const Triple &strides = image_.strides, &dilation = window_.dilation;
  const bool taps_adjoin = dilation[2] * strides[2] == channels * image_.channel_stride;
  const int64_t run_taps = taps_adjoin ? range[2].count : 1;
  const bool is_long = taps() * channels >= kLongPatch;
  int64_t filled = 0;
  const auto pad_to = [&](int64_t end) {
    for (int64_t row = 0; filled < end && row < places; ++row) {
      std::fill_n(target.data + row * target.stride + filled, end - filled, 0.0f);
    }
  };
  for (int64_t i = 0; i < range[0].count; ++i) {
    for (int64_t j = 0; j < range[1].count; ++j) {
      if (is_long) poll_cancellation();
      const int64_t line = (range[0].tap + i) * window_.taps[1] + range[1].tap + j;
      const int64_t offset = (range[0].position + i * dilation[0]) * strides[0] +
                             (range[1].position + j * dilation[1]) * strides[1];
      for (int64_t k = 0; k < range[2].count; k += run_taps) {
        const int64_t column = (line * window_.taps[2] + range[2].tap + k) * channels;
        const int64_t element = offset + (range[2].position + k * dilation[2]) * strides[2];
        const Matrix run{const_cast<char*>(corner) + element * image_.element_size(),
                         window_.stride[2] * strides[2], image_.channel_stride, image_.dtype};
        pad_to(column);
        packs_.read(run, places, run_taps * channels, {target.data + column, target.stride});
        filled = column + run_taps * channels;
      }
    }
  }
  pad_to(taps() * channels);
}

void Patches::locate(Slots slots, const ImageRegion& region, const void* zeros, const void** runs) const {
  const int64_t size = image_.element_size(), step = window_.stride[2] * image_.strides[2] * size;
  for_each_line(places_, region.pixel, region.pixels, [&](const Line& line, int64_t done) {
    const auto position = [&](int axis, int64_t tap) {
      return line.first[axis] * window_.stride[axis] + tap * window_.dilation[axis] - window_.start[axis];
    };
    const char* corner = image_.at(slots, line.image * image_.image_stride + region.channel);
    const void** target = runs + done;
    for (int64_t i = 0; i < window_.taps[0]; ++i) {
      for (int64_t j = 0; j < window_.taps[1]; ++j) {
        const int64_t z = position(0, i), y = position(1, j);
        const bool inside = z >= 0 && z < image_.sizes[0] && y >= 0 && y < image_.sizes[1];
        for (int64_t k = 0; k < window_.taps[2]; ++k, target += region.pixels) {
          const int64_t x = position(2, k);
          int64_t first = 0, end = inside ? line.length : 0;
          for (; first < end && x + first * window_.stride[2] < 0; ++first) target[first] = zeros;
          while (end > first && x + (end - 1) * window_.stride[2] >= image_.sizes[2]) --end;
          const int64_t offset =
              (z * image_.strides[0] + y * image_.strides[1] + x * image_.strides[2]) * size;
          for (; first < end; ++first) target[first] = corner + (offset + first * step);
          std::fill(target + end, target + line.length, zeros);
        }
      }
    }
  });
}

void Patches::list_prefetches(Slots slots, const ImageRegion& region, Prefetches& prefetches) const {
  if (region.pixels < 1 || image_.channel_stride != 1) return;
  if (pixel_stride_) return add_prefetch(prefetches, matrix(slots, region), region.pixels, region.channels);
  for_each_line(places_, region.pixel, region.pixels, [&](const Line& line, int64_t) {
    int64_t element = line.image * image_.image_stride + region.channel;
    for (int axis = 0; axis < 3; ++axis) {  // the last tap is the one that meets new pixels
      const TapRange range = taps_of_place(window_, axis, line.first[axis], image_.sizes[axis]);
      element += (range.position + (axis < 2 && range.count ? range.count - 1 : 0) * window_.dilation[axis]) *
                 image_.strides[axis];
    }
    const int64_t step = window_.taps[2] == 1 ? window_.stride[2] : 1;
    add_prefetch(prefetches, {image_.at(slots, element), step * image_.strides[2], 1, image_.dtype},
                 std::min(line.length * window_.stride[2] / step, image_.sizes[2]), region.channels);
  });
}

int64_t channels_per_step(int64_t channels, int64_t taps, int64_t length) {
  // The taps of a few channels lie end to end, and are copied together only if all the channels are.
  if (channels < kWidestVector && channels * taps <= 4 * length) return channels;
  const int64_t most = std::max<int64_t>(length / std::max<int64_t>(taps, 1), 1);
  const int64_t even = ceil_div(channels, ceil_div(channels, most));
  // Whole vectors copy fastest, unless they make the rows far too long.
  return std::min(channels, taps * kWidestVector <= 2 * length ? round_up(even, kWidestVector) : even);
}

}  // namespace popxl
