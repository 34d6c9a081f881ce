// 3x3 convolution by Winograd's F(2x2, 3x3): a tile of four pixels takes 16 products per channel, not 36.
#include <atomic>
#include <numeric>

#include "kernels/conv.h"
#include "kernels/winograd_loops.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kPositions = 16, kTaps = 9;
constexpr int64_t kMinChannels = 16, kMaxInputs = 2048;
// So many tiles repay transforming the filters, or reading their cached transform.
constexpr int64_t kMinTiles = 32, kMinTilesIfCached = 12;
// Filters that outgrow L2 are passed over less often, by taller strips.
constexpr int64_t kNearFilterFloats = 64 * 1024, kShortStrip = 24, kTallStrip = 66;
constexpr int64_t kBlockOutputs = 64;
constexpr int64_t kScannedPerTask = 1 << 15;

thread_local Scratch filter_scratch, tap_scratch, patch_scratch, sum_scratch, pixel_scratch;

Triple tiles_of(const Triple& pixels) { return {1, ceil_div(pixels[1], 2), ceil_div(pixels[2], 2)}; }

class Winograd final : public Kernel {
 public:
  Winograd(const Image& image, const Window& window, const Filters& filters, const MapSpec& result)
      : sizes_(Image(result.inputs[0]).sizes),
        pixels_(image),
        patches_(image, {{1, 4, 4}, {1, 2, 2}, {1, 1, 1}, window.start}, tiles_of(sizes_)),
        filters_(filters),
        writer_(result),
        direct_(make_patch_product({image, window, sizes_}, filters, result)),
        width_(tiles_.panel_width),
        panels_(ceil_div(filters.outputs, width_)),
        panel_floats_(filters.inputs * width_),
        position_stride_(scratch_stride(panels_ * panel_floats_)),
        layout_(
            filters.layout(WeightCache::Layout::Form::Winograd, width_, kPositions * position_stride_ + 1)) {
    const int64_t tallest = layout_.floats > kNearFilterFloats ? kTallStrip : kShortStrip;
    strip_rows_ = ceil_div(patches_.rows(), ceil_div(patches_.rows(), tallest));
    strips_ = ceil_div(patches_.rows(), strip_rows_);
    const int64_t threads = thread_count(), blocks = ceil_div(filters.outputs, kBlockOutputs);
    const int64_t parts = strips_ >= 4 * threads ? 1 : threads / std::gcd(threads, strips_);
    task_outputs_ = ceil_div(blocks, parts) * kBlockOutputs;
  }

  void run(Slots slots) const override {
    const float* transformed = filters_.arranged(slots, layout_, filter_scratch,
                                                 [&](float* target) { transform_filters(slots, target); });
    // The transforms subtract, which would turn an infinity into NaN.
    if (!transformed[layout_.floats - 1] || !image_is_bounded(slots)) return direct_->run(slots);
    const int64_t parts = ceil_div(filters_.outputs, task_outputs_);
    parallel_for(strips_ * parts, [&](int64_t task) {
      convolve(slots, transformed, nth_range(task % strips_, strip_rows_, patches_.rows()),
               nth_range(task / strips_, task_outputs_, filters_.outputs));
    });
  }

 private:
  // Panels for each position, and then whether the filters are bounded.
  void transform_filters(Slots slots, float* target) const {
    std::atomic<bool> bounded = true;
    parallel_for(panels_, [&](int64_t panel) {
      const Range outputs = nth_range(panel, width_, filters_.outputs);
      const FloatRows taps{tap_scratch.reserve<float>(kTaps * panel_floats_), panel_floats_};
      if (outputs.count < width_) std::fill_n(taps.data, kTaps * panel_floats_, 0.0f);
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        packs_.read(from(filters_.matrix(slots, 0, tap), 0, outputs.first), filters_.inputs, outputs.count,
                    {taps.data + tap * taps.stride, width_});
      }
      if (!loops_.are_bounded(taps, kTaps, panel_floats_)) bounded = false;
      loops_.transform_filters(taps, panel_floats_, {target + panel * panel_floats_, position_stride_});
    });
    target[layout_.floats - 1] = bounded;
  }

  bool image_is_bounded(Slots slots) const {
    const int64_t per_task = ceil_div(kScannedPerTask, filters_.inputs);
    const int64_t stride = pixels_.target_stride(filters_.inputs);
    std::atomic<bool> bounded = true;
    parallel_for(ceil_div(pixels_.rows(), per_task), [&](int64_t task) {
      const Range rows = nth_range(task, per_task, pixels_.rows());
      const ImageRegion region{rows.first, rows.count, 0, filters_.inputs};
      const FloatRows spare{patch_scratch.reserve<float>(per_task * stride), stride};
      const Matrix view = pixels_.view(slots, region, spare);
      const FloatRows values{reinterpret_cast<float*>(view.data), view.row_stride};
      if (!loops_.are_bounded(values, rows.count, filters_.inputs)) bounded = false;
    });
    return bounded;
  }

  void convolve(Slots slots, const float* transformed, Range tiles, Range outputs) const {
    const int64_t inputs = filters_.inputs, stride = patches_.target_stride(inputs);
    const FloatRows patches{patch_scratch.reserve<float>(tiles.count * stride), stride};
    patches_.read(slots, {tiles.first, tiles.count, 0, inputs}, patches);
    loops_.transform_patches(patches, tiles.count, inputs);
    for (int64_t block = 0; block * kBlockOutputs < outputs.count; ++block) {
      Range columns = nth_range(block, kBlockOutputs, outputs.count);
      columns.first += outputs.first;
      const int64_t sum_stride = scratch_stride(kPositions * columns.count);
      const FloatRows sums{sum_scratch.reserve<float>(tiles.count * sum_stride), sum_stride};
      const float* panels = transformed + columns.first / width_ * panel_floats_;
      for (int64_t position = 0; position < kPositions; ++position, panels += position_stride_) {
        Prefetches prefetches;
        if (layout_.floats > kNearFilterFloats && position + 1 < kPositions) {
          const FloatRows next{const_cast<float*>(panels) + position_stride_, panel_floats_};
          add_prefetch(prefetches, as_matrix(next), ceil_div(columns.count, width_), panel_floats_);
        }
        tiles_.multiply({tiles.count, inputs, columns.count}, from(as_matrix(patches), 0, position * inputs),
                        {panels, width_, panel_floats_}, {sums.data + position * columns.count, sums.stride},
                        false, prefetches, {});
      }
      write_result(slots, tiles, columns, sums);
      poll_cancellation();
    }
  }

  void write_result(Slots slots, Range tiles, Range outputs, FloatRows sums) const {
    const int64_t stride = scratch_stride(outputs.count), line_floats = 2 * tiles.count * stride;
    float* memory = pixel_scratch.reserve<float>(2 * line_floats);
    const FloatRows lines[] = {{memory, stride}, {memory + line_floats, stride}};
    for_each_line(tiles_of(sizes_), tiles.first, tiles.count, [&](const Line& line, int64_t done) {
      loops_.transform_sums({sums.data + done * sums.stride, sums.stride}, line.length, outputs.count,
                            lines[0], lines[1]);
      const int64_t top = 2 * line.first[1], left = 2 * line.first[2];
      for (int64_t row = top; row < std::min(top + 2, sizes_[1]); ++row) {
        const int64_t pixel = (line.image * sizes_[1] + row) * sizes_[2] + left;
        writer_.write(slots,
                      {pixel, std::min(2 * line.length, sizes_[2] - left), outputs.first, outputs.count},
                      lines[row - top]);
      }
    });
  }

  const TileLoops& tiles_ = tile_loops();
  const PackLoops& packs_ = pack_loops();
  const WinogradLoops& loops_ = winograd_loops();
  Triple sizes_;  // of the result
  Patches pixels_, patches_;
  Filters filters_;
  ImageWriter writer_;
  std::unique_ptr<Kernel> direct_;
  int64_t width_, panels_, panel_floats_, position_stride_;
  WeightCache::Layout layout_;
  int64_t strip_rows_, strips_, task_outputs_;
};

}  // namespace

std::unique_ptr<Kernel> try_winograd(const Image& image, const Window& window, const Filters& filters,
                                     const MapSpec& result) {
  const Image target(result.inputs[0]);
  const Triple ones{1, 1, 1};
  const bool applies = window.taps == Triple{1, 3, 3} && window.stride == ones && window.dilation == ones &&
                       image.sizes[0] == 1 && target.sizes[0] == 1 && filters.groups == 1;
  const int64_t tiles = target.count * volume(tiles_of(target.sizes));
  const bool pays = std::min(filters.inputs, filters.outputs) >= kMinChannels &&
                    filters.inputs <= kMaxInputs &&
                    tiles >= (filters.cache ? kMinTilesIfCached : kMinTiles) &&
                    4 * kPositions * tiles < 3 * kTaps * target.pixels();  // odd sizes waste part of a tile
  return applies && pays ? std::make_unique<Winograd>(image, window, filters, result) : nullptr;
}

}  // namespace popxl
