// The packed-weight cache: rearranged copies of read-only weights, valid until the host writes them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "runtime/dtype.h"

namespace popxl {

// A copy never changes a result: without one, a kernel rearranges the weights in the same way as it goes.
class WeightCache {
 public:
  // All that decides a copy's contents, other than the memory. Kernels that agree on it share the copy.
  struct Layout {
    enum class Form { Panels, Filters, FiltersByTap, Winograd } form;
    DType dtype;
    std::vector<int64_t> numbers;
    int64_t floats;

    // Before version 17, libc++ has no <=> for vectors.
    bool operator<(const Layout& other) const {
      return std::tie(form, dtype, numbers, floats) <
             std::tie(other.form, other.dtype, other.numbers, other.floats);
    }
  };

  WeightCache() = default;
  WeightCache(const WeightCache&) = delete;
  ~WeightCache();

  // The copy of the weights that start at `source`. It is null the first time, so that weights which are used
  // once cost no memory, and also once the copies of all caches would take a quarter of the machine's.
  const float* find(const char* source, const Layout& layout, const std::function<void(float*)>& fill);

  // Drops the copies of the weights that start in a range. No kernel may be running.
  void forget(const char* begin, const char* end);

 private:
  struct Copy {
    struct alignas(64) Line {
      float values[16];
    };
    std::unique_ptr<Line[]> memory;
    const float* values = nullptr;
  };
  using Copies = std::map<const char*, std::map<Layout, Copy>>;

  void erase(Copies::iterator first, Copies::iterator last);

  std::mutex mutex_;
  Copies copies_;
};

}  // namespace popxl
