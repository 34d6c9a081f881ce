#include "runtime/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace popxl {
namespace {

constexpr size_t kCacheLine = 64, kSpareBytes = 1 << 20;

// Unlike the heap, a mapping takes memory only where it is used, and none once it is outgrown.
struct Block {
  explicit Block(size_t size)
      : bytes(size), data(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0)) {
    if (data == MAP_FAILED) throw std::bad_alloc();
    ASAN_POISON_MEMORY_REGION(data, bytes);
  }
  Block(Block&& other) noexcept : bytes(other.bytes), data(std::exchange(other.data, nullptr)) {}
  Block& operator=(Block&& other) noexcept {
    std::swap(bytes, other.bytes), std::swap(data, other.data);
    return *this;
  }
  ~Block() {
    if (!data) return;
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
    munmap(data, bytes);
  }

  size_t bytes;
  void* data;
};

thread_local struct {
  std::vector<Block> blocks;  // this kernel has outgrown all but the last
  size_t used = 0;
  Scratch* latest = nullptr;
} own;

}  // namespace

void Scratch::grow(size_t bytes) {
  auto& [blocks, used, latest] = own;
  bytes = std::max(bytes, 2 * bytes_);  // what it leaves behind is lost until the next kernel
  const size_t end = used + (bytes / kCacheLine + 2) * kCacheLine;
  // A new block has room for the earlier ones too, which move there the next time.
  if (blocks.empty() || end > blocks.back().bytes) blocks.emplace_back(end + kSpareBytes);
  if (bytes_ == 0) earlier_ = std::exchange(latest, this);
  data_ = static_cast<char*>(blocks.back().data) + std::exchange(used, end);
  bytes_ = bytes;
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes_);
}

void Scratch::release_all() {
  auto& [blocks, used, latest] = own;
  if (used == 0) return;
  for (; latest; latest = latest->earlier_) latest->bytes_ = 0;
  blocks.erase(blocks.begin(), blocks.end() - 1);
  ASAN_POISON_MEMORY_REGION(blocks.back().data, used);
  used = 0;
}

}  // namespace popxl
