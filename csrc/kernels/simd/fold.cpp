#include "kernels/simd/fold.h"

#include "kernels/simd/vec.h"

namespace popxl::POPXL_ISA {
namespace {

// Independent vectors in flight, which hides the latency of combining.
constexpr int kChains = 4;

// Rows that are streamed at once: few enough for the prefetcher and for the ways of one cache set.
constexpr int kRowGroup = 8;

struct Add {
  static constexpr float kIdentity = 0;
  POPXL_INLINE Floats operator()(Floats a, Floats b) const { return a + b; }
};

// A NaN in `a` loses no comparison, and one in `b` sets every bit, which is a NaN too.
template <bool kGreatest>
struct Extreme {
  static constexpr float kIdentity = kGreatest ? -__builtin_inff() : __builtin_inff();
  POPXL_INLINE Floats operator()(Floats a, Floats b) const {
    return (Floats)((Ints)((kGreatest ? b > a : b < a) ? b : a) | (b != b));
  }
};

// Folds a row into the lanes of one vector.
template <class T, class Op>
POPXL_INLINE Floats fold_row(const T* x, int64_t length) {
  const Op op;
  const Floats identity = splat(Op::kIdentity);
  Floats total = identity;
  int64_t done = 0;
  if (length >= kChains * kLanes) {
    Floats chains[kChains];
    for (int i = 0; i < kChains; ++i) chains[i] = load(x + i * kLanes);
    for (done = kChains * kLanes; done + kChains * kLanes <= length; done += kChains * kLanes) {
      for (int i = 0; i < kChains; ++i) chains[i] = op(chains[i], load(x + done + i * kLanes));
    }
    total = op(op(chains[0], chains[1]), op(chains[2], chains[3]));
  }
  for (; done + kLanes <= length; done += kLanes) total = op(total, load(x + done));
  const int rest = static_cast<int>(length - done);
  if (rest == 0) return total;
  if (done == 0) return lane_numbers() < rest ? load_first(x, rest) : identity;
  return op(total, lane_numbers() >= kLanes - rest ? load(x + length - kLanes) : identity);
}

// Lanes whose number has the `Distance` bit fold two lanes of b, and the others two lanes of a.
template <int Distance, class Op>
POPXL_INLINE Floats fold_pair(Floats a, Floats b) {
  const Ints from_b = (lane_numbers() & Distance) != 0;
  return Op{}(from_b ? b : a, swap_lanes(from_b ? a : b, Distance));
}

// Lane i of the result folds all lanes of rows[i], as fold_lanes would, for a fraction of the shuffles.
template <class Op, int Distance = kLanes / 2>
POPXL_INLINE Floats fold_square(Floats* rows) {
  if constexpr (Distance == 0) {
    return rows[0];
  } else {
    for (int i = 0; i < Distance; ++i) rows[i] = fold_pair<Distance, Op>(rows[i], rows[i + Distance]);
    return fold_square<Op, Distance / 2>(rows);
  }
}

template <class T, class Op>
void fold_rows(void* totals_memory, const void* x_memory, const FoldShape& shape) {
  float* totals = static_cast<float*>(totals_memory);
  const T* x = static_cast<const T*>(x_memory);
  const auto [count, stride, length, step] = shape;
  const Op op;
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    Floats rows[kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) rows[i] = fold_row<T, Op>(x + (done + i) * stride, length);
    store(totals + done, op(load(totals + done), fold_square<Op>(rows)));
  }
  for (; done < count; ++done) {
    const float row = fold_lanes(fold_row<T, Op>(x + done * stride, length), op);
    totals[done] = op(splat(totals[done]), splat(row))[0];
  }
}

template <int Vectors, class T, class Op>
POPXL_INLINE void fold_strip(float* totals, const T* x, int64_t rows, int64_t step) {
  Floats chains[Vectors];
  for (int i = 0; i < Vectors; ++i) chains[i] = load(totals + i * kLanes);
  for (int64_t row = 0; row < rows; ++row) {
    for (int i = 0; i < Vectors; ++i) chains[i] = Op{}(chains[i], load(x + row * step + i * kLanes));
  }
  for (int i = 0; i < Vectors; ++i) store(totals + i * kLanes, chains[i]);
}

template <class T, class Op>
POPXL_INLINE void fold_narrow_strip(float* totals, const T* x, int64_t rows, int64_t step, int width) {
  Floats chain = load_first(totals, width);
  for (int64_t row = 0; row < rows; ++row) chain = Op{}(chain, load_first(x + row * step, width));
  for (int lane = 0; lane < width; ++lane) totals[lane] = chain[lane];
}

template <class T, class Op>
void fold_columns(void* totals_memory, const void* x_memory, const FoldShape& shape) {
  float* totals = static_cast<float*>(totals_memory);
  const int64_t width = shape.totals, length = shape.length, step = shape.step;
  const int64_t group = width <= kChains * kLanes ? length : kRowGroup;
  for (int64_t first = 0; first < length; first += group) {
    const T* x = static_cast<const T*>(x_memory) + first * step;
    const int64_t rows = length - first < group ? length - first : group;
    int64_t done = 0;
    for (; done + kChains * kLanes <= width; done += kChains * kLanes) {
      fold_strip<kChains, T, Op>(totals + done, x + done, rows, step);
    }
    for (; done + kLanes <= width; done += kLanes) fold_strip<1, T, Op>(totals + done, x + done, rows, step);
    if (done < width) fold_narrow_strip<T, Op>(totals + done, x + done, rows, step, width - done);
  }
}

template <class T, class Op>
constexpr Folds kFolds{fold_rows<T, Op>, fold_columns<T, Op>};

}  // namespace

VectorFolds vector_folds(DType dtype) {
  return visit_vector_float(dtype, []<class T>(T) {
    return VectorFolds{kFolds<T, Add>, kFolds<T, Extreme<true>>, kFolds<T, Extreme<false>>};
  });
}

}  // namespace popxl::POPXL_ISA
