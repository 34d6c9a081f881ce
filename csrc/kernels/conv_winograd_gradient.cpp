// The gradient of a 3x3 weight by Winograd's method: for each position of a square, a sum over the tiles.
#include <atomic>

#include "kernels/filter_writer.h"
#include "kernels/winograd.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kTaps = WinogradTiles::kTaps;
// The sums of a block of so many inputs by outputs, or outputs by inputs, stay in L2.
constexpr int64_t kLongSide = 64, kShortSide = 32, kStepTiles = 64;
// With fewer blocks than this the tiles are cut into parts, whose sums are then added in order.
constexpr int64_t kWantedTasks = 16, kMinPartTiles = 128;

thread_local Scratch patch_scratch, dy_scratch, sum_scratch, tap_scratch;

class WinogradGradient final : public Kernel {
 public:
  WinogradGradient(const WinogradTiles& tiles, const Image& x, const Image& dy, const Window& window,
                   const Filters& filters, const MapSpec& result)
      : tiles_(tiles),
        x_(x),
        dy_(dy),
        start_(window.start),
        filters_(filters),
        patches_(x, window, dy.sizes),
        writer_(filters, result),
        block_inputs_(channels_per_step(filters.inputs, 1, kLongSide)),
        block_outputs_(
            channels_per_step(filters.outputs, 1, block_inputs_ > kShortSide ? kShortSide : kLongSide)),
        input_blocks_(ceil_div(filters.inputs, block_inputs_)),
        blocks_(input_blocks_ * ceil_div(filters.outputs, block_outputs_)),
        length_(round_up(block_outputs_, products_.lanes)) {
    part_tiles_ =
        ceil_div(tiles.count, parts_for(tiles.count / kMinPartTiles, ceil_div(kWantedTasks, blocks_)));
    parts_ = ceil_div(tiles.count, part_tiles_);
    step_tiles_ = ceil_div(part_tiles_, ceil_div(part_tiles_, kStepTiles));
  }

  void run(Slots slots) const override {
    const int64_t size = block_inputs_ * kTaps * length_;
    float* partials = parts_ > 1 ? tap_scratch.reserve<float>(blocks_ * parts_ * size) : nullptr;
    std::atomic<bool> is_finite = true;
    parallel_for(parts_ * blocks_, [&](int64_t task) {
      const int64_t part = task / blocks_, block = task % blocks_;
      float* taps = partials ? partials + (block * parts_ + part) * size : tap_scratch.reserve<float>(size);
      const bool holds = add_up(slots, block, nth_range(part, part_tiles_, tiles_.count), taps);
      if (!holds) is_finite = false;
      if (!partials) store(slots, block, taps, holds);
    });
    if (!partials) return;
    parallel_for(blocks_, [&](int64_t block) {
      float* taps = partials + block * parts_ * size;
      for (int64_t row = 0; row < inputs_of(block).count * kTaps; ++row)
        packs_.add_up(taps + row * length_, outputs_of(block).count, parts_, size);
      store(slots, block, taps, is_finite);
    });
  }

 private:
  Range inputs_of(int64_t block) const {
    return nth_range(block % input_blocks_, block_inputs_, filters_.inputs);
  }
  Range outputs_of(int64_t block) const {
    return nth_range(block / input_blocks_, block_outputs_, filters_.outputs);
  }

  // `taps` gets a row of outputs for each tap of each input. The result is whether all are finite.
  bool add_up(Slots slots, int64_t block, Range part, float* taps) const {
    const Range inputs = inputs_of(block), outputs = outputs_of(block);
    const auto squares = [&](Scratch& scratch, int64_t count, int64_t length) {
      return tiles_.squares(scratch.reserve<float>(tiles_.floats(count, length)), count, length);
    };
    const Squares patches = squares(patch_scratch, step_tiles_, round_up(inputs.count, products_.lanes));
    const Squares dy = squares(dy_scratch, step_tiles_, length_),
                  sums = squares(sum_scratch, inputs.count, length_);
    for (int64_t done = 0; done < part.count; done += step_tiles_) {
      const Range step{part.first + done, std::min(step_tiles_, part.count - done)};
      tiles_.read(slots, x_, start_, step, inputs, tiles_.loops.from_patches, patches);
      tiles_.read(slots, dy_, {}, step, outputs, tiles_.loops.from_tiles, dy);
      const Extents size{inputs.count, step.count, round_up(outputs.count, products_.lanes)};
      Prefetches prefetches;
      x_pixels_.list_prefetches(slots, tiles_.ahead(x_, step, inputs), prefetches);
      dy_pixels_.list_prefetches(slots, tiles_.ahead(dy_, step, outputs), prefetches);
      if (parts_ == 1 && done + step_tiles_ >= part.count)
        writer_.list_prefetches(slots, {0, inputs, outputs}, prefetches);
      products_.multiply_each(
          {tiles_.positions(), patches.position_stride, dy.position_stride, sums.position_stride}, size,
          transposed(as_matrix({patches.data, patches.stride})), {dy.data, dy.stride, products_.panel_width},
          {sums.data, sums.stride}, done > 0, prefetches);
      poll_cancellation();
    }
    return tiles_.loops.to_filters(sums, inputs.count, outputs.count, {taps, length_, kTaps * length_});
  }

  void add_up_plainly(Slots slots, Range inputs, Range outputs, float* taps) const {
    const auto rows_in = [](Scratch& scratch, int64_t stride) {
      return FloatRows{scratch.reserve<float>(kStepTiles * stride), stride};
    };
    const FloatRows patches = rows_in(patch_scratch, patches_.target_stride(inputs.count));
    const FloatRows dy = rows_in(dy_scratch, dy_pixels_.target_stride(outputs.count));
    for (int64_t done = 0; done < patches_.rows(); done += kStepTiles) {
      const int64_t pixels = std::min(kStepTiles, patches_.rows() - done);
      patches_.read(slots, {done, pixels, inputs.first, inputs.count}, patches);
      dy_pixels_.read(slots, {done, pixels, outputs.first, outputs.count}, dy);
      products_.multiply_each({kTaps, inputs.count, 0, length_}, {inputs.count, pixels, outputs.count},
                              transposed(as_matrix(patches)), {dy.data, dy.stride, products_.panel_width},
                              {taps, kTaps * length_}, done > 0, {});
      poll_cancellation();
    }
  }

  // The transforms spread an infinity or a NaN, and may overflow. The plain product then takes their place.
  void store(Slots slots, int64_t block, float* taps, bool is_finite) const {
    const Range inputs = inputs_of(block), outputs = outputs_of(block);
    if (!is_finite) add_up_plainly(slots, inputs, outputs, taps);
    writer_.write(slots, {0, inputs, outputs}, as_matrix({taps, kTaps * length_}), length_);
  }

  const TileLoops& products_ = tile_loops();
  const PackLoops& packs_ = pack_loops();
  WinogradTiles tiles_;
  Image x_, dy_;
  Patches x_pixels_{x_}, dy_pixels_{dy_};
  Triple start_;
  Filters filters_;
  Patches patches_;
  FilterWriter writer_;
  int64_t block_inputs_, block_outputs_, input_blocks_, blocks_;
  int64_t length_;  // of a padded row of outputs
  int64_t part_tiles_, parts_, step_tiles_;
};

}  // namespace

std::unique_ptr<Kernel> try_winograd_gradient(const Image& x, const Image& dy, const Window& window,
                                              const Filters& filters, const MapSpec& result,
                                              int largest_tile) {
  const auto tiles = WinogradTiles::choose(x, window, filters, dy, largest_tile);
  if (!tiles || dy.channel_stride != 1) return nullptr;
  return std::make_unique<WinogradGradient>(*tiles, x, dy, window, filters, result);
}

}  // namespace popxl
