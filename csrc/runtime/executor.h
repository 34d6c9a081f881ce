// Runs a plan on all replicas, and carries out what they wait for.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "runtime/replica.h"

namespace popxl {

class Executor {
 public:
  // With `timed`, every kernel adds up the time that it takes.
  explicit Executor(const Plan& plan, bool timed = false);
  Executor(const Executor&) = delete;

  // Gives an external slot its memory on one replica. The caller keeps the memory alive. A suspended run is
  // abandoned, because its calls may point into the old memory.
  void bind(int slot, int replica, std::span<char> memory, bool writable);

  // Gives a Loan its number, or ends that number's if the new one is empty. It abandons a run, as `bind`
  // does.
  void lend(int32_t number, const Loan& loan);

  // To be called when the host writes memory that kernels take as read-only, with all of each tensor in it.
  void forget_copies(std::span<char> memory);

  // Prepares a run over the host's arrays, which the caller keeps alive until it ends.
  void start(const std::vector<std::span<char>>& inputs, const std::vector<std::span<char>>& outputs,
             int64_t transfers);

  // Runs until no replica can go on, first releasing those that were suspended. True if all have finished.
  // Otherwise some are suspended or out of transfers, or wait at exchanges that the executor cannot complete.
  bool proceed(std::function<bool()> should_stop);

  // For `should_stop`. If it is true, the run stays undoable, and `should_stop` must return true.
  bool stop_undoably() { return phase_.stop(); }

  // Counts a run that has reached its end. `proceed` does so itself, unless the plan awaits confirmation.
  void confirm();

  // Frees the undo logs, which use this file from now on, or only memory if it is null.
  void keep_undo_in(const std::shared_ptr<UndoFile>& file);

  // Ends any run that has not been counted, and undoes it. Gives the number of runs that have been counted,
  // or nothing if the last one had committed.
  std::optional<int64_t> recover();

  // The source and the target of the exchange at which a replica waits.
  std::pair<std::span<char>, std::span<char>> exchange_memory(int replica) const;

  // Lets a replica pass its exchange, whose target the host has filled.
  void pass_exchange(int replica);

  const std::vector<Replica>& replicas() const { return replicas_; }

  // The seconds spent so far in each kernel, in the plan's order, if they are timed.
  std::vector<double> kernel_seconds() const;

 private:
  const Exchange& exchange_of(int replica) const;
  void abandon_run();
  void advance_replicas();
  void advance(Replica& replica);
  bool complete_exchanges();
  bool commit_together();
  bool all_arrived(const std::vector<int>& group, const Exchange& exchange) const;
  void receive(int receiver);

  struct Membership {
    const std::vector<int>* group;
    int rank;
  };

  std::vector<Slot> slots_;
  std::vector<int64_t> input_bytes_;
  std::vector<int64_t> input_alignments_;  // what the slots that borrow each stream expect
  std::vector<int64_t> output_bytes_;
  std::vector<Grouping> groupings_;
  std::vector<std::vector<Membership>> memberships_;  // by grouping, then replica
  std::deque<std::atomic<int64_t>> kernel_nanoseconds_;
  WeightCache cache_;
  std::vector<LoadedFunction> functions_;
  HostStreams streams_;
  Loans loans_;
  std::vector<Replica> replicas_;
  std::vector<int> selected_;  // the replicas of the current round
  std::optional<int> scratch_slot_;
  std::vector<char*> scratches_;       // as they were bound, by replica
  std::vector<char*> idle_scratches_;  // the one that was last used is last
  std::mutex scratch_mutex_;
  int64_t unbound_ = 0;
  bool started_ = false;
  UndoPolicy undo_;
  RunPhase phase_;
  bool is_open_ = false;  // from a run's start until it is counted or undone
  int64_t finished_runs_ = 0;
};

}  // namespace popxl
