// matmul for the dtypes in kVectorFloat: runs a plan's blocks as tasks, and writes out what they finish.
#include <algorithm>
#include <atomic>

#include "kernels/gemm_plan.h"
#include "kernels/map.h"
#include "kernels/matmul.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kSummedFloats = 16 * 1024;  // of partial products, in one task
constexpr int64_t kCutBlocks = 2;             // at the end of a thread's share
constexpr int64_t kWhole = -1;                // in place of the number of a strip

thread_local Scratch partial_scratch, transposed_scratch;

// The panels of the last block of which this thread took a block.
thread_local struct {
  Scratch memory;
  std::pair<uint64_t, int64_t> contents;  // the run's number, and that of the part of b
} own_b;
std::atomic<uint64_t> runs;

// Whether an operand's rows go on evenly across a batch axis, given `rows` rows of `stride` inside that axis.
bool rows_continue(const Operand& operand, int axis, int64_t rows, int64_t stride) {
  return rows == 1 || operand.strides[axis] == rows * stride;
}

// An axis of one element may have any stride, and 1 lets it count as contiguous.
Matrix layout_of(const Operand& operand) {
  return {nullptr, rows_of(operand) == 1 ? 1 : operand.strides.end()[-2],
          columns_of(operand) == 1 ? 1 : operand.strides.back(), operand.dtype};
}

// Inner batch axes over which b stays the same become further rows. Without `c` the product goes to an
// epilogue.
GemmProblem describe(const Operand& a, const Operand& b, const Operand* c) {
  const int64_t columns = columns_of(b);
  GemmProblem problem{1,
                      {rows_of(a), columns_of(a), columns},
                      layout_of(a),
                      layout_of(b),
                      c ? layout_of(*c) : Matrix{nullptr, columns, 1}};
  problem.one_a = problem.one_b = true;
  int64_t& rows = problem.size.rows;
  for (int axis = a.rank() - 3; axis >= 0; --axis) {
    if (a.shape[axis] == 1) continue;
    const bool folds =
        problem.batches == 1 && b.strides[axis] == 0 && rows_continue(a, axis, rows, problem.a.row_stride);
    if (folds && rows == 1) {
      problem.a.row_stride = a.strides[axis];
      if (c) problem.c.row_stride = c->strides[axis];
    }
    (folds ? rows : problem.batches) *= a.shape[axis];
    problem.one_a &= folds || a.strides[axis] == 0;
    problem.one_b &= b.strides[axis] == 0;
  }
  return problem;
}

// Whether an epilogue's input has a float for each element of the product, as weights under an update do.
bool is_streamed(const Operand& input) {
  const Matrix layout = layout_of(input);
  return input.slot != kIndexSlot && is_in(input.dtype, kVectorFloat) && layout.row_stride != 0 &&
         layout.column_stride != 0;
}

Matrix placed(Matrix layout, const Operand& operand, Slots slots, int64_t batch) {
  layout.data = batch_data(operand, slots, batch);
  return layout;
}

// A rectangle of one batch of the planned product.
struct Region {
  int64_t batch;
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;
};

Region transposed(const Region& region) {
  return {region.batch, region.column, region.columns, region.row, region.rows};
}

// Takes finished parts of the product to c or through the epilogue.
class Destination {
 public:
  Destination(const KernelSpec& spec, const GemmProblem& problem, bool transpose)
      : layout_(transpose ? transposed(problem.c) : problem.c),
        transpose_(transpose),
        batch_rows_(rows_of(spec.reads[0])),
        folded_(problem.size.rows / batch_rows_),
        even_rows_(batch_rows_) {
    if (spec.map) {
      epilogue_.emplace(*spec.map);
      std::ranges::copy_if(spec.map->inputs, std::back_inserter(streamed_), is_streamed);
      for (const Operand& output : spec.map->outputs) {
        const auto is_same = [&](const Operand& input) { return share_memory(input, output); };
        if (is_streamed(output) && std::ranges::none_of(streamed_, is_same)) streamed_.push_back(output);
      }
    } else {
      c_ = spec.writes[0];
      for (int axis = c_.rank() - 3; even_rows_ < problem.size.rows; even_rows_ *= c_.shape[axis--]) {
        if (c_.shape[axis] > 1 && !rows_continue(c_, axis, even_rows_, problem.c.row_stride)) break;
      }
      if (!holds_sums()) streamed_.push_back(c_);
    }
  }

  // How many of the operands' batches make one of the planned product.
  int64_t folded() const { return folded_; }

  // Whether sums can be made in c itself.
  bool holds_sums() const {
    return !epilogue_ && !needs_widening(layout_.dtype) && layout_.column_stride == 1 &&
           even_rows_ == batch_rows_ * folded_;
  }

  Matrix corner(Slots slots, const Region& region) const {
    return from(placed(layout_, c_, slots, region.batch * folded_), region.row, region.column);
  }

  void list_prefetches(Slots slots, Region region, Prefetches& prefetches) const {
    if (transpose_) region = transposed(region);
    const int64_t batch = region.batch * folded_ + region.row / batch_rows_, row = region.row % batch_rows_;
    for (const Operand& input : streamed_) {
      const Matrix corner = from(placed(layout_of(input), input, slots, batch), row, region.column);
      add_prefetch(prefetches, corner, std::min(region.rows, batch_rows_ - row), region.columns);
    }
  }

  void write_result(Slots slots, const Region& region, FloatRows values) const {
    if (!epilogue_) return write_to_c(slots, transpose_ ? transposed(region) : region, values);
    if (!transpose_) return run_epilogue(slots, region, values);
    FloatRows transposed_rows{values.data, 1};
    if (region.rows > 1) {
      transposed_rows = {transposed_scratch.reserve<float>(region.rows * region.columns), region.rows};
      packs_.write(values, region.rows, region.columns, transposed(as_matrix(transposed_rows)));
    }
    run_epilogue(slots, transposed(region), transposed_rows);
  }

 private:
  // The region is that of the product as given, and the values are those of the planned one.
  void write_to_c(Slots slots, const Region& region, FloatRows values) const {
    for (int64_t done = 0, rows; done < region.rows; done += rows) {
      const int64_t row = (region.row + done) % even_rows_, before = region.row + done - row;
      const Matrix start = placed(layout_, c_, slots, region.batch * folded_ + before / batch_rows_);
      rows = std::min(region.rows - done, even_rows_ - row);
      if (transpose_) {
        packs_.write({values.data + done, values.stride}, region.columns, rows,
                     from(start, region.column, row));
      } else {
        packs_.write({values.data + done * values.stride, values.stride}, rows, region.columns,
                     from(start, row, region.column));
      }
    }
  }

  void run_epilogue(Slots slots, const Region& region, FloatRows values) const {
    const int64_t row = region.batch * folded_ * batch_rows_ + region.row;
    epilogue_->run(slots, row, region.rows, region.column, region.columns, values);
  }

  Operand c_;
  std::optional<BlockMap> epilogue_;
  std::vector<Operand> streamed_;
  Matrix layout_;
  bool transpose_;
  int64_t batch_rows_;
  int64_t folded_;
  int64_t even_rows_;  // how many rows of c lie at even distances
  const PackLoops& packs_ = pack_loops();
};

class RegionSink final : public StripSink {
 public:
  RegionSink(const Destination& destination, Slots slots, const Region& region)
      : destination_(destination), slots_(slots), region_(region) {}

  void take(int64_t row, int64_t rows, FloatRows values) const override {
    destination_.write_result(slots_, strip(row, rows), values);
  }

  void list_prefetches(int64_t row, int64_t rows, Prefetches& prefetches) const override {
    destination_.list_prefetches(slots_, strip(row, rows), prefetches);
  }

 private:
  Region strip(int64_t row, int64_t rows) const {
    return {region_.batch, region_.row + row, rows, region_.column, region_.columns};
  }

  const Destination& destination_;
  Slots slots_;
  const Region& region_;
};

WeightCache::Layout packed_layout(const GemmProblem& problem) {
  const auto [rows, depth, columns] = problem.size;
  const int64_t width = tile_loops().panel_width;
  return {WeightCache::Layout::Form::Panels,
          problem.b.dtype,
          {width, depth, columns, problem.b.row_stride, problem.b.column_stride},
          packed_floats(depth, columns)};
}

class FloatMatmul final : public Kernel {
 public:
  FloatMatmul(const KernelSpec& spec, const GemmProblem& problem, const std::optional<HalfPartials>& half)
      : half_(half),
        plan_(plan_gemm(problem, thread_count())),
        problem_(plan_.transpose ? transposed(problem) : problem),
        a_(spec.reads[plan_.transpose]),
        b_(spec.reads[!plan_.transpose]),
        panels_(problem.b_is_packed ? std::optional(spec.reads[2]) : std::nullopt),
        destination_(spec, problem, plan_.transpose),
        multiplier_(plan_.config),
        cache_(plan_.cache_b ? spec.cache : nullptr),
        packed_layout_(packed_layout(problem_)),
        parts_(ceil_div(problem_.size.depth, plan_.block.depth)),
        row_blocks_(ceil_div(problem_.size.rows, plan_.block.rows)),
        column_blocks_(ceil_div(problem_.size.columns, plan_.block.columns)),
        sharers_(plan_.shares_b ? row_blocks_ * (problem_.one_b ? problem_.batches : 1) : 1) {}

  void run(Slots slots) const override {
    const float* packed = packed_b(slots);
    const Memory memory{slots, packed, !packed && plan_.shares_b && plan_.config.pack_b ? ++runs : 0};
    if (parts_ > 1) return run_in_parts(memory);
    for_each_block(memory, [&](const Block& block, const BlockOperands& next) {
      if (!destination_.holds_sums()) {
        return multiplier_.multiply(block.operands, next, RegionSink(destination_, slots, block.region));
      }
      const Matrix c = destination_.corner(slots, block.region);
      multiplier_.multiply(block.operands, next, FloatRows{reinterpret_cast<float*>(c.data), c.row_stride});
    });
  }

 private:
  struct Block {
    Region region;
    int64_t part;  // of the depth
    BlockOperands operands;
  };

  struct Memory {
    Slots slots;
    const float* packed_b;  // or null
    uint64_t run;           // not zero if each thread keeps its block's b
  };

  const float* packed_b(Slots slots) const {
    if (panels_) return reinterpret_cast<const float*>(panels_->data(slots));
    if (!cache_) return nullptr;
    const Matrix b = placed(problem_.b, b_, slots, 0);
    return cache_->find(b.data, packed_layout_, [&](float* target) {
      pack_panels(b, problem_.size.depth, problem_.size.columns, target);
    });
  }

  Block block_at(Memory memory, int64_t batch, int64_t part, int64_t row, int64_t rows,
                 int64_t column) const {
    const Extents &whole = problem_.size, &limit = plan_.block;
    const int64_t k = part * limit.depth;
    const Extents size{rows, std::min(limit.depth, whole.depth - k),
                       std::min(limit.columns, whole.columns - column)};
    const Matrix a = placed(problem_.a, a_, memory.slots, batch * destination_.folded());
    const Matrix b = placed(problem_.b, b_, memory.slots, batch * destination_.folded());
    const int64_t first_row = batch * (plan_.transpose ? whole.columns : whole.rows);
    const HalfSums half =
        half_ ? from(half_->at(memory.slots, first_row, 0, plan_.transpose), row, k, column) : HalfSums{};
    KeptPanels kept;
    if (memory.packed_b) kept = from(panels_in(memory.packed_b, whole.depth, true), k, column);
    if (memory.run)
      kept = panels_in(own_b.memory.reserve<float>(packed_floats(limit.depth, limit.columns)), limit.depth,
                       false);
    return {{batch, row, size.rows, column, size.columns},
            part,
            {size, from(a, row, k), from(b, k, column), half, kept}};
  }

  // Or one strip of it, which has no rows if it lies beyond the block.
  Block block_at(Memory memory, int64_t index, int64_t strip = kWhole) const {
    const auto digit = [&index](int64_t base) { return std::exchange(index, index / base) % base; };
    const int64_t inner = digit(sharers_), column = digit(column_blocks_);
    const int64_t row = plan_.shares_b ? inner % row_blocks_ : digit(row_blocks_), part = digit(parts_);
    const int64_t height = strip == kWhole ? plan_.block.rows : plan_.config.strip_rows;
    const int64_t first = row * plan_.block.rows + std::max<int64_t>(strip, 0) * height;
    const int64_t end = std::min({first + height, (row + 1) * plan_.block.rows, problem_.size.rows});
    if (first >= end) return {};
    return block_at(memory, index + inner / row_blocks_, part, first, end - first,
                    column * plan_.block.columns);
  }

  // Calls use(block, the next block's operands) for each block, in parallel.
  template <class Use>
  void for_each_block(Memory memory, const Use& use) const {
    const int64_t blocks = problem_.batches * parts_ * row_blocks_ * column_blocks_;
    if (blocks == 1) return use(block_at(memory, 0, 0, 0, problem_.size.rows, 0), BlockOperands{});
    const int64_t per_task = plan_.blocks_per_task, tasks = ceil_div(blocks, per_task);
    const int64_t threads = thread_count(), strips = ceil_div(plan_.block.rows, plan_.config.strip_rows);
    const bool thread_goes_on = tasks > threads;  // to the next task, as a rule
    const auto run_blocks = [&](int64_t begin, int64_t end, int64_t strip) {
      Block block = block_at(memory, begin, strip);
      for (int64_t index = begin; index < end && block.region.rows > 0; ++index) {
        Block next = strip == kWhole ? Block{} : block_at(memory, index, strip + 1);
        const bool stays = next.region.rows > 0;
        if (!stays && index + 1 < (thread_goes_on ? blocks : end)) next = block_at(memory, index + 1);
        if (memory.run) {
          const std::pair contents{memory.run, index / sharers_};
          block.operands.kept.filled = std::exchange(own_b.contents, contents) == contents;
          next.operands.kept.filled = stays || (index + 1) % sharers_ != 0;
        }
        use(block, next.operands);
        block = next;
      }
    };
    if (!plan_.shares_b || per_task > 1 || threads == 1) {
      return parallel_for(tasks, [&](int64_t task) {
        run_blocks(task * per_task, std::min(blocks, (task + 1) * per_task), kWhole);
      });
    }
    // Each thread's last blocks go a strip at a time, so that the threads finish together.
    const int64_t most = ceil_div(blocks, threads), cut = std::min(kCutBlocks, most);
    const int64_t whole = most - cut, each = whole + cut * strips;
    parallel_for(threads * each, [&](int64_t task) {
      const int64_t thread = task / each, late = task % each - whole;
      const int64_t index = (thread + 1) * blocks / threads - cut + (late < 0 ? late : late / strips);
      if (index >= thread * blocks / threads) run_blocks(index, index + 1, late < 0 ? kWhole : late % strips);
    });
  }

  void run_in_parts(Memory memory) const {
    const int64_t rows = problem_.size.rows, columns = problem_.size.columns;
    const int64_t part_size = scratch_stride(rows * columns);
    float* partials = partial_scratch.reserve<float>(problem_.batches * parts_ * part_size);
    for_each_block(memory, [&](const Block& block, const BlockOperands& next) {
      const Region& region = block.region;
      float* partial = partials + (region.batch * parts_ + block.part) * part_size;
      multiplier_.multiply(block.operands, next,
                           FloatRows{partial + region.row * columns + region.column, columns});
    });
    const int64_t band = round_up(ceil_div(kSummedFloats, parts_ * columns), 16),
                  bands = ceil_div(rows, band);
    parallel_for(problem_.batches * bands, [&](int64_t task) {
      const int64_t batch = task / bands, row = task % bands * band, count = std::min(band, rows - row);
      float* sums = partials + batch * parts_ * part_size + row * columns;
      packs_.add_up(sums, count * columns, parts_, part_size);
      destination_.write_result(memory.slots, {batch, row, count, 0, columns}, {sums, columns});
    });
  }

  std::optional<HalfPartials> half_;
  GemmPlan plan_;
  GemmProblem problem_;
  Operand a_, b_;
  std::optional<Operand> panels_;
  Destination destination_;
  BlockMultiplier multiplier_;
  WeightCache* cache_;
  WeightCache::Layout packed_layout_;
  int64_t parts_, row_blocks_, column_blocks_;
  int64_t sharers_;  // how many blocks in a row take the same part of b
  const PackLoops& packs_ = pack_loops();
};

// A sum of nothing.
class ZeroMatmul final : public Kernel {
 public:
  ZeroMatmul(const KernelSpec& spec, const GemmProblem& problem)
      : problem_(problem), destination_(spec, problem, false) {}

  void run(Slots slots) const override {
    const int64_t rows = problem_.size.rows, columns = problem_.size.columns;
    const int64_t row_blocks = ceil_div(rows, kSide), column_blocks = ceil_div(columns, kSide);
    parallel_for(problem_.batches * row_blocks * column_blocks, [&](int64_t index) {
      const int64_t strip = index / column_blocks;
      const int64_t row = strip % row_blocks * kSide, column = index % column_blocks * kSide;
      const Region region{strip / row_blocks, row, std::min(kSide, rows - row), column,
                          std::min(kSide, columns - column)};
      float zeros[kSide] = {};
      destination_.write_result(slots, region, {zeros, 0});
    });
  }

 private:
  static constexpr int64_t kSide = 256;
  GemmProblem problem_;
  Destination destination_;
};

}  // namespace

std::unique_ptr<Kernel> make_float_matmul(const KernelSpec& spec, const std::optional<HalfPartials>& half) {
  GemmProblem problem = describe(spec.reads[0], spec.reads[1], spec.map ? nullptr : &spec.writes[0]);
  problem.read_only_a = spec.cache_for(0);
  problem.read_only_b = spec.cache_for(1);
  problem.b_is_packed = spec.attributes.contains("panels");
  problem.share = half ? half->share() : 0;
  if (problem.size.depth == 0) return std::make_unique<ZeroMatmul>(spec, problem);
  return std::make_unique<FloatMatmul>(spec, problem, half);
}

}  // namespace popxl
