#include "kernels/row_norm.h"

#include "kernels/strided.h"
#include "runtime/cancellation.h"
#include "runtime/kernel.h"
#include "runtime/require.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kTaskElements = 16384;

// A task that sums parameter gradients has sums of its own to clear and merge, so such tasks are fewer.
constexpr int64_t kMinSummedRows = 8, kMaxSummingTasks = 64;

// The first `matrices` operands have x's shape, and any others are vectors along its rows.
void check_operands(const std::vector<Operand>& operands, size_t matrices, const Operand& x) {
  for (size_t i = 0; i < operands.size(); ++i) {
    require(operands[i].dtype == x.dtype, "operands must have one dtype");
    require(operands[i].shape == (i < matrices ? x.shape : Dims{x.shape[1]}),
            "an operand must have x's shape, and a parameter that of its rows");
    require(operands[i].contiguous(), "operands must be contiguous");
  }
}

// Cuts the rows into tasks, by their shape alone.
class RowTasks : public Kernel {
 protected:
  RowTasks(const KernelSpec& spec, size_t matrices_read) : reads_(spec.reads), writes_(spec.writes) {
    const Operand& x = reads_[0];
    require(!spec.map, "it takes no map");
    require_vector_float(x.dtype);
    require(x.rank() == 2, "x must be a matrix");
    check_operands(reads_, matrices_read, x);
    check_operands(writes_, 1, x);
    loops_ = row_norm_loops(x.dtype);
    eps_ = static_cast<float>(spec.attribute<double>("eps"));
    centred_ = spec.attribute<int64_t>("centred") != 0;
    weight_ = matrices_read;
    if (x.elements() == 0) return;

    rows_ = x.shape[0];
    int64_t tasks = rows_ / ceil_div(kTaskElements, columns());
    if (writes_.size() > 1) tasks = std::min({tasks, rows_ / kMinSummedRows, kMaxSummingTasks});
    task_rows_ = ceil_div(rows_, std::max<int64_t>(tasks, 1));
    tasks_ = ceil_div(rows_, task_rows_);
  }

  int64_t columns() const { return reads_[0].shape[1]; }

  template <class Task>
  void for_each_task(const Task& task) const {
    if (task_rows_ * columns() >= kPollElements) poll_cancellation();  // a few long rows may be a single task
    parallel_for(tasks_, task);
  }

  char* first_row(const Operand& matrix, Slots slots, int64_t task) const {
    return matrix.data(slots) + task * task_rows_ * columns() * size_of(matrix.dtype);
  }

  const char* parameter(size_t index, Slots slots) const {
    return index < reads_.size() ? reads_[index].data(slots) : nullptr;
  }

  NormRows rows_of(Slots slots, int64_t task) const {
    const int64_t rows = std::min(task_rows_, rows_ - task * task_rows_);
    return {rows, columns(), eps_, centred_, first_row(reads_[0], slots, task), parameter(weight_, slots)};
  }

  std::vector<Operand> reads_;
  std::vector<Operand> writes_;
  RowNormLoops loops_;
  int64_t tasks_ = 0;

 private:
  float eps_;
  bool centred_;
  size_t weight_;  // its position among the reads
  int64_t rows_ = 0;
  int64_t task_rows_ = 0;
};

class RowNorm final : public RowTasks {
 public:
  explicit RowNorm(const KernelSpec& spec) : RowTasks(spec, 1) {}

  void run(Slots slots) const override {
    for_each_task([&](int64_t task) {
      loops_.forward(rows_of(slots, task), parameter(2, slots), first_row(writes_[0], slots, task));
    });
  }
};

class RowNormGrad final : public RowTasks {
 public:
  explicit RowNormGrad(const KernelSpec& spec) : RowTasks(spec, 2) {
    if (writes_.size() > 1) pitch_ = round_up(columns(), kWidestVector);
  }

  void run(Slots slots) const override {
    thread_local Scratch scratch;
    float* const sums = scratch.reserve<float>(tasks_ * 2 * pitch_);
    for_each_task([&](int64_t task) {
      float* const own = sums + task * 2 * pitch_;
      std::fill_n(own, 2 * pitch_, 0.0f);
      loops_.backward(rows_of(slots, task), first_row(reads_[1], slots, task),
                      first_row(writes_[0], slots, task), own, own + pitch_);
    });
    for (size_t i = 1; i < writes_.size(); ++i) {
      const float* first = tasks_ ? sums + (i - 1) * pitch_ : nullptr;
      loops_.add_up(first, tasks_, 2 * pitch_, columns(), writes_[i].data(slots));
    }
  }

 private:
  int64_t pitch_ = 0;
};

const KernelRegistration forward("row_norm", [](const KernelSpec& spec) -> std::unique_ptr<Kernel> {
  require(!spec.reads.empty() && spec.reads.size() <= 3 && spec.writes.size() == 1,
          "wrong number of operands");
  return std::make_unique<RowNorm>(spec);
});

const KernelRegistration backward("row_norm_grad", [](const KernelSpec& spec) -> std::unique_ptr<Kernel> {
  const size_t reads = spec.reads.size(), writes = spec.writes.size();
  require((reads == 2 && writes == 1) || (reads == 3 && (writes == 2 || writes == 3)),
          "wrong number of operands");
  return std::make_unique<RowNormGrad>(spec);
});

}  // namespace
}  // namespace popxl
