// Lets a run that stops early leave the persistent memory as it found it.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "runtime/footprint.h"

namespace popxl {

// Whether the current run can still be undone. Replicas on several threads and the host race to decide it.
class RunPhase {
 public:
  void restart() { phase_ = kUndoable; }
  bool committed() const { return phase_.load(std::memory_order_relaxed) == kCommitted; }

  // Comes before a write that is not saved. False if the run is being stopped instead.
  bool commit() { return move_to(kCommitted); }

  // Keeps the run undoable until it has stopped. False if it is too late for that.
  bool stop() { return move_to(kStopping); }

 private:
  enum Phase { kUndoable, kCommitted, kStopping };

  bool move_to(Phase next) {
    Phase found = kUndoable;
    return phase_.compare_exchange_strong(found, next) || found == next;
  }

  std::atomic<Phase> phase_ = kUndoable;
};

// Zeroed bytes whose pages the system provides only as they are touched. It is empty if there is no room.
class SparseBytes {
 public:
  SparseBytes() = default;
  explicit SparseBytes(int64_t size);
  SparseBytes(SparseBytes&& other) noexcept { std::swap(bytes_, other.bytes_); }
  SparseBytes& operator=(SparseBytes&& other) noexcept;
  ~SparseBytes();

  char* data() const { return bytes_.data(); }

 private:
  std::span<char> bytes_;
};

// One replica's record of what each block of its persistent memory held before the run first wrote it.
class UndoLog {
 public:
  UndoLog(size_t regions, int64_t capacity) : regions_(regions), capacity_(capacity) {}

  void cover(size_t region, std::span<char> memory);

  // The region that holds an address, or -1 for a temporary.
  int region_of(const char* address) const;

  // Saves what a write is about to change. False if the log is too small, after which it saves nothing more.
  bool save(int region, const Footprint& write, Slots slots);

  void restore();
  void clear();

  int64_t saved_bytes() const { return used_; }

 private:
  struct Region {
    std::span<char> memory;
    SparseBytes is_saved;  // a flag per block
  };

  struct Entry {
    std::span<char> memory;
    std::span<char> flags;
  };

  void save_run(Region& region, int64_t begin, int64_t end);

  std::vector<Region> regions_;
  int64_t capacity_;
  SparseBytes contents_;  // those of the entries, end to end
  std::vector<Entry> entries_;
  int64_t used_ = 0;
};

}  // namespace popxl
