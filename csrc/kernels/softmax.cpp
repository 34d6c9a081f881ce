#include "kernels/softmax.h"

#include "kernels/map.h"
#include "runtime/cancellation.h"
#include "runtime/kernel.h"
#include "runtime/require.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kGroupElements = 2048, kTaskElements = 16384;

// N counts the operands, with those written last. With an epilogue there is only the one that is read.
template <size_t N>
class SoftmaxKernel final : public Kernel {
 public:
  SoftmaxKernel(const std::vector<const Operand*>& operands, SoftmaxLoop loop,
                const std::optional<MapSpec>& epilogue = {})
      : loop_(loop) {
    if (epilogue) epilogue_.emplace(*epilogue);
    for (size_t i = 0; i < N; ++i) operands_[i] = *operands[i];
    Axes axes = axes_of(operands);
    columns_ = take_last_axis(axes, N).extent;
    axes = merge_axes(axes);
    rows_ = take_last_axis(axes, N);
    planes_ = Walk<N>(axes);
    if (operands[0]->elements() == 0) return;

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
    float* exponentials = scratch.reserve<float>(kSoftmaxScratch + (epilogue_ ? group_rows_ * columns_ : 0));
    float* block = exponentials + kSoftmaxScratch;
    while (begin < end) {
      const auto offsets = planes_.at(begin / rows_.extent);
      const int64_t row = begin % rows_.extent;
      const int64_t rows = std::min({group_rows_, rows_.extent - row, end - begin});
      RowsOf group[N + 1];
      group[N] = {reinterpret_cast<char*>(block), columns_};
      for (size_t i = 0; i < N; ++i) {
        const int64_t stride = rows_.strides[i];
        group[i] = {operands_[i].data(slots) + (offsets[i] + row * stride) * size_of(operands_[i].dtype),
                    stride};
      }
      loop_(group, rows, columns_, exponentials);
      if (epilogue_) epilogue_->run(slots, begin, rows, 0, columns_, {block, columns_});
      begin += rows;
    }
  }

  std::array<Operand, N> operands_;
  SoftmaxLoop loop_;
  std::optional<BlockMap> epilogue_;
  Walk<N> planes_;
  Axis rows_;
  int64_t columns_;
  int64_t group_rows_ = 0;
  int64_t task_rows_ = 0;
  int64_t tasks_ = 0;
};

void require_rows(const Operand& operand) {
  require_vector_float(operand.dtype);
  require(operand.rank() >= 1, "expected at least one axis");
  require(operand.strides.back() == 1 || operand.shape.back() == 1 || operand.elements() == 0,
          "the last axis must have unit stride");
}

template <size_t kReads, SoftmaxLoop SoftmaxLoops::* kLoop>
std::unique_ptr<Kernel> make(const KernelSpec& spec) {
  require(spec.reads.size() == kReads && spec.writes.size() == 1 && !spec.map, "wrong number of operands");
  const Operand& output = spec.writes[0];
  std::vector<const Operand*> operands;
  for (const Operand& operand : spec.reads) operands.push_back(&operand);
  operands.push_back(&output);
  require_rows(output);
  for (const Operand* operand : operands) {
    require(operand->dtype == output.dtype && operand->shape == output.shape,
            "operands must have one dtype and shape");
    require_rows(*operand);
  }
  return std::make_unique<SoftmaxKernel<kReads + 1>>(operands, softmax_loops(output.dtype).*kLoop);
}

std::unique_ptr<Kernel> make_forward(const KernelSpec& spec) {
  if (!spec.map) return make<1, &SoftmaxLoops::forward>(spec);
  require(spec.reads.size() == 1 && spec.writes.empty(), "wrong number of operands");
  const Operand& x = spec.reads[0];
  require_rows(x);
  require(!spec.map->inputs.empty() && spec.map->inputs[0].shape == x.shape,
          "the epilogue has another shape");
  return std::make_unique<SoftmaxKernel<1>>(std::vector{&x}, softmax_loops(x.dtype).to_float32, spec.map);
}

std::unique_ptr<Kernel> make_exp_sums(const KernelSpec& spec) {
  require(spec.reads.size() == 1 && spec.writes.size() == 2 && !spec.map, "wrong number of operands");
  const Operand& x = spec.reads[0];
  require_rows(x);
  require(x.shape.back() > 0, "the rows must have elements");
  Dims shape = x.shape;
  shape.back() = 1;
  for (const Operand& result : spec.writes) {
    require(result.dtype == DType::Float32 && result.shape == shape && has_distinct_elements(result),
            "a result has a float32 for each row");
  }
  return std::make_unique<SoftmaxKernel<3>>(std::vector{&x, &spec.writes[0], &spec.writes[1]},
                                            softmax_loops(x.dtype).exp_sums);
}

const KernelRegistration forward("softmax", make_forward);
const KernelRegistration backward("softmax_grad", make<2, &SoftmaxLoops::backward>);
const KernelRegistration sums("exp_sums", make_exp_sums);

}  // namespace
}  // namespace popxl
