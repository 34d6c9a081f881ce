// Convolution as a product of patches and filters. The smaller is packed once, and the larger passes over it.
#include "kernels/conv.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

// A step of the packed operand stays in L2, beside a strip of the other and the block's sums.
constexpr int64_t kStepDepth = 576, kStepElements = 576 * 128, kStripRows = 48;
constexpr int64_t kHalfDepth = 192;  // with half partials a strip is the whole depth, and is taken in pieces
constexpr int64_t kMaxBlockRows = 384, kMaxBlockColumns = 256;
constexpr int64_t kMinTaskWork = 1 << 18;  // multiply-adds
constexpr int64_t kPackedPerTask = 1 << 13;
constexpr int64_t kTasksPerThread = 4;

thread_local Scratch packed_scratch, strip_scratch, sum_scratch, transposed_scratch;

// For each group, a rows x depth matrix times a depth x columns one. A step of the depth is some input
// channels with all their taps. Only the steps affect the order of additions.
class PatchProduct : public Kernel {
 public:
  void run(Slots slots) const override {
    const float* packed =
        filters_.arranged(slots, layout_, packed_scratch, [&](float* target) { pack_all(slots, target); });
    const int64_t across = column_blocks_ * group_blocks_;
    parallel_for(ceil_div(rows_, block_rows_) * across, [&](int64_t task) {
      multiply(slots, packed, nth_range(task / across, block_rows_, rows_),
               nth_range(task % across / column_blocks_, block_groups_, filters_.groups),
               nth_range(task % column_blocks_, block_columns_, columns_));
    });
  }

 protected:
  PatchProduct(const Patches& patches, const Filters& filters, const MapSpec& result, int64_t rows,
               int64_t columns, const std::optional<HalfPartials>& half = std::nullopt)
      : patches_(patches),
        filters_(filters),
        writer_(result),
        taps_(patches.taps()),
        rows_(rows),
        columns_(columns),
        half_(half) {
    // Float16 running sums go through all the channels of a tap before the next tap.
    step_inputs_ = taps_ && !half ? channels_per_step(filters.inputs, taps_, kStepDepth) : filters.inputs;
    steps_ = ceil_div(filters.inputs, step_inputs_);
    width_ = std::min<int64_t>(tiles_.panel_width, round_up(columns, tiles_.lanes));
    panels_ = ceil_div(columns, width_);
    panel_stride_ = scratch_stride(filters.inputs * taps_ * width_);
    layout_ =
        filters.layout(half ? WeightCache::Layout::Form::FiltersByTap : WeightCache::Layout::Form::Filters,
                       width_, filters.groups * panels_ * panel_stride_);
    cut_into_blocks();
  }

  // Fills one step of one panel.
  virtual void pack(Slots slots, int64_t group, Range inputs, Range columns, FloatRows panel) const = 0;
  // One step of a strip of the left operand, as float32.
  virtual Matrix strip(Slots slots, int64_t group, Range inputs, Range rows) const = 0;
  virtual void prefetch_strip(Slots slots, Range inputs, Range rows, Prefetches& prefetches) const = 0;
  // Here the columns of all groups are numbered together.
  virtual void write_result(Slots slots, Range rows, Range columns, FloatRows sums) const = 0;
  virtual std::optional<FloatRows> result_in_place(Slots, Range, Range) const { return std::nullopt; }
  virtual void prefetch_result(Slots, Range, Range, Prefetches&) const {}

  Patches patches_;
  Filters filters_;
  ImageWriter writer_;
  int64_t taps_;
  const TileLoops& tiles_ = tile_loops();
  const PackLoops& packs_ = pack_loops();

 private:
  void pack_all(Slots slots, float* packed) const {
    const int64_t pieces = taps_ ? filters_.groups * panels_ * steps_ : 0;
    const int64_t per_task = ceil_div(kPackedPerTask, std::max<int64_t>(step_inputs_ * taps_ * width_, 1));
    parallel_for(ceil_div(pieces, per_task), [&](int64_t task) {
      for (int64_t piece = task * per_task; piece < std::min(pieces, (task + 1) * per_task); ++piece) {
        const int64_t panel = piece / steps_;
        const Range inputs = nth_range(piece % steps_, step_inputs_, filters_.inputs);
        pack(slots, panel / panels_, inputs, nth_range(panel % panels_, width_, columns_),
             {packed + panel * panel_stride_ + inputs.first * taps_ * width_, width_});
      }
    });
  }

  void cut_into_blocks() {
    const int64_t depth = std::max<int64_t>(taps_, 1) * step_inputs_;
    const int64_t most_columns =
        std::clamp(kStepElements / (half_ ? std::min(depth, kHalfDepth) : depth), width_, kMaxBlockColumns);
    block_columns_ = round_up(ceil_div(columns_, ceil_div(columns_, most_columns)), width_);
    column_blocks_ = ceil_div(columns_, block_columns_);
    block_groups_ = column_blocks_ > 1 ? 1 : std::clamp<int64_t>(most_columns / columns_, 1, filters_.groups);
    group_blocks_ = ceil_div(filters_.groups, block_groups_);

    const int64_t row_work = depth * steps_ * block_columns_ * block_groups_, threads = thread_count();
    const int64_t wanted = ceil_div(kTasksPerThread * threads, column_blocks_ * group_blocks_);
    const int64_t least_rows = std::max(ceil_div(kMinTaskWork, row_work), kStripRows);
    int64_t row_blocks = std::clamp<int64_t>(rows_ / least_rows, 1, wanted);
    row_blocks = std::max(row_blocks, ceil_div(rows_, std::max(kMaxBlockRows, least_rows)));
    if (row_blocks > 1) row_blocks = round_up(row_blocks, threads);
    block_rows_ = round_up(ceil_div(rows_, row_blocks), tiles_.tile_rows);
  }

  void multiply(Slots slots, const float* packed, Range block, Range groups, Range columns) const {
    const Range all_columns{groups.first * columns_ + columns.first, groups.count * columns.count};
    const int64_t stride = scratch_stride(all_columns.count), end = block.first + block.count;
    // Strips that are finished in one step can all use the same memory.
    float* memory = sum_scratch.reserve<float>((steps_ == 1 ? kStripRows : block.count) * stride);
    if (taps_ == 0) std::fill_n(memory, kStripRows * stride, 0.0f);
    WorkMeter meter(kPollMultiplyAdds);
    for (int64_t step = 0; step < steps_; ++step) {
      const Range inputs = nth_range(step, step_inputs_, filters_.inputs);
      const int64_t depth = inputs.count * taps_;
      const bool last = step + 1 == steps_;
      for (int64_t row = block.first; row < end; row += kStripRows) {
        const Range rows{row, std::min(kStripRows, end - row)};
        const std::optional<FloatRows> in_place =
            steps_ == 1 && depth > 0 ? result_in_place(slots, rows, all_columns) : std::nullopt;
        const FloatRows sums =
            in_place.value_or(FloatRows{memory + (steps_ == 1 ? 0 : (row - block.first) * stride), stride});
        Prefetches prefetches;
        if (last) prefetch_result(slots, rows, all_columns, prefetches);
        if (filters_.groups == 1) prefetch_next(slots, block, step, row + rows.count, prefetches);
        if (filters_.cache && filters_.groups == 1 && row + kStripRows >= end)
          prefetch_panels(packed, step, columns, prefetches);
        for (int64_t i = 0; depth > 0 && i < groups.count; ++i) {
          const int64_t group = groups.first + i, panel = group * panels_ + columns.first / width_;
          const float* b = packed + panel * panel_stride_ + inputs.first * taps_ * width_;
          const Matrix a = strip(slots, group, inputs, rows);
          const HalfSums half = half_ ? half_->at(slots, group * rows_ + row, columns.first) : HalfSums{};
          const int64_t piece = half_ ? whole_shares(kHalfDepth, half.share) : depth;
          for (int64_t k = 0; k < depth; k += piece) {
            tiles_.multiply({rows.count, std::min(piece, depth - k), columns.count}, from(a, 0, k),
                            {b + k * width_, width_, panel_stride_},
                            {sums.data + i * columns.count, sums.stride}, step > 0 || k > 0, prefetches,
                            from(half, 0, k, 0));
            prefetches.size = prefetches.lines = 0;
          }
        }
        if (last && !in_place) write_result(slots, rows, all_columns, sums);
        meter.add(rows.count * depth * all_columns.count);
      }
    }
  }

  // Fetches the next step of cached filters, or else the first step of the next block of columns.
  void prefetch_panels(const float* packed, int64_t step, Range columns, Prefetches& prefetches) const {
    if (++step == steps_) {
      step = 0;
      columns = {columns.first + columns.count,
                 std::min(columns.count, columns_ - columns.first - columns.count)};
    }
    const Range inputs = nth_range(step, step_inputs_, filters_.inputs);
    const FloatRows panels{const_cast<float*>(packed), panel_stride_};
    add_prefetch(prefetches, from(as_matrix(panels), columns.first / width_, inputs.first * taps_ * width_),
                 ceil_div(columns.count, width_), inputs.count * taps_ * width_);
  }

  // The strip from `row` on, or else the first of the next step, or of the next block.
  void prefetch_next(Slots slots, Range block, int64_t step, int64_t row, Prefetches& prefetches) const {
    if (row == block.first + block.count) {
      step = (step + 1) % steps_;
      if (step > 0) row = block.first;
    }
    if (row == rows_ || taps_ == 0) return;
    prefetch_strip(slots, nth_range(step, step_inputs_, filters_.inputs),
                   {row, std::min(kStripRows, rows_ - row)}, prefetches);
  }

  int64_t rows_, columns_;
  std::optional<HalfPartials> half_;
  int64_t step_inputs_, steps_;
  int64_t width_, panels_, panel_stride_;  // of each group's packed operand
  WeightCache::Layout layout_;
  int64_t block_rows_, block_columns_, block_groups_;
  int64_t column_blocks_, group_blocks_;
};

// A row per pixel. A step runs through the channels of one tap after another.
class PatchesByFilters final : public PatchProduct {
 public:
  PatchesByFilters(const Patches& patches, const Filters& filters, const MapSpec& result,
                   const std::optional<HalfPartials>& half)
      : PatchProduct(patches, filters, result, patches.rows(), filters.outputs, half) {}

 private:
  void pack(Slots slots, int64_t group, Range inputs, Range columns, FloatRows panel) const override {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      packs_.read(from(filters_.matrix(slots, group, tap), inputs.first, columns.first), inputs.count,
                  columns.count, {panel.data + tap * inputs.count * panel.stride, panel.stride});
    }
  }

  Matrix strip(Slots slots, int64_t group, Range inputs, Range rows) const override {
    const int64_t stride = patches_.target_stride(inputs.count);
    const ImageRegion region{rows.first, rows.count, group * filters_.inputs + inputs.first, inputs.count};
    return patches_.view(slots, region, {strip_scratch.reserve<float>(kStripRows * stride), stride});
  }

  void prefetch_strip(Slots slots, Range inputs, Range rows, Prefetches& prefetches) const override {
    patches_.list_prefetches(slots, {rows.first, rows.count, inputs.first, inputs.count}, prefetches);
  }

  void write_result(Slots slots, Range rows, Range columns, FloatRows sums) const override {
    writer_.write(slots, {rows.first, rows.count, columns.first, columns.count}, sums);
  }

  std::optional<FloatRows> result_in_place(Slots slots, Range rows, Range columns) const override {
    return writer_.in_place(slots, {rows.first, rows.count, columns.first, columns.count});
  }

  void prefetch_result(Slots slots, Range rows, Range columns, Prefetches& prefetches) const override {
    writer_.list_prefetches(slots, {rows.first, rows.count, columns.first, columns.count}, prefetches);
  }
};

// The transposed product, for few pixels: a row per filter, read once in place. A step runs through the
// taps of one channel after another, as a row-major [M, C, *kernel] weight does.
class FiltersByPatches final : public PatchProduct {
 public:
  FiltersByPatches(const Patches& patches, const Filters& filters, const MapSpec& result)
      : PatchProduct(patches, filters, result, filters.outputs, patches.rows()) {}

  static bool suits(const Patches& patches, const Filters& filters) {
    const Image& w = filters.storage;
    int64_t run = 1;
    for (int axis = 2; axis >= 0; run *= w.sizes[axis--]) {
      if (w.sizes[axis] != 1 && w.strides[axis] != run) return false;
    }
    // A cache holds packed filters, which beat this from a few tiles of pixels on.
    if (filters.cache && patches.rows() >= kStripRows) return false;
    return filters.groups == 1 && run > 0 && filters.input_stride == run && patches.rows() <= filters.outputs;
  }

 private:
  void pack(Slots slots, int64_t, Range inputs, Range pixels, FloatRows panel) const override {
    const int64_t stride = patches_.target_stride(inputs.count);
    const Matrix rows = patches_.view(slots, {pixels.first, pixels.count, inputs.first, inputs.count},
                                      {strip_scratch.reserve<float>(pixels.count * stride), stride});
    for (int64_t tap = 0; tap < taps_; ++tap) {
      packs_.read(transposed(from(rows, 0, tap * inputs.count)), inputs.count, pixels.count,
                  {panel.data + tap * panel.stride, taps_ * panel.stride});
    }
  }

  Matrix weights(Slots slots, Range inputs, Range rows) const {
    const Matrix all{filters_.storage.at(slots, 0), filters_.output_stride, 1, filters_.storage.dtype};
    return from(all, rows.first, inputs.first * taps_);
  }

  Matrix strip(Slots slots, int64_t, Range inputs, Range rows) const override {
    if (!needs_widening(filters_.storage.dtype)) return weights(slots, inputs, rows);
    const int64_t stride = scratch_stride(inputs.count * taps_);
    const FloatRows widened{strip_scratch.reserve<float>(kStripRows * stride), stride};
    packs_.read(weights(slots, inputs, rows), rows.count, inputs.count * taps_, widened);
    return as_matrix(widened);
  }

  void prefetch_strip(Slots slots, Range inputs, Range rows, Prefetches& prefetches) const override {
    add_prefetch(prefetches, weights(slots, inputs, rows), rows.count, inputs.count * taps_);
  }

  void write_result(Slots slots, Range filters, Range pixels, FloatRows sums) const override {
    const int64_t stride = scratch_stride(filters.count);
    const FloatRows transposed_rows{transposed_scratch.reserve<float>(pixels.count * stride), stride};
    packs_.read(transposed(as_matrix(sums)), pixels.count, filters.count, transposed_rows);
    writer_.write(slots, {pixels.first, pixels.count, filters.first, filters.count}, transposed_rows);
  }

  void prefetch_result(Slots slots, Range filters, Range pixels, Prefetches& prefetches) const override {
    writer_.list_prefetches(slots, {pixels.first, pixels.count, filters.first, filters.count}, prefetches);
  }
};

}  // namespace

std::unique_ptr<Kernel> make_patch_product(const Patches& patches, const Filters& filters,
                                           const MapSpec& result, const std::optional<HalfPartials>& half) {
  if (half || !FiltersByPatches::suits(patches, filters))
    return std::make_unique<PatchesByFilters>(patches, filters, result, half);
  Filters uncached = filters;  // what this packs is the patches
  uncached.cache = nullptr;
  return std::make_unique<FiltersByPatches>(patches, uncached, result);
}

}  // namespace popxl
