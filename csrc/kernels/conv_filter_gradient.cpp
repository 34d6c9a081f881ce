// The gradient of a convolution's weight: a small product whose depth is all the pixels.
#include "kernels/filter_writer.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kStepPixels = 64, kBlockLength = 288, kBlockOutputs = 64;
// With fewer blocks than this the pixels are cut into parts, whose sums are then added in order.
constexpr int64_t kWantedTasks = 16, kMinPartPixels = 256;
constexpr int64_t kStepsBetweenPolls = 16;

thread_local Scratch patch_scratch, dy_scratch, sum_scratch;

// Longer rows keep whole vectors of channels for a large window, and all the taps together for half partials.
int64_t block_length(int64_t taps, bool in_half) {
  return in_half || taps * kWidestVector > kBlockLength ? 2 * kBlockLength : kBlockLength;
}

class FilterGradient final : public Kernel {
 public:
  FilterGradient(const Patches& patches, const Image& dy, const Filters& filters, const MapSpec& result,
                 const std::optional<HalfPartials>& half)
      : half_(half),
        step_pixels_(half ? whole_shares(kStepPixels, half->share()) : kStepPixels),
        patches_(patches),
        dy_(dy),
        filters_(filters),
        writer_(filters, result),
        block_groups_(half || patches.taps() * kWidestVector > 2 * kBlockLength
                          ? 1
                          : std::clamp<int64_t>(
                                std::min(kWidestVector / filters.inputs, kBlockOutputs / filters.outputs), 1,
                                filters.groups)),
        block_inputs_(channels_per_step(filters.inputs, patches.taps(),
                                        block_length(patches.taps(), half.has_value()))),
        block_outputs_(ceil_div(filters.outputs, ceil_div(filters.outputs, kBlockOutputs))),
        input_blocks_(ceil_div(filters.inputs, block_inputs_)),
        output_blocks_(ceil_div(filters.outputs, block_outputs_)),
        blocks_(ceil_div(filters.groups, block_groups_) * input_blocks_ * output_blocks_),
        sum_stride_(scratch_stride(block_groups_ * block_inputs_ * patches.taps())) {
    const int64_t parts = parts_for(patches.rows() / kMinPartPixels, ceil_div(kWantedTasks, blocks_));
    part_pixels_ = round_up(ceil_div(patches.rows(), parts), half ? half->share() : 1);
    parts_ = ceil_div(patches.rows(), part_pixels_);
  }

  void run(Slots slots) const override {
    const int64_t size = block_groups_ * block_outputs_ * sum_stride_;
    float* partials = parts_ > 1 ? sum_scratch.reserve<float>(blocks_ * parts_ * size) : nullptr;
    parallel_for(parts_ * blocks_, [&](int64_t task) {
      const int64_t part = task / blocks_, block = task % blocks_;
      float* sums = partials ? partials + (block * parts_ + part) * size : sum_scratch.reserve<float>(size);
      multiply(slots, block_at(block), nth_range(part, part_pixels_, patches_.rows()), {sums, sum_stride_});
      if (!partials) store(slots, block_at(block), {sums, sum_stride_});
    });
    if (!partials) return;
    parallel_for(blocks_, [&](int64_t index) {
      const Block block = block_at(index);
      float* sums = partials + index * parts_ * size;
      for (int64_t row = 0; row < block.outputs.count; ++row) {
        packs_.add_up(sums + row * sum_stride_, block.inputs.count * patches_.taps(), parts_, size);
      }
      store(slots, block, {sums, sum_stride_});
    });
  }

 private:
  // Its sums have a row per output, which holds the inputs of one tap after another. Narrow groups make one
  // block together, which costs less than copying their patches apart, though only its diagonal is kept.
  using Block = FilterBlock;

  Block block_at(int64_t index) const {
    if (block_groups_ > 1) {
      const Range groups = nth_range(index, block_groups_, filters_.groups);
      return {groups.first, {0, groups.count * filters_.inputs}, {0, groups.count * filters_.outputs}};
    }
    const int64_t row = index / input_blocks_;
    return {row / output_blocks_, nth_range(index % input_blocks_, block_inputs_, filters_.inputs),
            nth_range(row % output_blocks_, block_outputs_, filters_.outputs)};
  }

  void multiply(Slots slots, const Block& block, Range part, FloatRows sums) const {
    const auto rows_in = [&](Scratch& scratch, int64_t stride) {
      return FloatRows{scratch.reserve<float>(std::min(step_pixels_, part.count) * stride), stride};
    };
    const FloatRows patches = rows_in(patch_scratch, patches_.target_stride(block.inputs.count));
    const FloatRows dy = rows_in(dy_scratch, dy_.target_stride(block.outputs.count));
    const auto region = [&](int64_t step, int64_t group_channels, Range channels) {
      const Range pixels = nth_range(step, step_pixels_, part.count);
      return ImageRegion{part.first + pixels.first, pixels.count,
                         block.group * group_channels + channels.first, channels.count};
    };
    for (int64_t step = 0; step * step_pixels_ < part.count; ++step) {
      const ImageRegion inputs = region(step, filters_.inputs, block.inputs);
      patches_.read(slots, inputs, patches);
      // Long rows of dy would fall into few cache sets.
      const ImageRegion outputs = region(step, filters_.outputs, block.outputs);
      const bool in_place = filters_.groups * filters_.outputs <= kBlockOutputs;
      if (!in_place) dy_.read(slots, outputs, dy);
      const Matrix a = transposed(in_place ? dy_.view(slots, outputs, dy) : as_matrix(dy));
      Prefetches prefetches;
      dy_.list_prefetches(slots, region(step + 1, filters_.outputs, block.outputs), prefetches);
      patches_.list_prefetches(slots, region(step + 1, filters_.inputs, block.inputs), prefetches);
      if (parts_ == 1 && block_groups_ == 1 && (step + 1) * step_pixels_ >= part.count)
        writer_.list_prefetches(slots, block, prefetches);
      // The noise is numbered over all the inputs of each tap, so with only some of them the taps go singly.
      const int64_t pieces = half_ && input_blocks_ > 1 ? patches_.taps() : 1;
      const int64_t columns = block.inputs.count * patches_.taps() / pieces;
      const int64_t row = block.group * filters_.outputs + block.outputs.first;
      const HalfSums half = half_ ? half_->at(slots, row, block.inputs.first) : HalfSums{};
      for (int64_t i = 0; i < pieces; ++i) {
        tiles_.multiply({block.outputs.count, inputs.pixels, columns}, a,
                        {patches.data + i * columns, patches.stride, tiles_.panel_width},
                        {sums.data + i * columns, sums.stride}, step > 0, prefetches,
                        from(half, 0, inputs.pixel, i * filters_.inputs));
        prefetches.size = prefetches.lines = 0;
      }
      if ((step + 1) % kStepsBetweenPolls == 0) poll_cancellation();
    }
  }

  void store(Slots slots, const Block& block, FloatRows sums) const {
    const int64_t groups = ceil_div(block.inputs.count, filters_.inputs);
    const Range inputs{block.inputs.first, block.inputs.count / groups},
        outputs{block.outputs.first, block.outputs.count / groups};
    for (int64_t i = 0; i < groups; ++i) {
      writer_.write(slots, {block.group + i, inputs, outputs},
                    from(transposed(as_matrix(sums)), i * inputs.count, i * outputs.count),
                    block.inputs.count);
    }
  }

  std::optional<HalfPartials> half_;
  int64_t step_pixels_;
  Patches patches_, dy_;
  Filters filters_;
  FilterWriter writer_;
  int64_t block_groups_, block_inputs_, block_outputs_;
  int64_t input_blocks_, output_blocks_, blocks_;
  int64_t sum_stride_;
  int64_t part_pixels_, parts_;
  const TileLoops& tiles_ = tile_loops();
  const PackLoops& packs_ = pack_loops();
};

}  // namespace

std::unique_ptr<Kernel> make_filter_gradient(const Patches& patches, const Image& dy, const Filters& filters,
                                             const MapSpec& result, const std::optional<HalfPartials>& half) {
  return std::make_unique<FilterGradient>(patches, dy, filters, result, half);
}

}  // namespace popxl
