// Attention and its gradients, a strip of queries at a time, so that the scores stay in cache.
#include "kernels/attention.h"

#include <cmath>
#include <limits>

#include "kernels/gemm.h"
#include "kernels/matmul.h"
#include "kernels/softmax.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

// A tall strip passes less often over the keys, and a short one follows a mask more closely.
constexpr int64_t kShortStrip = 48, kTallStrip = 96, kManyKeys = 1024;
constexpr int64_t kPairFloats = 4096, kDepthStep = 128;  // so much of a right factor stays in L1 for a strip
constexpr int64_t kGroupElements = 2048;                 // go through all steps between the products together
constexpr int64_t kTaskScores = 4096;
constexpr int64_t kMostSums = 4;               // partial sums of one batch's transposed products
constexpr int64_t kPrefetchedBytes = 1 << 18;  // the most of a matrix that is fetched a batch ahead

Matrix matrix_of(const Operand& operand, Slots slots, int64_t batch) {
  return {batch_data(operand, slots, batch), operand.strides.end()[-2], operand.strides.back(),
          operand.dtype};
}

FloatRows rows_at(FloatRows rows, int64_t row, int64_t column) {
  return {rows.data + row * rows.stride + column, rows.stride};
}

RowsOf for_softmax(FloatRows rows) { return {reinterpret_cast<char*>(rows.data), rows.stride}; }

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const KernelSpec& spec)
      : work_(spec), softmax_(softmax_loops(work_.softmax_dtype)) {
    const int64_t most_rows = work_.gradient_bound > 0 && work_.keys < kManyKeys ? kShortStrip : kTallStrip;
    strip_rows_ = round_up(ceil_div(work_.queries, ceil_div(work_.queries, most_rows)), tiles_.tile_rows);
    strips_ = ceil_div(work_.queries, strip_rows_);
    const bool has_sums = std::ranges::any_of(work_.products, &Attention::Product::transposed);
    parts_ = std::clamp<int64_t>(32 / work_.batches, 1, ceil_div(work_.queries, 2 * kTallStrip));

    if (has_sums) parts_ = std::clamp<int64_t>(16 / work_.batches, 1, std::min(parts_, kMostSums));

    const auto take = [](int64_t& used, int64_t floats) {
      return std::exchange(used, used + round_up(floats, 16));
    };
    for (const Attention::Factor& factor : work_.factors) {
      const int64_t rows = factor.by_queries ? strip_rows_ : rows_of(factor.operand);
      const int64_t columns = columns_of(factor.operand);
      const int64_t width = factor.is_left
                                ? scratch_stride(columns)
                                : std::min<int64_t>(tiles_.panel_width, round_up(columns, tiles_.lanes));
      const int64_t panel_stride = scratch_stride(rows * width);
      packings_.push_back({take(floats_, ceil_div(columns, width) * panel_stride), width, panel_stride});
    }
    for (const Attention::Product& product : work_.products) {
      const int64_t rows = product.transposed ? work_.keys : strip_rows_;
      results_.push_back(take(product.transposed ? sum_floats_ : floats_, rows * result_stride(product)));
    }
    for (int64_t& strip : strip_at_) strip = take(floats_, strip_rows_ * scratch_stride(work_.keys));
    exponentials_ = take(floats_, kSoftmaxScratch);
  }

  void run(Slots slots) const override {
    thread_local Scratch visible_scratch, sum_scratch;
    Columns* visible = nullptr;
    if (work_.scores && work_.gradient_bound > 0) {
      visible = visible_scratch.reserve<Columns>(work_.batches * strips_);
      for_each_task(strips_, [&](int64_t task) {
        const int64_t batch = task / strips_, row = task % strips_ * strip_rows_;
        if (work_.owner_of(batch) != batch) return;
        visible[task] = work_.visible_keys(slots, batch * work_.queries + row, rows_from(row));
      });
    }
    const bool shares_sums = parts_ > 1 && sum_floats_ > 0;
    float* sums = shares_sums ? sum_scratch.reserve<float>(work_.batches * parts_ * sum_floats_) : nullptr;
    for_each_task(parts_, [&](int64_t task) {
      thread_local Scratch scratch;
      float* memory = scratch.reserve<float>(floats_ + (sums ? 0 : sum_floats_));
      Task own{slots, task / parts_, memory, sums ? sums + task * sum_floats_ : memory + floats_};
      run_part(own, task % parts_, visible);
      if (!sums) write_sums(slots, own.batch, own.sums);
    });
    if (!sums) return;
    parallel_for(work_.batches, [&](int64_t batch) {
      packs_.add_up(sums + batch * parts_ * sum_floats_, sum_floats_, parts_, sum_floats_);
      write_sums(slots, batch, sums + batch * parts_ * sum_floats_);
    });
  }

 private:
  // Where a factor's panels lie in a task's memory. A left factor is one panel.
  struct Packing {
    int64_t offset, width, panel_stride;
  };

  struct Task {
    Slots slots;
    int64_t batch;
    float* memory;
    float* sums;                // of the transposed products
    int64_t row = 0, rows = 0;  // of the strip
    Columns keys = {};          // those that it does not skip
    bool has_key_norms = false;
    std::array<double, 8> norms = {};  // of each factor, squared
  };

  // Calls visit(0) to visit(batches * each - 1) on all threads, several at a time if the batches are small.
  template <class Visit>
  void for_each_task(int64_t each, const Visit& visit) const {
    const int64_t count = work_.batches * each, run = ceil_div(kTaskScores, work_.queries * work_.keys);
    parallel_for(ceil_div(count, run), [&](int64_t task) {
      for (int64_t i = task * run; i < std::min(count, (task + 1) * run); ++i) visit(i);
    });
  }

  static int64_t result_stride(const Attention::Product& product) {
    return round_up(columns_of(product.result), kWidestVector);
  }

  int64_t rows_from(int64_t row) const { return std::min(strip_rows_, work_.queries - row); }

  void run_part(Task& task, int64_t part, const Columns* visible) const {
    std::fill_n(task.sums, sum_floats_, 0.0f);
    pack(task, false);
    WorkMeter meter(kPollElements);
    for (int64_t strip = strips_ * part / parts_; strip < strips_ * (part + 1) / parts_; ++strip) {
      task.row = strip * strip_rows_, task.rows = rows_from(task.row);
      pack(task, true);
      choose_keys(task, visible ? visible + work_.owner_of(task.batch) * strips_ + strip : nullptr);
      run_strip(task);
      meter.add(task.rows * work_.keys);
    }
  }

  void pack(const Task& task, bool by_queries) const {
    for (size_t i = 0; i < packings_.size(); ++i) {
      if (work_.factors[i].by_queries != by_queries) continue;
      const Operand& factor = work_.factors[i].operand;
      const auto [offset, width, panel_stride] = packings_[i];
      packs_.read_panels(from(matrix_of(factor, task.slots, task.batch), by_queries ? task.row : 0, 0),
                         by_queries ? task.rows : rows_of(factor), columns_of(factor), task.memory + offset,
                         width, panel_stride);
    }
  }

  Panels panels(const Task& task, size_t factor, int64_t row, int64_t column) const {
    const auto [offset, width, panel_stride] = packings_[factor];
    return {task.memory + offset + column / width * panel_stride + row * width, width, panel_stride};
  }

  FloatRows kept_rows(const Task& task) const {
    const Matrix kept = from(matrix_of(*work_.kept, task.slots, task.batch), task.row, 0);
    return {reinterpret_cast<float*>(kept.data), kept.row_stride};
  }

  void choose_keys(Task& task, const Columns* visible) const {
    Columns found = visible ? *visible : Columns{0, work_.keys};
    if (!work_.scores && work_.gradient_bound > 0) {
      found = {work_.keys, 0};
      const FloatRows kept = kept_rows(task);
      for (int64_t row = task.rows - 1; row >= 0; --row) {
        work_.loops.cover(rows_at(kept, row, 0).data, work_.keys, std::numeric_limits<float>::denorm_min(),
                          found);
      }
    }
    found.begin -= found.begin % tiles_.panel_width;
    task.keys =
        found.size() > 0 && found.size() < work_.keys && may_skip(task) ? found : Columns{0, work_.keys};
  }

  // A zero times an infinity is NaN, and a score can outweigh its mask. The norms rule out both.
  bool may_skip(Task& task) const {
    for (size_t i = 0; i < packings_.size(); ++i) {
      if (work_.factors[i].by_queries || !task.has_key_norms) task.norms[i] = greatest_norm(task, i);
    }
    task.has_key_norms = true;
    const auto is_within = [&](std::optional<size_t> pair, double bound) {
      return !pair || std::sqrt(task.norms[*pair] * task.norms[*pair + 1]) < 0.99 * bound;
    };
    return std::ranges::all_of(task.norms, [](double norm) { return std::isfinite(norm); }) &&
           is_within(work_.scores, Attention::kScoreBound) &&
           is_within(work_.weights_grad, work_.gradient_bound);
  }

  float greatest_norm(const Task& task, size_t index) const {
    const Attention::Factor& factor = work_.factors[index];
    const auto [offset, width, panel_stride] = packings_[index];
    const int64_t rows = factor.by_queries ? task.rows : rows_of(factor.operand);
    const auto loop = factor.is_left ? work_.loops.greatest_row : work_.loops.greatest_column;
    float greatest = 0;
    for (int64_t column = 0, columns = columns_of(factor.operand); column < columns; column += width) {
      const FloatRows panel{task.memory + offset + column / width * panel_stride, width};
      greatest = std::max(greatest, loop(panel, rows, std::min(width, columns - column)));
    }
    return greatest;
  }

  // The strips hold only the task's keys.
  void run_strip(const Task& task) const {
    const auto strip = [&](int i) {
      return FloatRows{task.memory + strip_at_[i], scratch_stride(task.keys.size())};
    };
    const FloatRows scores = strip(0), gradients = strip(1);
    const FloatRows probabilities = work_.kept ? rows_at(kept_rows(task), 0, task.keys.begin) : scores;
    const FloatRows weights = !work_.stages[kWeights]             ? probabilities
                              : work_.weights_grad && !work_.kept ? strip(2)
                                                                  : scores;
    if (work_.scores) multiply_pair(task, *work_.scores, scores);
    if (work_.weights_grad) multiply_pair(task, *work_.weights_grad, gradients);

    const int64_t columns = task.keys.size();
    const int64_t group =
        std::clamp<int64_t>(kGroupElements / round_up(columns, kWidestVector), 1, kMaxGroupRows);
    for (int64_t row = 0; row < task.rows; row += group) {
      const int64_t rows = std::min(group, task.rows - row);
      const auto run_stage = [&](Stage stage, FloatRows source, FloatRows target) {
        work_.run_stage(stage, task.slots, task.batch * work_.queries + task.row + row, rows, task.keys,
                        rows_at(source, row, 0), rows_at(target, row, 0));
      };
      const RowsOf p = for_softmax(rows_at(probabilities, row, 0)),
                   g = for_softmax(rows_at(gradients, row, 0));
      if (work_.scores) {
        run_stage(kScores, scores, scores);
        const RowsOf operands[] = {for_softmax(rows_at(scores, row, 0)), p};
        softmax_.wide_forward(operands, rows, columns, task.memory + exponentials_);
      }
      run_stage(kWeights, probabilities, weights);
      if (!work_.weights_grad) continue;
      run_stage(kWeightsGrad, gradients, gradients);
      const RowsOf operands[] = {p, g, g};
      softmax_.wide_backward(operands, rows, columns, nullptr);
      run_stage(kScoresGrad, gradients, gradients);
    }
    for (int64_t row = 0; work_.scores && work_.kept && row < task.rows; ++row) {
      float* first = rows_at(probabilities, row, 0).data;
      std::fill(first - task.keys.begin, first, 0.0f);
      std::fill_n(first + columns, work_.keys - task.keys.end, 0.0f);
    }
    for (size_t i = 0; i < work_.products.size(); ++i) {
      multiply_strip(task, i, work_.products[i].of_gradient ? gradients : weights);
    }
  }

  // Adds the next strip's rows of an operand, or this strip's share of the next batch's keys.
  void fetch_ahead(Prefetches& list, const Task& task, const Operand& operand, bool by_queries) const {
    const int64_t end = task.row + task.rows, batch = task.batch + (!by_queries || end == work_.queries);
    if (batch == work_.batches) return;
    Matrix matrix = matrix_of(operand, task.slots, batch);
    int64_t runs = rows_of(operand), length = columns_of(operand);
    if (by_queries) return add_prefetch(list, from(matrix, end % runs, 0), rows_from(end % runs), length);
    if (parts_ > 1 || runs * length * element_size(matrix) > kPrefetchedBytes) return;
    if (matrix.column_stride != 1) matrix = transposed(matrix), std::swap(runs, length);
    const int64_t first = runs * task.row / work_.queries;
    add_prefetch(list, from(matrix, first, 0), runs * end / work_.queries - first, length);
  }

  void multiply_pair(const Task& task, size_t pair, FloatRows target) const {
    const int64_t depth = columns_of(work_.factors[pair].operand);
    const int64_t step = round_up(ceil_div(kPairFloats, depth), tiles_.panel_width);
    const Matrix a = as_matrix({task.memory + packings_[pair].offset, packings_[pair].width});
    Prefetches ahead;
    for (size_t i : {pair, pair + 1}) fetch_ahead(ahead, task, work_.factors[i].operand, i == pair);
    if (work_.kept) fetch_ahead(ahead, task, *work_.kept, true);
    for (int64_t done = 0; done < task.keys.size(); done += step) {
      tiles_.multiply({task.rows, depth, std::min(step, task.keys.size() - done)}, a,
                      panels(task, pair + 1, 0, task.keys.begin + done), rows_at(target, 0, done), false,
                      done > 0 ? Prefetches() : ahead, {});
    }
  }

  void multiply_strip(const Task& task, size_t index, FloatRows strip) const {
    const Attention::Product& product = work_.products[index];
    const int64_t width = columns_of(product.result), keys = task.keys.size();
    const FloatRows result{(product.transposed ? task.sums : task.memory) + results_[index],
                           result_stride(product)};
    Prefetches ahead;
    fetch_ahead(ahead, task, work_.factors[product.factor].operand, product.transposed);
    fetch_ahead(ahead, task, product.result, !product.transposed);
    if (product.transposed) {
      return tiles_.multiply({keys, task.rows, width}, transposed(as_matrix(strip)),
                             panels(task, product.factor, 0, 0), rows_at(result, task.keys.begin, 0), true,
                             ahead, {});
    }
    const Matrix target = from(matrix_of(product.result, task.slots, task.batch), task.row, 0);
    const bool is_direct = target.dtype == DType::Float32 && target.column_stride == 1;
    const FloatRows c =
        is_direct ? FloatRows{reinterpret_cast<float*>(target.data), target.row_stride} : result;
    const int64_t step = ceil_div(keys, ceil_div(keys, kDepthStep));
    for (int64_t done = 0; done < keys; done += step) {
      tiles_.multiply({task.rows, std::min(step, keys - done), width}, as_matrix(rows_at(strip, 0, done)),
                      panels(task, product.factor, task.keys.begin + done, 0), c, done > 0,
                      done > 0 ? Prefetches() : ahead, {});
    }
    if (!is_direct) packs_.write(result, task.rows, width, target);
  }

  void write_sums(Slots slots, int64_t batch, float* sums) const {
    for (size_t i = 0; i < work_.products.size(); ++i) {
      const Attention::Product& product = work_.products[i];
      if (!product.transposed) continue;
      packs_.write({sums + results_[i], result_stride(product)}, work_.keys, columns_of(product.result),
                   matrix_of(product.result, slots, batch));
    }
  }

  Attention work_;
  SoftmaxLoops softmax_;
  const TileLoops& tiles_ = tile_loops();
  const PackLoops& packs_ = pack_loops();
  int64_t strip_rows_, strips_;
  int64_t parts_;  // tasks for each batch. The shapes alone decide, since each has sums of its own
  // Offsets in a task's memory, or for transposed products in its sums.
  std::vector<Packing> packings_;
  Dims results_;
  std::array<int64_t, 3> strip_at_;
  int64_t exponentials_;
  int64_t floats_ = 0, sum_floats_ = 0;
};

const KernelRegistration registration("attention", construct<AttentionKernel>);

}  // namespace
}  // namespace popxl
