#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "runtime/thread_pool.h"

namespace popxl {

// Copies a block, on several threads if it is large.
inline void copy_bytes(char* target, const char* source, int64_t bytes) {
  constexpr int64_t kChunk = 128 * 1024;
  parallel_for((bytes + kChunk - 1) / kChunk, [=](int64_t chunk) {
    const int64_t begin = chunk * kChunk;
    std::memmove(target + begin, source + begin, std::min(kChunk, bytes - begin));
  });
}

}  // namespace popxl
