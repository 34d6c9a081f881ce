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

}  // namespace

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
