#include "runtime/replica.h"

#include "runtime/cancellation.h"
#include "runtime/copy_bytes.h"

namespace popxl {
namespace {

// A kernel that runs for long polls by itself, between its tasks.
constexpr int kStepsPerPoll = 64;

}  // namespace

Replica::Replica(int index, size_t slots, std::span<const LoadedFunction> functions,
                 const HostStreams& streams)
    : index_(index),
      functions_(functions),
      streams_(streams),
      slots_(slots),
      loads_(streams.inputs.size()),
      stores_(streams.outputs.size()) {
  frames_.reserve(functions.size());
}

void Replica::restart() {
  frames_.assign(1, {&functions_.back(), 0, 1});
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
    const Instruction& instruction = frame.function->body[frame.next++];
    if (!std::visit([this](const auto& form) { return execute(form); }, instruction)) {
      waiting_at_ = &instruction;
      return;
    }
  }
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
  if (call.count > 0) frames_.push_back({&callee, 0, call.count});
  return true;
}

bool Replica::execute(const Branch& branch) {
  return execute(*branch.condition.data(slots()) ? branch.then_call : branch.else_call);
}

bool Replica::execute(const HostLoad& load) {
  const int64_t bytes = load.target.bytes();
  char* source = next_transfer(streams_.inputs[load.stream], loads_[load.stream], bytes);
  if (load.borrow) {
    slots_[load.target.slot] = source;
  } else {
    copy_bytes(load.target.data(slots()), source, bytes);
  }
  return true;
}

bool Replica::execute(const HostStore& store) {
  const int64_t bytes = store.source.bytes();
  copy_bytes(next_transfer(streams_.outputs[store.stream], stores_[store.stream], bytes),
             store.source.data(slots()), bytes);
  return true;
}

bool Replica::execute(const Suspend& suspend) {
  return suspend.condition && !*suspend.condition->data(slots());
}

char* Replica::next_transfer(char* array, int64_t& cursor, int64_t bytes) const {
  return array + (cursor++ % streams_.transfers * streams_.replicas + index_) * bytes;
}

}  // namespace popxl
