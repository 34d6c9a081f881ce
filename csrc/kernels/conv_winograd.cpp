// 3x3 convolution by Winograd's method: for each position of a square, transformed patches times filters.
#include <cmath>
#include <numeric>

#include "kernels/winograd.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kTaps = WinogradTiles::kTaps;
constexpr int64_t kBlockOutputs = 32, kStepInputs = 64;
// Filters that outgrow L2 are passed over less often, by taller strips.
constexpr int64_t kNearFilterFloats = 64 * 1024, kShortStrip = 24, kTallStrip = 48;
// Filters that are used little, or are large, are transformed a step at a time by each of the tallest strips.
constexpr int64_t kTallestStrip = 96, kMaxSharedFloats = 1 << 20;

thread_local Scratch shared_scratch, filter_scratch, tap_scratch, patch_scratch, sum_scratch, pixel_scratch;

class Winograd final : public Kernel {
 public:
  Winograd(const WinogradTiles& tiles, const Image& image, const Window& window, const Filters& filters,
           const MapSpec& result)
      : tiles_(tiles),
        image_(image),
        start_(window.start),
        result_(result.inputs[0]),
        pixels_(image),
        patches_(image, window, result_.sizes),
        filters_(filters),
        writer_(result),
        step_inputs_(channels_per_step(filters.inputs, 1, kStepInputs)),
        steps_(ceil_div(filters.inputs, step_inputs_)),
        blocks_(ceil_div(filters.outputs, kBlockOutputs)),
        step_floats_(tiles.floats(step_inputs_, kBlockOutputs)),
        layout_(filters.layout(WeightCache::Layout::Form::Winograd, tiles.side,
                               blocks_ * steps_ * step_floats_)) {
    shares_filters_ = tiles.count > 2 * kTallestStrip && layout_.floats <= kMaxSharedFloats;
    const int64_t most = !shares_filters_                     ? kTallestStrip
                         : layout_.floats > kNearFilterFloats ? kTallStrip
                                                              : kShortStrip;
    strip_tiles_ = round_up(ceil_div(tiles.count, ceil_div(tiles.count, most)), products_.tile_rows);
    strip_tiles_ = std::min(strip_tiles_, tiles.count);
    strips_ = ceil_div(tiles.count, strip_tiles_);
    const int64_t threads = thread_count();
    task_blocks_ = ceil_div(blocks_, strips_ >= 4 * threads ? 1 : threads / std::gcd(threads, strips_));
  }

  void run(Slots slots) const override {
    const auto fill = [&](float* target) {
      parallel_for(blocks_ * steps_, [&](int64_t i) {
        transform_filters(slots, i / steps_, i % steps_, target + i * step_floats_);
      });
    };
    const float* filters = shares_filters_ ? filters_.arranged(slots, layout_, shared_scratch, fill)
                                           : filters_.cached(slots, layout_, fill);
    parallel_for(strips_ * ceil_div(blocks_, task_blocks_), [&](int64_t task) {
      convolve(slots, filters, nth_range(task % strips_, strip_tiles_, tiles_.count),
               nth_range(task / strips_, task_blocks_, blocks_));
    });
  }

 private:
  Range inputs_of(int64_t step) const { return nth_range(step, step_inputs_, filters_.inputs); }
  Range outputs_of(int64_t block) const { return nth_range(block, kBlockOutputs, filters_.outputs); }
  int64_t padded(Range outputs) const { return round_up(outputs.count, products_.lanes); }

  // A square for each input.
  Squares read_taps(Slots slots, Range inputs, Range outputs) const {
    float* const memory = tap_scratch.reserve<float>(kTaps * step_inputs_ * kBlockOutputs);
    const int64_t direction = tap_direction(filters_), lowest = direction < 0 ? kTaps - 1 : 0;
    const Squares stored{memory, kBlockOutputs, kTaps * kBlockOutputs};
    const auto matrix = [&](int64_t tap) {
      return from(filters_.matrix(slots, 0, tap), inputs.first, outputs.first);
    };
    Matrix all = matrix(lowest);
    if (direction && filters_.input_stride == kTaps) {
      all.row_stride = 1;
      packs_.read(all, kTaps * inputs.count, outputs.count, {memory, kBlockOutputs});
    } else if (direction && filters_.output_stride == kTaps && outputs.count == padded(outputs)) {
      tiles_.loops.split_taps(all, inputs.count, outputs.count, stored);
    } else {
      for (int64_t tap = 0; tap < kTaps; ++tap)
        packs_.read(matrix(tap), inputs.count, outputs.count, {memory + tap * kBlockOutputs, stored.stride});
      return stored;
    }
    return {memory + lowest * kBlockOutputs, direction * kBlockOutputs, stored.stride};
  }

  const float* transform_filters(Slots slots, int64_t block, int64_t step, float* target) const {
    const Range inputs = inputs_of(step), outputs = outputs_of(block);
    tiles_.loops.from_filters(read_taps(slots, inputs, outputs), inputs.count, padded(outputs),
                              tiles_.squares(target, step_inputs_, kBlockOutputs));
    return target;
  }

  void prefetch_filters(Slots slots, int64_t index, Prefetches& prefetches) const {
    const int64_t direction = tap_direction(filters_);
    if (index == blocks_ * steps_ || !direction) return;
    const Range inputs = inputs_of(index % steps_), outputs = outputs_of(index / steps_);
    Matrix all = from(filters_.matrix(slots, 0, direction < 0 ? kTaps - 1 : 0), inputs.first, outputs.first);
    if (filters_.input_stride == kTaps) {
      all.row_stride = 1;
      add_prefetch(prefetches, all, kTaps * inputs.count, outputs.count);
    } else if (filters_.output_stride == kTaps) {
      all.column_stride = 1;
      add_prefetch(prefetches, all, inputs.count, kTaps * outputs.count);
    }
  }

  void convolve(Slots slots, const float* filters, Range strip, Range blocks) const {
    const int64_t length = round_up(step_inputs_, products_.lanes),
                  floats = tiles_.floats(strip.count, length);
    float* const memory = patch_scratch.reserve<float>(steps_ * floats);
    const auto patches = [&](int64_t step) {
      return tiles_.squares(memory + step * floats, strip.count, length);
    };
    for (int64_t step = 0; step < steps_; ++step)
      tiles_.read(slots, image_, start_, strip, inputs_of(step), tiles_.loops.from_patches, patches(step));
    const Squares sums = tiles_.squares(sum_scratch.reserve<float>(tiles_.floats(strip.count, kBlockOutputs)),
                                        strip.count, kBlockOutputs);
    const int64_t filter_stride = step_floats_ / tiles_.positions();
    for (int64_t block = blocks.first; block < blocks.first + blocks.count; ++block) {
      for (int64_t step = 0; step < steps_; ++step) {
        const float* b =
            filters ? filters + (block * steps_ + step) * step_floats_
                    : transform_filters(slots, block, step, filter_scratch.reserve<float>(step_floats_));
        const Squares a = patches(step);
        const Extents size{strip.count, inputs_of(step).count, padded(outputs_of(block))};
        Prefetches prefetches;
        const Range outputs = outputs_of(block);
        if (block == blocks.first)
          pixels_.list_prefetches(slots, tiles_.ahead(image_, strip, inputs_of(step)), prefetches);
        if (step + 1 == steps_)
          writer_.list_prefetches(
              slots, tiles_.ahead(result_, {strip.first - strip.count, strip.count}, outputs), prefetches);
        if (!filters) prefetch_filters(slots, block * steps_ + step + 1, prefetches);
        products_.multiply_each({tiles_.positions(), a.position_stride, filter_stride, sums.position_stride},
                                size, as_matrix({a.data, a.stride}),
                                {b, kBlockOutputs, products_.panel_width}, {sums.data, sums.stride}, step > 0,
                                prefetches);
      }
      write_result(slots, strip, outputs_of(block), sums);
      poll_cancellation();
    }
  }

  // Rows of tiles that follow each other in the image are written together.
  void write_result(Slots slots, Range strip, Range outputs, Squares sums) const {
    const int64_t side = tiles_.side;
    const Triple& sizes = result_.sizes;
    float* next = pixel_scratch.reserve<float>(strip.count * side * side * kBlockOutputs);
    FloatRows values{next, kBlockOutputs};
    ImageRegion run{0, 0, outputs.first, outputs.count};
    bool run_is_finite = true;
    const auto flush = [&] {
      if (!run_is_finite) repair(slots, run, values);
      writer_.write(slots, run, values);
      values.data += run.pixels * values.stride;
    };
    for_each_line(tiles_.grid, strip.first, strip.count, [&](const Line& line, int64_t done) {
      const int64_t top = side * line.first[1], left = side * line.first[2];
      const int64_t height = std::min(side, sizes[1] - top),
                    width = std::min(side * line.length, sizes[2] - left);
      const bool is_finite =
          tiles_.loops.to_tiles({sums.data + done * sums.stride, sums.position_stride, sums.stride},
                                {reinterpret_cast<char*>(next), height, width, width * kBlockOutputs,
                                 kBlockOutputs, 0, 0, line.length, outputs.count});
      next += height * width * kBlockOutputs;
      for (int64_t row = top; row < top + height; ++row) {
        const int64_t pixel = (line.image * sizes[1] + row) * sizes[2] + left;
        if (pixel != run.pixel + run.pixels) {
          flush();
          run.pixel = pixel, run.pixels = 0, run_is_finite = true;
        }
        run.pixels += width;
        run_is_finite &= is_finite;
      }
    });
    flush();
  }

  // The transforms spread an infinity or a NaN, and may overflow. So what is not finite is added up plainly.
  void repair(Slots slots, const ImageRegion& region, FloatRows values) const {
    const int64_t stride = patches_.target_stride(step_inputs_);
    float* const sums = filter_scratch.reserve<float>(region.pixels * kBlockOutputs + kShortStrip * stride);
    const FloatRows patches{sums + region.pixels * kBlockOutputs, stride};
    for (int64_t step = 0; step < steps_; ++step) {
      const Range inputs = inputs_of(step);
      const Squares taps = read_taps(slots, inputs, {region.channel, region.channels});
      for (int64_t done = 0; done < region.pixels; done += kShortStrip) {
        const int64_t pixels = std::min(kShortStrip, region.pixels - done);
        patches_.read(slots, {region.pixel + done, pixels, inputs.first, inputs.count}, patches);
        for (int64_t tap = 0; tap < kTaps; ++tap) {
          products_.multiply({pixels, inputs.count, region.channels},
                             from(as_matrix(patches), 0, tap * inputs.count),
                             {taps.data + tap * taps.position_stride, taps.stride, products_.panel_width},
                             {sums + done * kBlockOutputs, kBlockOutputs}, step > 0 || tap > 0, {}, {});
        }
      }
    }
    for (int64_t i = 0; i < region.pixels * kBlockOutputs; ++i) {
      if (i % kBlockOutputs < region.channels && !std::isfinite(values.data[i])) values.data[i] = sums[i];
    }
  }

  const TileLoops& products_ = tile_loops();
  const PackLoops& packs_ = pack_loops();
  WinogradTiles tiles_;
  Image image_;
  Triple start_;
  Image result_;
  Patches pixels_, patches_;
  Filters filters_;
  ImageWriter writer_;
  int64_t step_inputs_, steps_, blocks_;
  int64_t step_floats_;  // of the transformed filters of one block
  WeightCache::Layout layout_;
  bool shares_filters_;
  int64_t strip_tiles_, strips_, task_blocks_;
};

}  // namespace

std::unique_ptr<Kernel> try_winograd(const Image& image, const Window& window, const Filters& filters,
                                     const MapSpec& result, int largest_tile) {
  const auto tiles = WinogradTiles::choose(image, window, filters, Image(result.inputs[0]), largest_tile);
  return tiles ? std::make_unique<Winograd>(*tiles, image, window, filters, result) : nullptr;
}

}  // namespace popxl
