// Lets a run that stops early leave the persistent memory as it found it.
#pragma once

#include <atomic>
#include <memory>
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

// Holds the large entries of all replicas' logs, so that the system can move them out of memory.
class UndoFile {
 public:
  explicit UndoFile(int descriptor);  // it keeps a duplicate
  UndoFile(const UndoFile&) = delete;
  ~UndoFile();

  // Each returns whether all of it was moved. After one write has failed, all do.
  bool write(std::span<char> memory, int64_t offset);
  bool read(std::span<char> memory, int64_t offset) const;

  double seconds_writing() const { return nanoseconds_ * 1e-9; }

 private:
  int descriptor_;
  std::atomic<bool> has_failed_ = false;
  std::atomic<int64_t> nanoseconds_ = 0;
};

// One replica's record of what each block of its persistent memory held before the run first wrote it.
class UndoLog {
 public:
  UndoLog(size_t regions, int64_t capacity) : regions_(regions), capacity_(capacity) {}

  void cover(size_t region, std::span<char> memory);

  // Empties the log and frees its memory. Large entries then go to a part of the file, if there is one.
  void keep_in(std::shared_ptr<UndoFile> file, int part);

  // The region that holds an address, or -1 for a temporary.
  int region_of(const char* address) const;

  // Saves what a write is about to change. False if the log is too small, after which it saves nothing more.
  bool save(int region, const Footprint& write, Slots slots);

  bool restore();  // false if the file could not be read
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
    bool is_in_file;
  };

  void save_run(Region& region, int64_t begin, int64_t end);

  std::vector<Region> regions_;
  int64_t capacity_;
  SparseBytes contents_;  // those of the entries, end to end
  std::shared_ptr<UndoFile> file_;
  int64_t file_start_ = 0;  // the file has the same layout from here on
  std::vector<Entry> entries_;
  int64_t used_ = 0;
};

}  // namespace popxl
