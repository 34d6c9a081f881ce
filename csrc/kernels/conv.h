// The implementations of the convolution kernels.
#pragma once

#include <memory>

#include "kernels/image_writer.h"
#include "kernels/patches.h"

namespace popxl {

// A weight, as a matrix of inputs by outputs for each group and tap.
struct Filters {
  Image storage;  // its spatial axes are the taps
  int64_t groups, inputs, outputs;
  int64_t group_stride, input_stride, output_stride;

  Matrix matrix(Slots slots, int64_t group, int64_t tap) const {
    const Triple &sizes = storage.sizes, &strides = storage.strides;
    const int64_t line = tap / sizes[2];
    const int64_t element =
        line / sizes[1] * strides[0] + line % sizes[1] * strides[1] + tap % sizes[2] * strides[2];
    return {storage.at(slots, group * group_stride + element), input_stride, output_stride, storage.half};
  }
};

// The patches times the filters.
std::unique_ptr<Kernel> make_patch_product(const Patches& patches, const Filters& filters,
                                           const MapSpec& result);

// The transposed patches times `responses`, which has a row per patch, into the filters.
std::unique_ptr<Kernel> make_filter_gradient(const Patches& patches, const Image& responses,
                                             const Filters& filters);

}  // namespace popxl
