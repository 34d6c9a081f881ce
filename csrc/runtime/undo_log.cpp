#include "runtime/undo_log.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "runtime/cancellation.h"
#include "runtime/copy_bytes.h"

namespace popxl {
namespace {

constexpr int64_t kLeastInFile = 64 * 1024;
constexpr size_t kBytesPerCall = 8 << 20;

// Calls a function like pread until it has moved all of the memory.
template <class Move>
bool move_all(Move move, int descriptor, std::span<char> memory, int64_t offset) {
  while (!memory.empty()) {
    const ssize_t moved = move(descriptor, memory.data(), std::min(memory.size(), kBytesPerCall), offset);
    if (moved <= 0) return false;
    memory = memory.subspan(moved);
    offset += moved;
  }
  return true;
}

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

UndoFile::UndoFile(int descriptor) : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) {}

UndoFile::~UndoFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool UndoFile::write(std::span<char> memory, int64_t offset) {
  if (has_failed_) return false;
  const auto put = [](auto... arguments) {
    poll_cancellation();
    return pwrite(arguments...);
  };
  const auto start = std::chrono::steady_clock::now();
  const bool is_written = move_all(put, descriptor_, memory, offset);
  nanoseconds_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  if (!is_written) has_failed_ = true;
  return is_written;
}

bool UndoFile::read(std::span<char> memory, int64_t offset) const {
  return move_all([](auto... arguments) { return pread(arguments...); }, descriptor_, memory, offset);
}

void UndoLog::keep_in(std::shared_ptr<UndoFile> file, int part) {
  clear();
  contents_ = {};
  file_ = std::move(file);
  file_start_ = part * capacity_;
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
    const std::span<char> memory = region.memory.subspan(offset, bytes);
    const bool is_in_file = file_ && bytes >= kLeastInFile && file_->write(memory, file_start_ + used_);
    if (!is_in_file) copy_bytes(contents_.data() + used_, memory.data(), bytes);
    entries_.push_back({memory, {first, next}, is_in_file});
    std::fill(first, next, true);
    used_ += bytes;
    first = next;
  }
}

bool UndoLog::restore() {
  int64_t offset = 0;
  for (const Entry& entry : entries_) {
    if (!entry.is_in_file) {
      std::memcpy(entry.memory.data(), contents_.data() + offset, entry.memory.size());
    } else if (!file_->read(entry.memory, file_start_ + offset)) {
      return false;
    }
    offset += std::ssize(entry.memory);
  }
  clear();
  return true;
}

void UndoLog::clear() {
  for (const Entry& entry : entries_) std::fill(entry.flags.begin(), entry.flags.end(), false);
  entries_.clear();
  used_ = 0;
}

}  // namespace popxl
