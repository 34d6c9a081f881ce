#include "runtime/plan.h"

#include <algorithm>
#include <bit>

#include "runtime/require.h"

namespace popxl {
namespace {

// Keeps every product and sum of sizes and offsets far from overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 48;

template <class T>
const T& item(const std::vector<T>& items, int index, const char* expectation) {
  require(index >= 0 && static_cast<size_t>(index) < items.size(), expectation);
  return items[index];
}

int64_t bounded_product(int64_t a, int64_t b) {
  int64_t product;
  require(!__builtin_mul_overflow(a, b, &product) && product >= -kMaxBytes && product <= kMaxBytes,
          "an operand is too large");
  return product;
}

void check_shape(const Operand& operand) {
  require(operand.shape.size() == operand.strides.size(), "an operand needs one stride per axis");
  require(operand.shape.size() <= kMaxRank, "an operand has too many axes");
  require(operand.offset >= -kMaxBytes && operand.offset <= kMaxBytes, "an operand's offset is too large");
  int64_t elements = 1;
  for (int axis = 0; axis < operand.rank(); ++axis) {
    require(operand.shape[axis] >= 0, "an operand has a negative extent");
    const int64_t extent = std::max<int64_t>(operand.shape[axis], 1);
    elements = bounded_product(elements, extent);
    bounded_product(extent, operand.strides[axis]);
  }
}

void check_grouping(const Grouping& grouping, int replicas) {
  std::vector<int> members;
  for (const std::vector<int>& group : grouping) {
    require(group.size() == grouping[0].size(), "groups must be of one size");
    members.insert(members.end(), group.begin(), group.end());
  }
  std::erase(members, kInOtherProcess);
  std::sort(members.begin(), members.end());
  require(members.size() == static_cast<size_t>(replicas), "a grouping must hold each replica once");
  for (int replica = 0; replica < replicas; ++replica) {
    require(members[replica] == replica, "a grouping must hold each replica once");
  }
}

class Validator {
 public:
  explicit Validator(const Plan& plan) : plan_(plan), owner_(plan.slots.size(), -1) {}

  void check_function(int index) {
    function_ = index;
    for (int parameter : plan_.functions[index].parameters) claim(parameter);
    for (const auto& instruction : plan_.functions[index].body) std::visit(*this, instruction);
  }

  void operator()(const KernelSpec& kernel) {
    for (const Operand& operand : kernel.reads) check(operand, false);
    for (const Operand& operand : kernel.writes) check(operand, true);
    if (!kernel.map) return;
    for (const Operand& operand : kernel.map->inputs) {
      operand.slot == kIndexSlot ? check_shape(operand) : check(operand, false);
    }
    for (const Operand& operand : kernel.map->outputs) check(operand, true);
  }

  void operator()(const Call& call) {
    require(call.function >= 0 && call.function < function_, "a function may call only earlier ones");
    require(call.count >= 0, "a call count cannot be negative");
    const std::vector<int>& parameters = plan_.functions[call.function].parameters;
    require(call.arguments.size() == parameters.size(), "a call needs one argument per parameter");
    require(call.steps.size() <= parameters.size(), "a call has more steps than arguments");
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Slot& parameter = plan_.slots[parameters[i]];
      const auto [slot, offset] = call.arguments[i];
      require(offset >= 0 && offset <= kMaxBytes, "an argument lies outside its slot");
      check_range(slot, offset, offset + parameter.bytes, parameter.alignment, parameter.writable);
      if (i >= call.steps.size() || call.count < 2) continue;
      const int64_t last = offset + bounded_product(call.steps[i], call.count - 1);
      require(call.steps[i] % parameter.alignment == 0, "an operand is misaligned");
      check_range(slot, last, last + parameter.bytes, parameter.alignment, parameter.writable);
    }
  }

  void operator()(const While& loop) {
    check_condition(loop.condition);
    (*this)(loop.call);
  }

  void operator()(const Branch& branch) {
    check_condition(branch.condition);
    (*this)(branch.then_call);
    (*this)(branch.else_call);
  }

  void operator()(const HostLoad& load) {
    const int64_t bytes = item(plan_.input_bytes, load.stream, "unknown input stream");
    if (load.borrow) {
      const Slot& slot = claim(load.target.slot);
      require(!slot.writable && slot.bytes == bytes && bytes % slot.alignment == 0,
              "a borrowed slot must be read-only and one transfer long");
    }
    require(check_block(load.target, !load.borrow) == bytes, "a load must move one whole transfer");
  }

  void operator()(const EntryLoad& load) {
    if (load.borrow) require(!claim(load.target.slot).writable, "a borrowed slot must be read-only");
    const int64_t bytes = check_block(load.target, !load.borrow), total = check_block(load.table, false);
    const Slot& slot = plan_.slots[load.target.slot];
    require(!load.borrow ||
                (slot.bytes == bytes && slot.alignment <= std::min<int64_t>(size_of(load.table.dtype), 8)),
            "a borrowed slot must be one entry long, and aligned as an element is");
    check_block(load.sources, false);
    require(bytes > 0 && total % bytes == 0 && load.table.dtype == load.target.dtype,
            "a load must move one whole entry");
    require(load.sources.dtype == DType::Int32 && load.sources.elements() == total / bytes,
            "a table needs an int32 source for each entry");
    require(check_block(load.offset, false) == 4, "an entry's offset has four bytes");
  }

  void operator()(const EntryRelease& release) { item(plan_.slots, release.slot, "unknown slot"); }

  void operator()(const HostStore& store) {
    require(
        check_block(store.source, false) == item(plan_.output_bytes, store.stream, "unknown output stream"),
        "a store must move one whole transfer");
  }

  void operator()(const Exchange& exchange) {
    const auto members =
        static_cast<int64_t>(item(plan_.groupings, exchange.grouping, "unknown grouping")[0].size());
    const int64_t sent = check_block(exchange.source, false), received = check_block(exchange.target, true);
    if (exchange.senders.empty()) {
      require(received % members == 0 && (sent == received || sent == received / members),
              "an exchange must send one part or as many as it receives");
    } else {
      require(sent == received, "a permutation must send as much as it receives");
      require(
          std::ssize(exchange.senders) == members &&
              std::ranges::all_of(exchange.senders, [&](int rank) { return rank >= 0 && rank < members; }),
          "a permutation needs a sender in the group for each member");
    }
    const int64_t gap = exchange.target.offset - exchange.source.offset;
    require(exchange.source.slot != exchange.target.slot || gap >= sent || -gap >= received,
            "an exchange's source and target overlap");
  }

  void operator()(const Suspend& suspend) {
    if (suspend.condition) check_condition(*suspend.condition);
    for (const Operand& operand : suspend.operands) check_block(operand, false);
  }

 private:
  // From here on the current function, and no other, may use the slot.
  const Slot& claim(int index) {
    const Slot& slot = item(plan_.slots, index, "unknown slot");
    require(!slot.external && owner_[index] < 0, "a slot is bound in two ways");
    owner_[index] = function_;
    return slot;
  }

  void check_range(int index, int64_t begin, int64_t end, int64_t alignment, bool written) {
    const Slot& slot = item(plan_.slots, index, "unknown slot");
    require(slot.external || owner_[index] == function_, "a slot is used before it is bound");
    require(slot.writable || !written, "a read-only slot is written");
    require(begin >= 0 && end <= slot.bytes, "an operand lies outside its slot");
    require(slot.alignment % alignment == 0 && begin % alignment == 0, "an operand is misaligned");
  }

  void check(const Operand& operand, bool written) {
    check_shape(operand);
    const int64_t size = size_of(operand.dtype);
    int64_t begin = operand.offset, end = operand.offset;
    if (operand.elements() > 0) {
      end += size;
      for (int axis = 0; axis < operand.rank(); ++axis) {
        const int64_t reach = (operand.shape[axis] - 1) * operand.strides[axis] * size;
        (reach < 0 ? begin : end) += reach;
      }
    }
    check_range(operand.slot, begin, end, std::min<int64_t>(size, 8), written);
  }

  int64_t check_block(const Operand& operand, bool written) {
    check(operand, written);
    require(operand.contiguous(), "a transfer needs a contiguous operand");
    return operand.bytes();
  }

  void check_condition(const Operand& condition) {
    require(check_block(condition, false) == 1 && condition.dtype == DType::Bool, "a condition is one bool");
  }

  const Plan& plan_;
  std::vector<int> owner_;
  int function_ = 0;
};

}  // namespace

void validate(const Plan& plan) {
  require(plan.replicas >= 1, "a plan needs a replica");
  require(!plan.functions.empty() && plan.functions.back().parameters.empty(),
          "a plan ends with an entry function that has no parameters");
  for (const Slot& slot : plan.slots) {
    require(slot.bytes >= 0 && slot.bytes <= kMaxBytes, "a slot's size is out of range");
    require(slot.alignment >= 1 && std::has_single_bit(static_cast<uint64_t>(slot.alignment)),
            "a slot's alignment must be a power of two");
  }
  for (const auto* streams : {&plan.input_bytes, &plan.output_bytes}) {
    for (int64_t bytes : *streams)
      require(bytes >= 0 && bytes <= kMaxBytes, "a stream's size is out of range");
  }
  for (const Grouping& grouping : plan.groupings) check_grouping(grouping, plan.replicas);
  for (int slot : plan.undo.slots) {
    const Slot& undone = item(plan.slots, slot, "unknown slot");
    require(undone.external && undone.writable, "only a writable external slot can be undone");
  }
  if (plan.scratch) {
    const Slot& scratch = item(plan.slots, *plan.scratch, "unknown slot");
    require(scratch.external && scratch.writable && !std::ranges::count(plan.undo.slots, *plan.scratch),
            "the scratch slot must be writable, external and not undone");
  }
  require(plan.undo.capacity >= 0, "an undo log's capacity cannot be negative");
  Validator validator(plan);
  for (size_t index = 0; index < plan.functions.size(); ++index)
    validator.check_function(static_cast<int>(index));
}

}  // namespace popxl
