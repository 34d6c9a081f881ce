// The implementations of the convolution kernels.
#pragma once

#include <memory>

#include "kernels/image_writer.h"
#include "kernels/patches.h"
#include "runtime/scratch.h"

namespace popxl {

// A weight, as a matrix of inputs by outputs for each group and tap.
struct Filters {
  Image storage;  // its spatial axes are the taps
  int64_t groups, inputs, outputs;
  int64_t group_stride, input_stride, output_stride;
  WeightCache* cache;  // if they are read-only

  Matrix matrix(Slots slots, int64_t group, int64_t tap) const {
    const Triple &sizes = storage.sizes, &strides = storage.strides;
    const int64_t line = tap / sizes[2];
    const int64_t element =
        line / sizes[1] * strides[0] + line % sizes[1] * strides[1] + tap % sizes[2] * strides[2];
    return {storage.at(slots, group * group_stride + element), input_stride, output_stride, storage.dtype};
  }

  WeightCache::Layout layout(WeightCache::Layout::Form form, int64_t panel_width, int64_t floats) const {
    const auto& [depth, height, width] = storage.sizes;
    const Triple& strides = storage.strides;
    return {form,
            storage.dtype,
            {panel_width, groups, inputs, outputs, group_stride, input_stride, output_stride, depth, height,
             width, strides[0], strides[1], strides[2]},
            floats};
  }

  // The cache's copy of what `fill` makes of them, or null.
  template <class Fill>
  const float* cached(Slots slots, const WeightCache::Layout& layout, const Fill& fill) const {
    return cache ? cache->find(storage.at(slots, 0), layout, fill) : nullptr;
  }

  // That copy if there is one, and else a new one in `scratch`.
  template <class Fill>
  const float* arranged(Slots slots, const WeightCache::Layout& layout, Scratch& scratch,
                        const Fill& fill) const {
    if (const float* copy = cached(slots, layout, fill)) return copy;
    float* made = scratch.reserve<float>(layout.floats);
    fill(made);
    return made;
  }
};

// The patches times the filters.
std::unique_ptr<Kernel> make_patch_product(const Patches& patches, const Filters& filters,
                                           const MapSpec& result,
                                           const std::optional<HalfPartials>& half = std::nullopt);

// The same by Winograd's method, or null where that does not apply or is no faster.
std::unique_ptr<Kernel> try_winograd(const Image& image, const Window& window, const Filters& filters,
                                     const MapSpec& result, int largest_tile);

// The transposed patches times `dy`, which has a row per patch, into the filters.
std::unique_ptr<Kernel> make_filter_gradient(const Patches& patches, const Image& dy, const Filters& filters,
                                             const MapSpec& result, const std::optional<HalfPartials>& half);

// The same by Winograd's method, or null.
std::unique_ptr<Kernel> try_winograd_gradient(const Image& x, const Image& dy, const Window& window,
                                              const Filters& filters, const MapSpec& result,
                                              int largest_tile);

// Those two with half partials, where each group is one channel.
std::unique_ptr<Kernel> make_depthwise_in_half(const Patches& patches, const Filters& filters,
                                               const MapSpec& result, const HalfPartials& half);
std::unique_ptr<Kernel> make_depthwise_gradient_in_half(const Patches& patches, const Image& dy,
                                                        const Filters& filters, const HalfPartials& half);

}  // namespace popxl
