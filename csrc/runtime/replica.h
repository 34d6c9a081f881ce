// One replica's resumable interpreter.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/plan.h"

namespace popxl {

using Instruction = InstructionOf<std::unique_ptr<Kernel>>;

struct LoadedFunction {
  std::vector<int> parameters;
  std::vector<Instruction> body;
};

// The host's arrays for one run, each laid out as (transfer, replica, bytes).
struct HostStreams {
  std::vector<char*> inputs;
  std::vector<char*> outputs;
  int64_t transfers = 1;
  int replicas = 1;
};

class Replica {
 public:
  Replica(int index, size_t slots, std::span<const LoadedFunction> functions, const HostStreams& streams);

  void bind(int slot, char* address) { slots_[slot] = address; }
  Slots slots() const { return slots_.data(); }

  // Returns to the start of the entry function and of every stream.
  void restart();

  // Runs to the end, or to an Exchange or Suspend, where it stays until `release`.
  void advance();
  void release() { waiting_at_ = nullptr; }

  bool runnable() const { return !waiting_at_ && !frames_.empty(); }
  bool finished() const { return !waiting_at_ && frames_.empty(); }

  template <class T>
  const T* waiting_at() const {
    return std::get_if<T>(waiting_at_);
  }

  // Transfers made so far in this run, per stream.
  const std::vector<int64_t>& loads() const { return loads_; }
  const std::vector<int64_t>& stores() const { return stores_; }

 private:
  struct Frame {
    const LoadedFunction* function;
    size_t next;
    int64_t remaining;
  };

  // Each returns whether the replica can go on.
  bool execute(const std::unique_ptr<Kernel>& kernel);
  bool execute(const Call& call);
  bool execute(const Branch& branch);
  bool execute(const HostLoad& load);
  bool execute(const HostStore& store);
  bool execute(const Exchange&) { return false; }
  bool execute(const Suspend& suspend);

  char* next_transfer(char* array, int64_t& cursor, int64_t bytes) const;

  int index_;
  std::span<const LoadedFunction> functions_;
  const HostStreams& streams_;
  std::vector<char*> slots_;
  std::vector<Frame> frames_;
  std::vector<int64_t> loads_;
  std::vector<int64_t> stores_;
  const Instruction* waiting_at_ = nullptr;
};

}  // namespace popxl
