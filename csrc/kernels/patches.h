// An image as a matrix that is never stored whole: a row per place of a window, holding what its taps read.
#pragma once

#include "kernels/window.h"

namespace popxl {

class Patches {
 public:
  Patches(const Image& image, const Window& window, const Triple& places);

  // The image itself: a row per pixel.
  explicit Patches(const Image& image);

  int64_t rows() const { return image_.count * volume(places_); }
  int64_t taps() const { return volume(window_.taps); }

  // How far apart rows of so many channels must be in the target of `read`.
  int64_t target_stride(int64_t channels) const;

  // A row holds the region's channels for one tap after another, with zeros for what is outside the image.
  void read(Slots slots, const ImageRegion& region, FloatRows target) const;

  // Whether the rows lie evenly spaced in the image, with adjacent elements. If so, `matrix` gives them.
  bool is_matrix() const { return pixel_stride_ && image_.channel_stride == 1; }
  Matrix matrix(Slots slots, const ImageRegion& region) const {
    const Matrix pixels{image_.at(slots, 0), *pixel_stride_, image_.channel_stride, image_.dtype};
    return from(pixels, region.pixel, region.channel);
  }

  // That matrix as another kernel's operand.
  Operand operand() const {
    return {image_.slot, image_.offset, image_.dtype, {rows(), image_.channels}, {*pixel_stride_, 1}};
  }

  // The same rows in place, if they form a float32 matrix, and otherwise read into `spare`.
  Matrix view(Slots slots, const ImageRegion& region, FloatRows spare) const;

  // Lists where each tap finds the region's channels, for all pixels of one tap after another. Taps outside
  // the image get `zeros`.
  void locate(Slots slots, const ImageRegion& region, const void* zeros, const void** runs) const;

  // Lists most of what reading a region will touch that reading the pixels before it did not.
  void list_prefetches(Slots slots, const ImageRegion& region, Prefetches& prefetches) const;

 private:
  void read_through_lines(const char* corner, const TapRange (&range)[3], const Line& line, int64_t channels,
                          FloatRows target) const;
  void read_places(const char* corner, const TapRange (&range)[3], int64_t places, int64_t channels,
                   FloatRows target) const;

  Image image_;
  Window window_;
  Triple places_;
  int64_t inner_end_;                    // the first place on the last axis whose window overhangs the end
  std::optional<int64_t> pixel_stride_;  // if the rows are just the pixels, and those are evenly spaced
  const PackLoops& packs_ = pack_loops();
};

// How many channels to take at a time, with all their taps, for rows of about `length` elements.
int64_t channels_per_step(int64_t channels, int64_t taps, int64_t length);

}  // namespace popxl
