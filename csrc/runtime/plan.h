// A program as the engine receives it, and its validation.
#pragma once

#include <variant>
#include <vector>

#include "runtime/kernel.h"

namespace popxl {

// A named base address. The host binds it, or a call does, or a load that borrows.
struct Slot {
  int64_t bytes;
  int64_t alignment;
  bool writable;
  bool external;  // bound by the host
};

struct Address {
  int slot;
  int64_t offset;
};

// Binds the function's parameters, then runs it `count` times.
struct Call {
  int function;
  std::vector<Address> arguments;
  int64_t count;
  Dims steps = {};  // the bytes by which the leading arguments move from one pass to the next
};

// Makes the call's passes only for as long as the condition holds, which it tests before each.
struct While {
  Operand condition;
  Call call;
};

struct Branch {
  Operand condition;
  Call then_call;
  Call else_call;
};

// With `borrow`, the target's slot is pointed at the host's array and nothing is copied.
struct HostLoad {
  int stream;
  Operand target;
  bool borrow;
};

// Reads one entry of a table. Where the entry's int32 in `sources` is not 0, it is the number of the Loan
// that has the entry instead. With `borrow`, the target's slot is pointed at the entry and nothing is copied.
struct EntryLoad {
  Operand table;
  Operand sources;
  Operand offset;
  Operand target;
  bool borrow;
};

// Comes after the last use of what an EntryLoad borrowed, which need then stay in memory no longer.
struct EntryRelease {
  int slot;
};

struct HostStore {
  int stream;
  Operand source;
};

// Part j of each member's target comes from member j's source: all of it if the source is one part long (an
// all-gather), otherwise the part numbered like the receiver (an all-to-all). Members must agree on `tag`.
struct Exchange {
  int grouping;
  Operand source;
  Operand target;
  int64_t tag;
  std::vector<int> senders = {};  // if not empty: by rank, the one member whose source is the whole target
};

// Returns to the host, if there is no condition or it holds. The host may read `operands` and resume.
struct Suspend {
  std::optional<Operand> condition;
  std::vector<Operand> operands;
  int64_t tag;
};

template <class KernelForm>
using InstructionOf = std::variant<KernelForm, Call, While, Branch, HostLoad, HostStore, EntryLoad,
                                   EntryRelease, Exchange, Suspend>;

struct Function {
  std::vector<int> parameters;  // slots
  std::vector<InstructionOf<KernelSpec>> body;
};

// Lists each group's replicas in rank order. The host completes the exchanges of a group with a member that
// runs in another process.
using Grouping = std::vector<std::vector<int>>;
constexpr int kInOtherProcess = -1;

// How a run that stops early is undone. A write to one of `slots` is saved first if a Suspend or a loop may
// still come after it. The first write that is not saved commits the run, which can then only be finished.
struct UndoPolicy {
  std::vector<int> slots;            // external ones, whose contents outlast a run
  int64_t capacity = 0;              // the bytes that one replica may save
  bool saves_all = false;            // for a plan that can fail anywhere
  bool awaits_confirmation = false;  // a finished run can be undone until the host confirms it
};

struct Plan {
  int replicas = 1;
  std::vector<Slot> slots;
  std::vector<Function> functions;   // callees first; the last is the entry
  std::vector<int64_t> input_bytes;  // per stream, for one transfer of one replica
  std::vector<int64_t> output_bytes;
  std::vector<Grouping> groupings;
  UndoPolicy undo;
  // An external slot whose contents a replica no longer needs when it waits. The replicas pool the memory
  // that is bound to it, so only as much is touched as there are threads.
  std::optional<int> scratch;
};

// Throws unless every access of the plan stays inside memory that is bound, aligned and open to it.
void validate(const Plan& plan);

}  // namespace popxl
