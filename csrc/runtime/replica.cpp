#include "runtime/replica.h"

#include "runtime/cancellation.h"
#include "runtime/copy_bytes.h"
#include "runtime/require.h"
#include "runtime/scratch.h"

namespace popxl {
namespace {

// A kernel that runs for long polls by itself, between its tasks.
constexpr int kStepsPerPoll = 64;

}  // namespace

Replica::Replica(int index, const Plan& plan, std::span<const LoadedFunction> functions,
                 const HostStreams& streams, const Loans& loans, RunPhase& phase)
    : index_(index),
      functions_(functions),
      streams_(streams),
      loans_(loans),
      slots_(plan.slots.size()),
      loads_(streams.inputs.size()),
      stores_(streams.outputs.size()),
      phase_(phase),
      undo_log_(plan.undo.slots.size(), plan.undo.capacity),
      saves_all_(plan.undo.saves_all) {
  frames_.reserve(functions.size());
}

void Replica::restart() {
  frames_.assign(1, {&functions_.back(), 0, 1, saves_all_});
  undo_log_.clear();
  borrowed_.clear();
  std::fill(loads_.begin(), loads_.end(), 0);
  std::fill(stores_.begin(), stores_.end(), 0);
  release();
}

void Replica::advance() {
  for (int64_t step = 1; !frames_.empty(); ++step) {
    if (step % kStepsPerPoll == 0) poll_cancellation();
    Frame& frame = frames_.back();
    if (frame.next == frame.function->body.size()) {
      frame.next = 0;
      if (--frame.remaining == 0 || (frame.condition && !*frame.condition)) {
        frames_.pop_back();
        continue;
      }
      for (size_t i = 0; i < frame.steps.size(); ++i) slots_[frame.function->parameters[i]] += frame.steps[i];
      continue;
    }
    if (!phase_.committed() && !prepare_writes(frame)) {
      awaits_commit_ = true;
      return;
    }
    const Instruction& instruction = frame.function->body[frame.next++];
    if (!std::visit([this](const auto& form) { return execute(form); }, instruction)) {
      waiting_at_ = &instruction;
      return;
    }
  }
}

bool Replica::prepare_writes(const Frame& frame) {
  for (const Footprint& write : frame.function->persistent_writes[frame.next]) {
    const int region = undo_log_.region_of(write.base(slots()));
    if (region < 0) continue;
    if (frame.stop_follows || frame.next < frame.function->stops_end) {
      if (undo_log_.save(region, write, slots())) continue;
    } else if (streams_.replicas > 1 && functions_.back().stops_end > 0) {
      return false;
    }
    if (!phase_.commit()) throw Cancelled{};
    break;
  }
  return true;
}

bool Replica::execute(const std::unique_ptr<Kernel>& kernel) {
  Scratch::release_all();
  kernel->run(slots());
  return true;
}

bool Replica::execute(const Call& call) {
  const LoadedFunction& callee = functions_[call.function];
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    slots_[callee.parameters[i]] = slots_[call.arguments[i].slot] + call.arguments[i].offset;
  }
  const Frame& caller = frames_.back();
  const bool stop_follows = caller.stop_follows || caller.next < caller.function->stops_end || call.count > 1;
  if (call.count > 0) frames_.push_back({&callee, 0, call.count, stop_follows, nullptr, call.steps});
  return true;
}

bool Replica::execute(const While& loop) {
  const char* condition = loop.condition.data(slots());
  if (*condition && loop.call.count > 0) {
    execute(loop.call);
    frames_.back().condition = condition;
  }
  return true;
}

bool Replica::execute(const Branch& branch) {
  return execute(*branch.condition.data(slots()) ? branch.then_call : branch.else_call);
}

bool Replica::execute(const HostLoad& load) {
  const int64_t bytes = load.target.bytes(), transfer = loads_[load.stream]++;
  if (transfer >= streams_.transfers) return false;
  char* source = transfer_slot(streams_.inputs[load.stream], transfer, bytes);
  if (load.borrow) {
    slots_[load.target.slot] = source;
  } else {
    copy_bytes(load.target.data(slots()), source, bytes);
  }
  return true;
}

bool Replica::execute(const HostStore& store) {
  const int64_t bytes = store.source.bytes(), transfer = stores_[store.stream]++;
  if (transfer >= streams_.transfers) return false;
  copy_bytes(transfer_slot(streams_.outputs[store.stream], transfer, bytes), store.source.data(slots()),
             bytes);
  return true;
}

bool Replica::execute(const EntryLoad& load) {
  uint32_t index;
  std::memcpy(&index, load.offset.data(slots()), sizeof index);
  require(index < load.sources.elements(), "an offset lies outside its table");
  const int64_t bytes = load.target.bytes();
  std::span<char> entry(load.table.data(slots()) + index * bytes, static_cast<size_t>(bytes));
  const Loan* loan = nullptr;
  if (const int32_t source = reinterpret_cast<const int32_t*>(load.sources.data(slots()))[index]) {
    const auto found = loans_.find(source);
    require(found != loans_.end(), "an entry has an unknown loan");
    loan = &found->second;
    entry = loan->entry(index, bytes, std::min<int64_t>(size_of(load.table.dtype), 8));
  }
  if (load.borrow) {
    slots_[load.target.slot] = entry.data();
    if (loan && !loan->file.empty()) borrowed_[load.target.slot] = {loan, entry};
  } else {
    copy_bytes(load.target.data(slots()), entry.data(), bytes);
    if (loan) loan->release(entry);
  }
  return true;
}

bool Replica::execute(const EntryRelease& release) {
  if (const auto node = borrowed_.extract(release.slot)) node.mapped().first->release(node.mapped().second);
  return true;
}

bool Replica::execute(const Suspend& suspend) {
  return suspend.condition && !*suspend.condition->data(slots());
}

char* Replica::transfer_slot(char* array, int64_t transfer, int64_t bytes) const {
  return array + (transfer * streams_.replicas + index_) * bytes;
}

}  // namespace popxl
