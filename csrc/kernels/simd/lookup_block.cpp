#include "kernels/simd/lookup_block.h"

#include "kernels/simd/row_parts.h"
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
[[gnu::flatten]] void add_runs(const LookupBlock& block, const LookupStrides& strides) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t position = block.positions[row];
    if (position == kOutOfRange) continue;
    T* target = reinterpret_cast<T*>(block.table) + (row * strides.table_row + position * strides.table_axis);
    const T* source = reinterpret_cast<const T*>(block.dense) + row * strides.dense_row;
    for_each_part(0, block.columns,
                  [=](auto part) { part.write(target, part.read(target, 0) + part.read(source, 0)); });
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
