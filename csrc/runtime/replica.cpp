#include "runtime/replica.h"

#include "runtime/cancellation.h"
#include "runtime/copy_bytes.h"

namespace popxl {
namespace {

// A kernel that runs for long polls by itself, between its tasks.
constexpr int kStepsPerPoll = 64;

}  // namespace

Replica::Replica(int index, const Plan& plan, std::span<const LoadedFunction> functions,
                 const HostStreams& streams, RunPhase& phase)
    : index_(index),
      functions_(functions),
      streams_(streams),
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
      if (--frame.remaining == 0) frames_.pop_back();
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
  if (call.count > 0) frames_.push_back({&callee, 0, call.count, stop_follows});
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

bool Replica::execute(const Suspend& suspend) {
  return suspend.condition && !*suspend.condition->data(slots());
}

char* Replica::transfer_slot(char* array, int64_t transfer, int64_t bytes) const {
  return array + (transfer * streams_.replicas + index_) * bytes;
}

}  // namespace popxl
