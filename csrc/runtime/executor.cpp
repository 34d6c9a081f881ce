#include "runtime/executor.h"

#include <algorithm>
#include <chrono>
#include <type_traits>

#include "runtime/cancellation.h"
#include "runtime/copy_bytes.h"
#include "runtime/require.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

class TimedKernel final : public Kernel {
 public:
  TimedKernel(std::unique_ptr<Kernel> kernel, std::atomic<int64_t>& nanoseconds)
      : kernel_(std::move(kernel)), nanoseconds_(nanoseconds) {}

  void run(Slots slots) const override {
    const auto start = std::chrono::steady_clock::now();
    kernel_->run(slots);
    nanoseconds_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  }

 private:
  std::unique_ptr<Kernel> kernel_;
  std::atomic<int64_t>& nanoseconds_;
};

std::unique_ptr<Kernel> make_kernel_with(WeightCache& cache, const KernelSpec& spec) {
  if (!spec.attributes.contains("read_only")) return make_kernel(spec);
  KernelSpec caching = spec;
  caching.cache = &cache;
  return make_kernel(caching);
}

LoadedFunction load(const Function& function, WeightCache& cache, std::deque<std::atomic<int64_t>>* timers) {
  LoadedFunction loaded{function.parameters, {}, {}};
  loaded.body.reserve(function.body.size());
  for (const auto& instruction : function.body) {
    std::visit(
        [&](const auto& form) {
          if constexpr (std::is_same_v<decltype(form), const KernelSpec&>) {
            std::unique_ptr<Kernel> kernel = make_kernel_with(cache, form);
            if (timers) kernel = std::make_unique<TimedKernel>(std::move(kernel), timers->emplace_back(0));
            loaded.body.emplace_back(std::move(kernel));
          } else {
            loaded.body.emplace_back(form);
          }
        },
        instruction);
  }
  return loaded;
}

std::vector<const Call*> calls_of(const InstructionOf<KernelSpec>& instruction) {
  if (const Call* call = std::get_if<Call>(&instruction)) return {call};
  if (const While* loop = std::get_if<While>(&instruction)) return {&loop->call};
  if (const Branch* branch = std::get_if<Branch>(&instruction))
    return {&branch->then_call, &branch->else_call};
  return {};
}

// The slots that the policy names, and the parameters that a call may point into one of them.
std::vector<bool> persistent_slots(const Plan& plan) {
  std::vector<bool> persistent(plan.slots.size());
  for (int slot : plan.undo.slots) persistent[slot] = true;
  for (auto function = plan.functions.rbegin(); function != plan.functions.rend(); ++function) {
    for (const auto& instruction : function->body) {
      for (const Call* call : calls_of(instruction)) {
        for (size_t i = 0; i < call->arguments.size(); ++i) {
          if (persistent[call->arguments[i].slot])
            persistent[plan.functions[call->function].parameters[i]] = true;
        }
      }
    }
  }
  return persistent;
}

std::vector<Footprint> writes_to(const std::vector<bool>& slots,
                                 const InstructionOf<KernelSpec>& instruction) {
  std::vector<Footprint> writes;
  const auto add = [&](const Operand& target, const auto&... lookup) {
    if (slots[target.slot] && target.elements() > 0) writes.emplace_back(target, lookup...);
  };
  if (const HostLoad* load = std::get_if<HostLoad>(&instruction)) add(load->target);
  if (const EntryLoad* load = std::get_if<EntryLoad>(&instruction)) add(load->target);
  if (const Exchange* exchange = std::get_if<Exchange>(&instruction)) add(exchange->target);
  if (const KernelSpec* kernel = std::get_if<KernelSpec>(&instruction)) {
    if (kernel->name == "scatter") {
      add(kernel->writes[0], kernel->reads[1], static_cast<int>(kernel->attribute<int64_t>("axis")));
    } else {
      for (const Operand& target : kernel->writes) add(target);
    }
    for (size_t i = 0; kernel->map && i < kernel->map->outputs.size(); ++i) add(kernel->map->outputs[i]);
  }
  return writes;
}

// A loop counts as a stop because it may run for so long that it must be interruptible.
void prepare_undo(const Plan& plan, std::vector<LoadedFunction>& functions) {
  const std::vector<bool> persistent = persistent_slots(plan);
  for (size_t index = 0; index < functions.size(); ++index) {
    LoadedFunction& loaded = functions[index];
    for (const auto& instruction : plan.functions[index].body) {
      loaded.persistent_writes.push_back(writes_to(persistent, instruction));
      bool may_stop = std::holds_alternative<Suspend>(instruction);
      if (const KernelSpec* kernel = std::get_if<KernelSpec>(&instruction))
        may_stop |= kernel->attributes.contains("may_run_long");
      for (const Call* call : calls_of(instruction))
        may_stop |= call->count > 1 || functions[call->function].stops_end > 0;
      if (may_stop) loaded.stops_end = loaded.persistent_writes.size();
    }
  }
}

bool aligned(const char* address, int64_t alignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

std::vector<int64_t> input_alignments(const Plan& plan) {
  std::vector<int64_t> alignments(plan.input_bytes.size(), 1);
  for (const Function& function : plan.functions) {
    for (const auto& instruction : function.body) {
      const HostLoad* load = std::get_if<HostLoad>(&instruction);
      if (!load || !load->borrow) continue;
      alignments[load->stream] = std::max(alignments[load->stream], plan.slots[load->target.slot].alignment);
    }
  }
  return alignments;
}

void point_at(std::vector<char*>& addresses, const std::vector<std::span<char>>& arrays,
              const std::vector<int64_t>& bytes, int64_t transfers, int replicas) {
  require(arrays.size() == bytes.size(), "a run needs one array per stream");
  for (size_t stream = 0; stream < arrays.size(); ++stream) {
    require(static_cast<int64_t>(arrays[stream].size()) / transfers / replicas >= bytes[stream],
            "a host array is too small for its stream");
    addresses[stream] = arrays[stream].data();
  }
}

}  // namespace

Executor::Executor(const Plan& plan, bool timed)
    : slots_(plan.slots),
      input_bytes_(plan.input_bytes),
      output_bytes_(plan.output_bytes),
      groupings_(plan.groupings),
      scratch_slot_(plan.scratch),
      undo_(plan.undo) {
  validate(plan);
  input_alignments_ = input_alignments(plan);
  for (const Function& function : plan.functions)
    functions_.push_back(load(function, cache_, timed ? &kernel_nanoseconds_ : nullptr));
  prepare_undo(plan, functions_);
  for (const Grouping& grouping : groupings_) {
    std::vector<Membership>& memberships = memberships_.emplace_back(plan.replicas);
    for (const std::vector<int>& group : grouping) {
      for (size_t rank = 0; rank < group.size(); ++rank) {
        if (group[rank] != kInOtherProcess) memberships[group[rank]] = {&group, static_cast<int>(rank)};
      }
    }
  }
  streams_.inputs.resize(input_bytes_.size());
  streams_.outputs.resize(output_bytes_.size());
  streams_.replicas = plan.replicas;
  for (int index = 0; index < plan.replicas; ++index)
    replicas_.emplace_back(index, plan, functions_, streams_, loans_, phase_);
  scratches_.resize(plan.replicas);
  selected_.reserve(plan.replicas);
  unbound_ =
      plan.replicas * std::count_if(slots_.begin(), slots_.end(), [](const Slot& s) { return s.external; });
}

void Executor::bind(int slot, int replica, std::span<char> memory, bool writable) {
  require(slot >= 0 && static_cast<size_t>(slot) < slots_.size() && slots_[slot].external,
          "not an external slot");
  require(replica >= 0 && replica < streams_.replicas, "unknown replica");
  require(memory.data() && static_cast<int64_t>(memory.size()) >= slots_[slot].bytes,
          "the array is too small");
  require(aligned(memory.data(), slots_[slot].alignment), "the array is misaligned");
  require(writable || !slots_[slot].writable, "the array is read-only");
  if (started_) abandon_run();
  forget_copies(memory);
  unbound_ -= !replicas_[replica].slots()[slot];
  replicas_[replica].bind(slot, memory.data());
  if (slot == scratch_slot_) scratches_[replica] = memory.data();
  for (size_t region = 0; region < undo_.slots.size(); ++region) {
    if (undo_.slots[region] == slot)
      replicas_[replica].undo_log().cover(region, memory.first(slots_[slot].bytes));
  }
}

void Executor::lend(int32_t number, const Loan& loan) {
  require(number > 0 && loan.first_entry >= 0, "a loan needs a positive number and an entry");
  if (started_) abandon_run();
  forget_copies(loan.memory);
  loans_.erase(number);
  if (!loan.memory.empty()) loans_.emplace(number, loan);
}

void Executor::forget_copies(std::span<char> memory) {
  cache_.forget(memory.data(), memory.data() + memory.size());
}

void Executor::start(const std::vector<std::span<char>>& inputs, const std::vector<std::span<char>>& outputs,
                     int64_t transfers) {
  abandon_run();
  require(unbound_ == 0, "an external slot has no memory");
  require(transfers >= 1, "a run needs room for a transfer");
  point_at(streams_.inputs, inputs, input_bytes_, transfers, streams_.replicas);
  point_at(streams_.outputs, outputs, output_bytes_, transfers, streams_.replicas);
  for (size_t stream = 0; stream < inputs.size(); ++stream) {
    require(input_bytes_[stream] == 0 || aligned(inputs[stream].data(), input_alignments_[stream]),
            "a host array is misaligned for the slot that borrows it");
  }
  streams_.transfers = transfers;
  for (Replica& replica : replicas_) replica.restart();
  if (scratch_slot_) idle_scratches_ = scratches_;
  phase_.restart();
  started_ = is_open_ = true;
}

bool Executor::proceed(std::function<bool()> should_stop) {
  require(started_, "no run is under way");
  // The interrupted kernel still holds this thread's scratch memory.
  require(!Cancellation::current(), "a signal handler cannot start a run inside another");
  const Cancellation cancellation(std::move(should_stop));
  for (Replica& replica : replicas_) {
    if (replica.waiting_at<Suspend>()) replica.release();
  }
  try {
    advance_replicas();
    while (complete_exchanges() || commit_together()) {
      poll_cancellation();
      advance_replicas();
    }
  } catch (...) {
    abandon_run();
    throw;
  }
  started_ = !std::all_of(replicas_.begin(), replicas_.end(), [](const Replica& r) { return r.finished(); });
  if (!started_ && !undo_.awaits_confirmation) confirm();
  return !started_;
}

void Executor::confirm() { finished_runs_ += std::exchange(is_open_, false); }

std::optional<int64_t> Executor::recover() {
  abandon_run();
  if (is_open_ && phase_.committed()) return std::nullopt;
  if (is_open_ && !std::ranges::all_of(replicas_, [](Replica& r) { return r.undo_log().restore(); }))
    return std::nullopt;
  is_open_ = false;
  return finished_runs_;
}

void Executor::keep_undo_in(const std::shared_ptr<UndoFile>& file) {
  abandon_run();
  if (is_open_) {  // what it saved goes
    phase_.restart();
    phase_.commit();
  }
  for (int index = 0; index < streams_.replicas; ++index) replicas_[index].undo_log().keep_in(file, index);
}

std::pair<std::span<char>, std::span<char>> Executor::exchange_memory(int replica) const {
  const Exchange& exchange = exchange_of(replica);
  const auto memory = [&](const Operand& operand) {
    return std::span<char>(operand.data(replicas_[replica].slots()), static_cast<size_t>(operand.bytes()));
  };
  return {memory(exchange.source), memory(exchange.target)};
}

void Executor::pass_exchange(int replica) {
  exchange_of(replica);
  replicas_[replica].release();
}

const Exchange& Executor::exchange_of(int replica) const {
  require(replica >= 0 && replica < streams_.replicas, "unknown replica");
  const Exchange* exchange = replicas_[replica].waiting_at<Exchange>();
  require(exchange != nullptr, "the replica is not waiting at an exchange");
  return *exchange;
}

std::vector<double> Executor::kernel_seconds() const {
  std::vector<double> seconds;
  for (const std::atomic<int64_t>& nanoseconds : kernel_nanoseconds_) seconds.push_back(nanoseconds * 1e-9);
  return seconds;
}

void Executor::abandon_run() {
  started_ = false;
  for (Replica& replica : replicas_) replica.release();
}

void Executor::advance_replicas() {
  selected_.clear();
  for (int index = 0; index < streams_.replicas; ++index) {
    if (replicas_[index].runnable()) selected_.push_back(index);
  }
  // Whole rounds of one replica per thread need no hand-offs; the rest take turns with the whole pool.
  const size_t side_by_side = selected_.size() - selected_.size() % thread_count();
  parallel_for(static_cast<int64_t>(side_by_side), [this](int64_t i) { advance(replicas_[selected_[i]]); });
  for (size_t i = side_by_side; i < selected_.size(); ++i) advance(replicas_[selected_[i]]);
}

void Executor::advance(Replica& replica) {
  if (!scratch_slot_) return replica.advance();
  std::unique_lock lock(scratch_mutex_);
  char* const scratch = idle_scratches_.back();
  idle_scratches_.pop_back();
  lock.unlock();
  replica.bind(*scratch_slot_, scratch);
  replica.advance();  // if it throws, the run is over, and the next one starts with a full pool
  lock.lock();
  idle_scratches_.push_back(scratch);
}

bool Executor::complete_exchanges() {
  selected_.clear();
  for (int index = 0; index < streams_.replicas; ++index) {
    const Exchange* exchange = replicas_[index].waiting_at<Exchange>();
    if (!exchange) continue;
    const auto [group, rank] = memberships_[exchange->grouping][index];
    if (rank == 0 && all_arrived(*group, *exchange))
      selected_.insert(selected_.end(), group->begin(), group->end());
  }
  parallel_for(static_cast<int64_t>(selected_.size()), [this](int64_t i) { receive(selected_[i]); });
  for (int index : selected_) replicas_[index].release();
  return !selected_.empty();
}

// Once no replica waits for the host, all are past the points at which they could fail.
bool Executor::commit_together() {
  if (std::ranges::none_of(replicas_, &Replica::awaits_commit) ||
      std::ranges::any_of(replicas_, &Replica::awaits_host))
    return false;
  if (!phase_.commit()) throw Cancelled{};
  for (Replica& replica : replicas_) {
    if (replica.awaits_commit()) replica.release();
  }
  return true;
}

bool Executor::all_arrived(const std::vector<int>& group, const Exchange& exchange) const {
  return std::all_of(group.begin(), group.end(), [&](int member) {
    const Exchange* other = member == kInOtherProcess ? nullptr : replicas_[member].waiting_at<Exchange>();
    return other && other->tag == exchange.tag && other->grouping == exchange.grouping &&
           other->source.bytes() == exchange.source.bytes() &&
           other->target.bytes() == exchange.target.bytes();
  });
}

void Executor::receive(int receiver) {
  const Exchange& exchange = *replicas_[receiver].waiting_at<Exchange>();
  const auto [group, rank] = memberships_[exchange.grouping][receiver];
  char* target = exchange.target.data(replicas_[receiver].slots());
  const auto source_of = [&](int member) {
    return replicas_[member].waiting_at<Exchange>()->source.data(replicas_[member].slots());
  };
  if (!exchange.senders.empty())
    return copy_bytes(target, source_of((*group)[exchange.senders[rank]]), exchange.target.bytes());
  const int64_t part = exchange.target.bytes() / static_cast<int64_t>(group->size());
  const int64_t skipped = exchange.source.bytes() == part ? 0 : rank * part;
  for (int member : *group) {
    copy_bytes(target, source_of(member) + skipped, part);
    target += part;
  }
}

}  // namespace popxl
