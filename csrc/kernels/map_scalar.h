// The loop around a function of single elements, for what has no vector loop.
#pragma once

#include <utility>

#include "kernels/map_loop.h"

namespace popxl {

template <class T>
T* row_of(const Place& place, int64_t row) {
  return reinterpret_cast<T*>(place.address + row * place.row_stride);
}

// A bitcast moves nothing, so the loops on either side of it see one place as two types. They are separate
// functions that are called through pointers, which keeps the compiler from reordering their accesses.
template <class Function, class... Args>
void scalar_loop(const Place* places, const PlaceIndices& indices, Extent extent) {
  using Result = decltype(Function{}(Args{}...));
  for (int64_t row = 0; row < extent.rows; ++row) {
    Result* target = row_of<Result>(places[indices.target], row);
    const auto run_row = [&](const Args*... args) {
#if !defined(__clang__)
#pragma GCC ivdep
#endif
      for (int64_t i = 0; i < extent.columns; ++i) target[i] = Function{}(args[i]...);
    };
    [&]<size_t... I>(std::index_sequence<I...>) {
      run_row(row_of<const Args>(places[indices.args[I]], row)...);
    }(std::index_sequence_for<Args...>{});
  }
}

}  // namespace popxl
