#include "runtime/undo_log.h"

#include <sys/mman.h>

#include <algorithm>

#include "runtime/copy_bytes.h"

namespace popxl {
namespace {

int64_t blocks_in(int64_t bytes) { return (bytes + kUndoBlockBytes - 1) / kUndoBlockBytes; }

char* find_flag(char* begin, char* end, bool value) {
  void* found = std::memchr(begin, value, end - begin);
  return found ? static_cast<char*>(found) : end;
}

}  // namespace

SparseBytes::SparseBytes(int64_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (start != MAP_FAILED) bytes_ = {static_cast<char*>(start), static_cast<size_t>(size)};
}

SparseBytes& SparseBytes::operator=(SparseBytes&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

SparseBytes::~SparseBytes() {
  if (data()) munmap(data(), bytes_.size());
}

void UndoLog::cover(size_t region, std::span<char> memory) {
  clear();
  regions_[region] = {memory, {}};
}

int UndoLog::region_of(const char* address) const {
  for (size_t region = 0; region < regions_.size(); ++region) {
    const std::span<char> memory = regions_[region].memory;
    if (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory.data()) < memory.size())
      return static_cast<int>(region);
  }
  return -1;
}

bool UndoLog::save(int index, const Footprint& write, Slots slots) {
  Region& region = regions_[index];
  if (capacity_ == 0) return false;
  if (!contents_.data()) contents_ = SparseBytes(capacity_);
  if (!region.is_saved.data()) region.is_saved = SparseBytes(blocks_in(std::ssize(region.memory)));
  if (!contents_.data() || !region.is_saved.data()) capacity_ = 0;
  write.for_each_run(slots, [&](const char* start, int64_t bytes) {
    const int64_t begin = start - region.memory.data();
    save_run(region, begin, begin + bytes);
  });
  if (capacity_ > 0) return true;
  clear();
  contents_ = {};
  return false;
}

void UndoLog::save_run(Region& region, int64_t begin, int64_t end) {
  if (capacity_ == 0) return;
  char* const flags = region.is_saved.data();
  char* const last = flags + blocks_in(end);
  for (char* first = flags + begin / kUndoBlockBytes; (first = find_flag(first, last, false)) != last;) {
    char* const next = find_flag(first, last, true);
    const int64_t offset = (first - flags) * kUndoBlockBytes;
    const int64_t bytes =
        std::min<int64_t>((next - first) * kUndoBlockBytes, std::ssize(region.memory) - offset);
    if (used_ + bytes > capacity_) {
      capacity_ = 0;
      return;
    }
    copy_bytes(contents_.data() + used_, region.memory.data() + offset, bytes);
    entries_.push_back({region.memory.subspan(offset, bytes), {first, next}});
    std::fill(first, next, true);
    used_ += bytes;
    first = next;
  }
}

void UndoLog::restore() {
  const char* source = contents_.data();
  for (const Entry& entry : entries_) {
    std::memcpy(entry.memory.data(), source, entry.memory.size());
    source += entry.memory.size();
  }
  clear();
}

void UndoLog::clear() {
  for (const Entry& entry : entries_) std::fill(entry.flags.begin(), entry.flags.end(), false);
  entries_.clear();
  used_ = 0;
}

}  // namespace popxl
