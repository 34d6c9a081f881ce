// The `arg_reduce` kernel.
#include "kernels/combine.h"
#include "kernels/last_axis.h"
#include "kernels/reduce_loops.h"

namespace popxl {
namespace {

// A long row is reduced to the extremes of its blocks, a batch at a time. Only the best block is searched.
constexpr int64_t kBlock = 128;
constexpr int64_t kBatch = 256;

// The first extreme, or the first NaN, among the values offered so far.
template <class C, class Op>
struct Best {
  C value = Op::template identity<C>();
  int64_t position = 0;

  // Offers values numbered from `first`. False at a NaN, which ends the search.
  template <class T>
  bool offer(const T* x, int64_t step, int64_t count, int64_t first) {
    for (int64_t i = 0; i < count; ++i) {
      const C candidate = static_cast<C>(x[i * step]);
      if (candidate != candidate) {
        position = first + i;
        return false;
      }
      position = Op::is_better(candidate, value) ? first + i : position;
      value = Op::is_better(candidate, value) ? candidate : value;
    }
    return true;
  }
};

template <class T, class Op>
int64_t best_block(const T* x, int64_t length, int64_t step, Fold fold_rows) {
  using C = Compute<T>;
  Best<C, Op> best;
  for (int64_t begin = 0; begin < length; begin += kBatch * kBlock) {
    if (begin > 0 && begin % kPollElements == 0) poll_cancellation();
    const int64_t count = std::min(length - begin, kBatch * kBlock);
    const int64_t whole = count / kBlock, rest = count % kBlock, blocks = ceil_div(count, kBlock);
    C extremes[kBatch];
    std::fill_n(extremes, blocks, Op::template identity<C>());
    fold_rows(extremes, x + begin * step, {whole, kBlock * step, kBlock, step});
    if (rest > 0) fold_rows(extremes + whole, x + (begin + whole * kBlock) * step, {1, 0, rest, step});
    if (!best.offer(extremes, 1, blocks, begin / kBlock)) break;
  }
  return best.position;
}

template <class T, class Op>
void search_rows(const RowPairs::Group& group, const RowPairs::Shape& shape, Fold fold_rows) {
  const int64_t length = shape.x_length, step = shape.x_step;
  for (int64_t row = 0; row < group.rows; ++row) {
    const T* x = reinterpret_cast<const T*>(group.x) + row * shape.x_pitch;
    const int64_t first = length <= kBlock ? 0 : best_block<T, Op>(x, length, step, fold_rows) * kBlock;
    Best<Compute<T>, Op> best{.position = first};
    best.offer(x + first * step, step, std::min(length - first, kBlock), first);
    reinterpret_cast<int32_t*>(group.y)[row * shape.y_pitch] = static_cast<int32_t>(best.position);
  }
}

using SearchRows = void (*)(const RowPairs::Group&, const RowPairs::Shape&, Fold);

template <class Op>
SearchRows search_for(DType dtype) {
  return visit_accepted<Op>(dtype, []<class T>(T) -> SearchRows { return search_rows<T, Op>; });
}

class ArgReduce : public Kernel {
 public:
  explicit ArgReduce(const KernelSpec& spec) : rows_(spec, 1) {
    rows_.require_positions();
    require(rows_.shape().y_length == 1, "y must have size 1 on the last axis");
    require(rows_.shape().x_length > 0 || spec.writes[0].elements() == 0, "an empty row has no extreme");
    const std::string& op = spec.attribute<std::string>("op");
    require(op == "max" || op == "min", "op must be max or min");
    search_ = op == "max" ? search_for<Max>(rows_.x_dtype()) : search_for<Min>(rows_.x_dtype());
    const ReduceLoops loops = reduce_loops(op, rows_.x_dtype());
    fold_rows_ = loops.vector.rows && rows_.shape().x_step == 1 ? loops.vector.rows : loops.strided.rows;
  }

  void run(Slots slots) const override {
    rows_.for_each(slots,
                   [this](const RowPairs::Group& group) { search_(group, rows_.shape(), fold_rows_); });
  }

 private:
  RowPairs rows_;
  SearchRows search_;
  Fold fold_rows_;
};

const KernelRegistration registration("arg_reduce", construct<ArgReduce>);

}  // namespace
}  // namespace popxl
