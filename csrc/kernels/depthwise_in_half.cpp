// Depthwise convolution and its weight gradient with half partials. A vector's lanes are channels.
#include "kernels/conv.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kMinChannels = 32, kMaxChannels = 128, kStepPixels = 64, kTaskPixels = 256;
constexpr uint16_t kZeros[kMaxChannels] = {};

thread_local Scratch run_scratch, factor_scratch, sum_scratch;

FloatRows rows_in(Scratch& scratch, int64_t rows, int64_t stride) {
  return {scratch.reserve<float>(rows * stride), stride};
}

class InHalf : public Kernel {
 protected:
  InHalf(const Patches& patches, const Filters& filters, const HalfPartials& half)
      : patches_(patches),
        filters_(filters),
        half_(half),
        channels_(std::clamp(round_up(ceil_div(filters.groups, thread_count()), kMinChannels), kMinChannels,
                             kMaxChannels)),
        blocks_(ceil_div(filters.groups, channels_)) {}

  // A row for each tap, and a column for each pixel.
  RunTable locate(Slots slots, const ImageRegion& region) const {
    const void** runs = run_scratch.reserve<const void*>(patches_.taps() * region.pixels);
    patches_.locate(slots, region, kZeros, runs);
    return {runs, region.pixels, 1};
  }

  // One tap of some channels, as a row.
  Matrix weights(Slots slots, int64_t tap, Range channels) const {
    const Matrix first = filters_.matrix(slots, channels.first, tap);
    return {first.data, 1, filters_.group_stride, first.dtype};
  }

  Patches patches_;
  Filters filters_;
  HalfPartials half_;
  int64_t channels_, blocks_;  // in a block, and how many of those
  const PackLoops& packs_ = pack_loops();
  const ThinLoops& thin_ = thin_loops();
};

class Forward final : public InHalf {
 public:
  Forward(const Patches& patches, const Filters& filters, const MapSpec& result, const HalfPartials& half)
      : InHalf(patches, filters, half), writer_(result) {}

  void run(Slots slots) const override {
    const int64_t taps = patches_.taps();
    parallel_for(ceil_div(patches_.rows(), kTaskPixels) * blocks_, [&](int64_t task) {
      const Range all = nth_range(task / blocks_, kTaskPixels, patches_.rows());
      const Range channels = nth_range(task % blocks_, channels_, filters_.groups);
      const FloatRows w = rows_in(factor_scratch, taps, channels_),
                      sums = rows_in(sum_scratch, kStepPixels, channels_);
      for (int64_t tap = 0; tap < taps; ++tap)
        packs_.read(weights(slots, tap, channels), 1, channels.count, {w.data + tap * w.stride, w.stride});
      for (int64_t done = 0; done < all.count; done += kStepPixels) {
        const ImageRegion region{all.first + done, std::min(kStepPixels, all.count - done), channels.first,
                                 channels.count};
        thin_.lanewise_in_half({region.pixels, taps, channels.count},
                               {locate(slots, region).runs, 1, region.pixels}, w, sums, false,
                               half_.at(slots, region.pixel, channels.first));
        writer_.write(slots, region, sums);
      }
    });
  }

 private:
  ImageWriter writer_;
};

class Gradient final : public InHalf {
 public:
  Gradient(const Patches& patches, const Image& dy, const Filters& filters, const HalfPartials& half)
      : InHalf(patches, filters, half), dy_(dy) {}

  void run(Slots slots) const override {
    const int64_t taps = patches_.taps(),
                  step = std::min(whole_shares(kStepPixels, half_.share()), patches_.rows());
    parallel_for(blocks_, [&](int64_t block) {
      const Range channels = nth_range(block, channels_, filters_.groups);
      const FloatRows dy = rows_in(factor_scratch, step, dy_.target_stride(channels.count));
      const FloatRows sums = rows_in(sum_scratch, taps, channels_);
      for (int64_t pixel = 0; pixel < patches_.rows(); pixel += step) {
        const ImageRegion region{pixel, std::min(step, patches_.rows() - pixel), channels.first,
                                 channels.count};
        dy_.read(slots, region, dy);
        thin_.lanewise_in_half({taps, region.pixels, channels.count}, locate(slots, region), dy, sums,
                               pixel > 0, from(half_.at(slots, 0, channels.first), 0, pixel, 0));
        poll_cancellation();
      }
      for (int64_t tap = 0; tap < taps; ++tap)
        packs_.write({sums.data + tap * sums.stride, sums.stride}, 1, channels.count,
                     weights(slots, tap, channels));
    });
  }

 private:
  Patches dy_;
};

}  // namespace

std::unique_ptr<Kernel> make_depthwise_in_half(const Patches& patches, const Filters& filters,
                                               const MapSpec& result, const HalfPartials& half) {
  return std::make_unique<Forward>(patches, filters, result, half);
}

std::unique_ptr<Kernel> make_depthwise_gradient_in_half(const Patches& patches, const Image& dy,
                                                        const Filters& filters, const HalfPartials& half) {
  return std::make_unique<Gradient>(patches, dy, filters, half);
}

}  // namespace popxl
