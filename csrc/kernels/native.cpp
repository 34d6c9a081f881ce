// The `native` kernel, which calls a compiled function on the rows of its operands.
#include "kernels/native.h"

#include <utility>

#include "kernels/map_check.h"
#include "runtime/cancellation.h"
#include "runtime/require.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

// Never destroyed, since code may outlive static destructors.
std::map<int64_t, NativeCode*>& living_code() {
  static auto* by_number = new std::map<int64_t, NativeCode*>;
  return *by_number;
}

int64_t next_number = 0;

// An exception must not pass through code that has no unwinding tables.
int32_t should_stop() noexcept {
  Cancellation* cancellation = Cancellation::current();
  return cancellation && cancellation->requested();
}

void run_step(Loop loop, void* target, const void* a, const void* b, int64_t count) noexcept {
  static constexpr PlaceIndices kIndices{0, {1, 2}};
  const auto place = [](const void* data) { return Place{reinterpret_cast<int64_t>(data), 0, 0}; };
  const Place places[] = {place(target), place(a), place(b)};
  loop(places, kIndices, {1, count});
}

thread_local Scratch workspace;

class Native final : public Kernel {
 public:
  explicit Native(const KernelSpec& spec)
      : rows_(spec.attribute<int64_t>("rows")),
        rows_per_task_(spec.attribute<int64_t>("rows_per_task")),
        scratch_bytes_(spec.attribute<int64_t>("scratch_bytes")) {
    const auto found = living_code().find(spec.attribute<int64_t>("code"));
    require(found != living_code().end(), "no living code has this number");
    code_ = found->second->shared_from_this();
    require(!spec.map, "it takes no map");
    require(rows_ >= 1 && rows_ <= kMost && rows_per_task_ >= 1 && rows_per_task_ <= kMost,
            "it needs at least one row, and one for each task");
    require(scratch_bytes_ >= 0 && scratch_bytes_ <= kMost, "its scratch memory is out of range");
    for (const Operand& operand : spec.reads) {
      const std::string key = "sources" + std::to_string(operands_.size());
      add(operand, spec.attributes.contains(key) ? spec.attribute<Dims>(key) : Dims{});
    }
    for (const Operand& operand : spec.writes) add(operand, {});
  }

  void run(Slots slots) const override {
    parallel_for((rows_ + rows_per_task_ - 1) / rows_per_task_, [&](int64_t task) {
      const int64_t padded = (scratch_bytes_ + 63) / 64 * 64;
      char* scratch = workspace.reserve<char>(padded + operands_.size() * sizeof(OperandRows));
      auto* const operands = reinterpret_cast<OperandRows*>(scratch + padded);
      OperandRows* next = operands;
      for (const auto& [slot, offset, stride, sources] : operands_)
        *next++ = {slots[slot] + offset, stride, sources.data()};
      const int64_t begin = task * rows_per_task_;
      if (call(operands, begin, std::min(rows_, begin + rows_per_task_), scratch)) throw Cancelled{};
    });
  }

 private:
  static constexpr int64_t kMost = int64_t{1} << 48;

  struct Rows {
    int slot;
    int64_t offset, stride;  // in bytes
    Dims sources;
  };

  void add(const Operand& operand, Dims sources) {
    require(operand.rank() >= 1 && (sources.empty() ? operand.shape[0] : std::ssize(sources)) == rows_,
            "an operand needs a row, or a source, for each row");
    for (int64_t source : sources) require(source >= 0 && source < operand.shape[0], "a source is not a row");
    const int64_t stride = operand.elements() ? operand.strides[0] * size_of(operand.dtype) : 0;
    operands_.push_back({operand.slot, operand.offset, stride, std::move(sources)});
  }

  // Clang's check of a function's type reads the bytes before it, which such code does not have.
#if defined(__clang__)
  [[clang::no_sanitize("function")]]
#endif
  int32_t call(const OperandRows* operands, int64_t begin, int64_t end, char* scratch) const {
    return code_->function(operands, begin, end, scratch, should_stop, run_step);
  }

  int64_t rows_;
  int64_t rows_per_task_;
  int64_t scratch_bytes_;
  std::shared_ptr<const NativeCode> code_;
  std::vector<Rows> operands_;
};

const KernelRegistration registration("native", construct<Native>);

Loop find_step_loop(std::string_view name, DType dtype, DType result) {
  if (name == "cast") return find_move_loop(LoopKey{MapOp::Cast, dtype, result});
  if (name == "round_to_odd")
    return size_of(dtype) < 4 ? nullptr : find_wide_loop({MapOp::CastToOdd, dtype, result});
  for (const StepDefinition& row : step_definitions()) {
    if (row.name != name || !row.find_loop || !is_in(dtype, row.kinds)) continue;
    const LoopKey key{row.op, dtype, result};
    const Loop loop = step_table().rows[&row - step_definitions().data()].find_loop(key);
    return loop ? loop : row.find_loop(key);
  }
  return nullptr;
}

}  // namespace

NativeCode::NativeCode(uintptr_t address, std::shared_ptr<void> owner)
    : function(reinterpret_cast<RowsFunction>(address)), number(next_number++), owner_(std::move(owner)) {
  require(address != 0, "native code needs an address");
  living_code()[number] = this;
}

NativeCode::~NativeCode() { living_code().erase(number); }

uintptr_t step_loop(std::string_view name, DType dtype, DType result) {
  const Loop loop = find_step_loop(name, dtype, result);
  require(loop, "the engine has no such loop");
  return reinterpret_cast<uintptr_t>(loop);
}

}  // namespace popxl
