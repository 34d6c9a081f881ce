#include "runtime/weight_cache.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

namespace popxl {
namespace {

std::atomic<int64_t>& spare_floats() {
  static std::atomic<int64_t> spare = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 4 / sizeof(float);
  return spare;
}

// Sessions that share large weights would each keep the same copies, so only the first to ask for one gets
// it.
class Keepers {
 public:
  static Keepers& instance() {
    static Keepers& keepers = *new Keepers;  // a cache may be destroyed after the statics are
    return keepers;
  }

  bool claim(const char* source, const WeightCache* cache) {
    const std::lock_guard lock(mutex_);
    return caches_.try_emplace(source, cache).first->second == cache;
  }

  void give_up(const char* source, const WeightCache* cache) {
    const std::lock_guard lock(mutex_);
    const auto found = caches_.find(source);
    if (found != caches_.end() && found->second == cache) caches_.erase(found);
  }

 private:
  Keepers() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  std::map<const char*, const WeightCache*> caches_;
};

constexpr int64_t kMostRepeatedFloats = 128 * 1024;

}  // namespace

WeightCache::~WeightCache() { erase(copies_.begin(), copies_.end()); }

const float* WeightCache::find(const char* source, const Layout& layout,
                               const std::function<void(float*)>& fill) {
  const std::lock_guard lock(mutex_);
  const auto [place, is_new] = copies_[source].try_emplace(layout);
  Copy& copy = place->second;
  if (is_new || copy.values || layout.floats > spare_floats()) return copy.values;
  if (layout.floats > kMostRepeatedFloats && !Keepers::instance().claim(source, this)) return nullptr;
  copy.memory.reset(new Copy::Line[layout.floats / 16 + 1]);
  float* values = reinterpret_cast<float*>(copy.memory.get());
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
    Keepers::instance().give_up(weights->first, this);
  }
  copies_.erase(first, last);
}

}  // namespace popxl
