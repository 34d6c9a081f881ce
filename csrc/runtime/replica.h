// One replica's resumable interpreter.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/loans.h"
#include "runtime/plan.h"
#include "runtime/undo_log.h"

namespace popxl {

using Instruction = InstructionOf<std::unique_ptr<Kernel>>;

struct LoadedFunction {
  std::vector<int> parameters;
  std::vector<Instruction> body;
  std::vector<std::vector<Footprint>> persistent_writes;  // by instruction, those that may need undoing
  size_t stops_end = 0;  // one past the last instruction that may suspend or loop, at any depth
};

// The host's arrays for one run, each laid out as (transfer, replica, bytes).
struct HostStreams {
  std::vector<char*> inputs;
  std::vector<char*> outputs;
  int64_t transfers = 1;
  int replicas = 1;
};

using Loans = std::map<int32_t, Loan>;  // by number

class Replica {
 public:
  Replica(int index, const Plan& plan, std::span<const LoadedFunction> functions, const HostStreams& streams,
          const Loans& loans, RunPhase& phase);

  void bind(int slot, char* address) { slots_[slot] = address; }
  Slots slots() const { return slots_.data(); }

  // Returns to the start of the entry function and of every stream.
  void restart();

  // Runs to the end, or stays until `release` at an Exchange, a Suspend, a transfer that has no slot left, or
  // a write that would commit the run while another replica may yet fail.
  void advance();
  void release() { waiting_at_ = nullptr, awaits_commit_ = false; }

  bool runnable() const { return !waiting_at_ && !awaits_commit_ && !frames_.empty(); }
  bool finished() const { return !waiting_at_ && frames_.empty(); }
  bool awaits_commit() const { return awaits_commit_; }
  bool awaits_host() const { return waiting_at_ && !waiting_at<Exchange>(); }

  UndoLog& undo_log() { return undo_log_; }
  const UndoLog& undo_log() const { return undo_log_; }

  template <class T>
  const T* waiting_at() const {
    return std::get_if<T>(waiting_at_);
  }

  // Transfers made so far in this run, per stream.
  const std::vector<int64_t>& loads() const { return loads_; }
  const std::vector<int64_t>& stores() const { return stores_; }

  struct Frame {
    const LoadedFunction* function;
    size_t next;
    int64_t remaining;
    bool stop_follows;  // whether the run may suspend or loop after this pass through the function
    const char* condition = nullptr;  // of a While
    std::span<const int64_t> steps = {};
  };

  // The functions that are under way, outermost first.
  const std::vector<Frame>& frames() const { return frames_; }
  int64_t index_of(const LoadedFunction* function) const { return function - functions_.data(); }

 private:
  // Saves or commits the writes of the frame's next instruction. False if that must wait for other replicas.
  bool prepare_writes(const Frame& frame);

  // Each returns whether the replica can go on.
  bool execute(const std::unique_ptr<Kernel>& kernel);
  bool execute(const Call& call);
  bool execute(const While& loop);
  bool execute(const Branch& branch);
  bool execute(const HostLoad& load);
  bool execute(const HostStore& store);
  bool execute(const EntryLoad& load);
  bool execute(const EntryRelease& release);
  bool execute(const Exchange&) { return false; }
  bool execute(const Suspend& suspend);

  char* transfer_slot(char* array, int64_t transfer, int64_t bytes) const;

  int index_;
  std::span<const LoadedFunction> functions_;
  const HostStreams& streams_;
  const Loans& loans_;
  std::map<int, std::pair<const Loan*, std::span<char>>> borrowed_;  // by slot, the entries to release
  std::vector<char*> slots_;
  std::vector<Frame> frames_;
  std::vector<int64_t> loads_;
  std::vector<int64_t> stores_;
  const Instruction* waiting_at_ = nullptr;
  RunPhase& phase_;
  UndoLog undo_log_;
  bool saves_all_;
  bool awaits_commit_ = false;
};

}  // namespace popxl
