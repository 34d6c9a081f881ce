#include "kernels/softmax.h"

#include "kernels/strided.h"
#include "runtime/cancellation.h"
#include "runtime/kernel.h"
#include "runtime/require.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kGroupElements = 2048, kTaskElements = 16384;

// N counts the operands, of which the last is written.
template <size_t N>
class SoftmaxKernel final : public Kernel {
 public:
  SoftmaxKernel(const std::vector<const Operand*>& operands, SoftmaxLoop loop) : loop_(loop) {
    for (size_t i = 0; i < N; ++i) operands_[i] = *operands[i];
    Axes axes = axes_of(operands);
    columns_ = take_last_axis(axes, N).extent;
    axes = merge_axes(axes);
    rows_ = take_last_axis(axes, N);
    planes_ = Walk<N>(axes);
    if (operands[0]->elements() == 0) return;

    element_size_ = size_of(operands[0]->dtype);
    const int64_t padded_columns = round_up(columns_, kWidestVector);
    group_rows_ = std::clamp<int64_t>(kGroupElements / padded_columns, 1, kMaxGroupRows);
    const int64_t rows = planes_.size() * rows_.extent;
    task_rows_ = ceil_div(rows, std::max<int64_t>(rows / ceil_div(kTaskElements, padded_columns), 1));
    tasks_ = ceil_div(rows, task_rows_);
  }

  void run(Slots slots) const override {
    if (columns_ >= kPollElements) poll_cancellation();  // a single row is one task, however long
    parallel_for(tasks_, [&](int64_t task) {
      run_rows(slots, task * task_rows_, std::min((task + 1) * task_rows_, planes_.size() * rows_.extent));
    });
  }

 private:
  void run_rows(Slots slots, int64_t begin, int64_t end) const {
    thread_local Scratch scratch;
    float* exponentials = scratch.reserve<float>(kSoftmaxScratch);
    while (begin < end) {
      const auto offsets = planes_.at(begin / rows_.extent);
      const int64_t row = begin % rows_.extent;
      const int64_t rows = std::min({group_rows_, rows_.extent - row, end - begin});
      RowsOf group[N];
      for (size_t i = 0; i < N; ++i) {
        const int64_t stride = rows_.strides[i];
        group[i] = {operands_[i].data(slots) + (offsets[i] + row * stride) * element_size_, stride};
      }
      loop_(group, rows, columns_, exponentials);
      begin += rows;
    }
  }

  std::array<Operand, N> operands_;
  SoftmaxLoop loop_;
  Walk<N> planes_;
  Axis rows_;
  int64_t columns_;
  int64_t element_size_ = 0;
  int64_t group_rows_ = 0;
  int64_t task_rows_ = 0;
  int64_t tasks_ = 0;
};

template <size_t kReads, SoftmaxLoop SoftmaxLoops::* kLoop>
std::unique_ptr<Kernel> make(const KernelSpec& spec) {
  require(spec.reads.size() == kReads && spec.writes.size() == 1 && !spec.map, "wrong number of operands");
  const Operand& output = spec.writes[0];
  require_vector_float(output.dtype);
  require(output.rank() >= 1, "expected at least one axis");
  std::vector<const Operand*> operands;
  for (const Operand& operand : spec.reads) operands.push_back(&operand);
  operands.push_back(&output);
  for (const Operand* operand : operands) {
    require(operand->dtype == output.dtype && operand->shape == output.shape,
            "operands must have one dtype and shape");
    require(operand->strides.back() == 1 || output.shape.back() == 1 || output.elements() == 0,
            "the last axis must have unit stride");
  }
  return std::make_unique<SoftmaxKernel<kReads + 1>>(operands, softmax_loops(output.dtype).*kLoop);
}

const KernelRegistration forward("softmax", make<1, &SoftmaxLoops::forward>);
const KernelRegistration backward("softmax_grad", make<2, &SoftmaxLoops::backward>);

}  // namespace
}  // namespace popxl
