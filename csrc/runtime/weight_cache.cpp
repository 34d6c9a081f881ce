#include "runtime/weight_cache.h"

#include <unistd.h>

#include <atomic>

namespace popxl {
namespace {

std::atomic<int64_t>& spare_floats() {
  static std::atomic<int64_t> spare = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 4 / sizeof(float);
  return spare;
}

}  // namespace

WeightCache::~WeightCache() { erase(copies_.begin(), copies_.end()); }

const float* WeightCache::find(const char* source, const Layout& layout,
                               const std::function<void(float*)>& fill) {
  const std::lock_guard lock(mutex_);
  const auto [place, is_new] = copies_[source].try_emplace(layout);
  Copy& copy = place->second;
  if (is_new || copy.values || layout.floats > spare_floats()) return copy.values;
  float* values = copy.memory.reserve<float>(layout.floats);
  fill(values);  // if this is cancelled, the next call starts again
  spare_floats() -= layout.floats;
  return copy.values = values;
}

void WeightCache::forget(const char* begin, const char* end) {
  erase(copies_.lower_bound(begin), copies_.lower_bound(end));
}

void WeightCache::erase(Copies::iterator first, Copies::iterator last) {
  for (auto weights = first; weights != last; ++weights) {
    for (const auto& [layout, copy] : weights->second) spare_floats() += copy.values ? layout.floats : 0;
  }
  copies_.erase(first, last);
}

}  // namespace popxl
