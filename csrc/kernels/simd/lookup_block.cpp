#include "kernels/simd/lookup_block.h"

#include "kernels/simd/vec.h"
#include "runtime/visit_dtype.h"

namespace popxl::POPXL_ISA {
namespace {

// A negative index converts to a huge one.
template <class T>
void read_indices(int64_t* positions, const char* indices, int64_t stride, int64_t count, uint64_t limit) {
  for (int64_t i = 0; i < count; ++i) {
    const auto index = static_cast<uint64_t>(reinterpret_cast<const T*>(indices)[i * stride]);
    positions[i] = index < limit ? static_cast<int64_t>(index) : kOutOfRange;
  }
}

template <class T>
POPXL_INLINE void add_run(T* target, const T* source, int64_t count) {
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes)
    store(target + done, load(target + done) + load(source + done));
  const int rest = static_cast<int>(count - done);
  if (rest == 0) return;
  store_first(target + done, load_first(target + done, rest) + load_first(source + done, rest), rest);
}

template <class T>
void add_runs(const LookupBlock& block, const LookupStrides& strides) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t position = block.positions[row];
    if (position == kOutOfRange) continue;
    add_run(reinterpret_cast<T*>(block.table) + (row * strides.table_row + position * strides.table_axis),
            reinterpret_cast<const T*>(block.dense) + row * strides.dense_row, block.columns);
  }
}

template <bool kAdjacent>
void add_groups(const GroupedRuns& runs, const LookupStrides& strides) {
  constexpr int64_t kWidth = 256, kAhead = 8, kLineFloats = 16;
  const int64_t step = kAdjacent ? 1 : strides.dense_column, y_step = kAdjacent ? 1 : strides.table_column;
  double totals[kWidth];
  for (int64_t left = 0; left < runs.columns; left += kWidth) {
    const int64_t width = lesser(kWidth, runs.columns - left);
    const auto run_at = [&](int64_t i) {
      return runs.dense + runs.order[i] * strides.dense_row + left * step;
    };
    for (int64_t i = 0; i < runs.rows;) {
      const int64_t position = runs.positions[runs.order[i]];
      float* y = runs.table + position * strides.table_axis + left * y_step;
      for (int64_t j = 0; j < width; ++j) totals[j] = y[j * y_step];
      for (; i < runs.rows && runs.positions[runs.order[i]] == position; ++i) {
        const float *run = run_at(i), *later = run_at(lesser(i + kAhead, runs.rows - 1));
        for (int64_t j = 0; j < width; j += kLineFloats) __builtin_prefetch(later + j * step);
        for (int64_t j = 0; j < width; ++j) totals[j] += run[j * step];
      }
      for (int64_t j = 0; j < width; ++j) y[j * y_step] = static_cast<float>(totals[j]);
    }
  }
}

}  // namespace

AddGroups group_adder() {
  return [](const GroupedRuns& runs, const LookupStrides& strides) {
    const bool adjacent = strides.dense_column == 1 && strides.table_column == 1;
    (adjacent ? add_groups<true> : add_groups<false>)(runs, strides);
  };
}

ReadIndices index_reader(DType dtype) {
  return visit_dtype(dtype, []<class T>(T) -> ReadIndices {
    if constexpr (IsInteger<T>) return read_indices<T>;
    return nullptr;
  });
}

MoveBlock run_adder(DType dtype) {
  return visit_vector_float(dtype, []<class T>(T) -> MoveBlock { return add_runs<T>; });
}

}  // namespace popxl::POPXL_ISA
