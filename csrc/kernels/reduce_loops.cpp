#include "kernels/reduce_loops.h"

#include <algorithm>

#include "kernels/combine.h"
#include "runtime/require.h"

namespace popxl {
namespace {

template <class C, class Op>
void start(void* totals, int64_t count) {
  std::fill_n(static_cast<C*>(totals), count, Op::template identity<C>());
}

template <class T>
void finish(void* y, int64_t stride, const void* totals, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    static_cast<T*>(y)[i * stride] = static_cast<T>(static_cast<const Compute<T>*>(totals)[i]);
  }
}

// The compiler may not reorder floating-point arithmetic, so those rows are split into chains here.
template <class T, class Op, class C = Compute<T>>
C fold_row(const T* x, int64_t length, int64_t step) {
  C total = Op::template identity<C>();
  int64_t done = 0;
  if constexpr (!IsInteger<C>) {
    constexpr int kChains = 8;
    C chains[kChains];
    std::fill_n(chains, kChains, total);
    for (; done + kChains <= length; done += kChains) {
      for (int i = 0; i < kChains; ++i)
        chains[i] = Op::apply(chains[i], static_cast<C>(x[(done + i) * step]));
    }
    for (int half = kChains / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) chains[i] = Op::apply(chains[i], chains[i + half]);
    }
    total = chains[0];
  }
  for (; done < length; ++done) total = Op::apply(total, static_cast<C>(x[done * step]));
  return total;
}

template <class T, class Op>
void fold_rows(void* totals_memory, const void* x, const FoldShape& shape) {
  auto* totals = static_cast<Compute<T>*>(totals_memory);
  const auto [count, stride, length, step] = shape;
  for (int64_t i = 0; i < count; ++i) {
    totals[i] = Op::apply(totals[i], fold_row<T, Op>(static_cast<const T*>(x) + i * stride, length, step));
  }
}

template <class T, class Op>
void fold_columns(void* totals_memory, const void* x, const FoldShape& shape) {
  auto* __restrict totals = static_cast<Compute<T>*>(totals_memory);
  const auto [count, stride, length, step] = shape;
  if (count == 1) {  // keeps the total in a register
    Compute<T> total = *totals;
    for (int64_t j = 0; j < length; ++j)
      total = Op::apply(total, static_cast<Compute<T>>(static_cast<const T*>(x)[j * step]));
    *totals = total;
    return;
  }
  for (int64_t j = 0; j < length; ++j) {
    const T* __restrict row = static_cast<const T*>(x) + j * step;
    for (int64_t i = 0; i < count; ++i) {
      totals[i] = Op::apply(totals[i], static_cast<Compute<T>>(row[i * stride]));
    }
  }
}

template <class Op>
ReduceLoops loops_for(DType dtype, Folds VectorFolds::* vector) {
  const Folds folds = vector && is_in(dtype, kVectorFloat) ? vector_folds(dtype).*vector : Folds{};
  return visit_accepted<Op>(dtype, [&]<class T>(T) {
    return ReduceLoops{start<Compute<T>, Op>, {fold_rows<T, Op>, fold_columns<T, Op>}, folds, finish<T>};
  });
}

}  // namespace

ReduceLoops reduce_loops(const std::string& op, DType dtype) {
  if (op == "sum") return loops_for<Sum>(dtype, &VectorFolds::sum);
  if (op == "max") return loops_for<Max>(dtype, &VectorFolds::max);
  if (op == "min") return loops_for<Min>(dtype, &VectorFolds::min);
  require(op == "prod", "op must be sum, prod, max or min");
  return loops_for<Product>(dtype, nullptr);
}

}  // namespace popxl
