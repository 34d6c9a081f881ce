// The engine's Python module. _popxl_engine.pyi documents it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <chrono>
#include <set>
#include <thread>
#include <tuple>

#include "kernels/map_check.h"
#include "kernels/native.h"
#include "runtime/cancellation.h"
#include "runtime/executor.h"
#include "runtime/isa.h"
#include "runtime/require.h"
#include "runtime/thread_pool.h"

namespace py = pybind11;
using namespace popxl;

namespace pybind11::detail {

// Lets Python pass a plain tuple for a struct, which is several times cheaper than a bound class.
template <class Struct, class... Fields>
struct tuple_as_struct {
  PYBIND11_TYPE_CASTER(Struct, const_name("tuple"));

  bool load(handle source, bool convert) {
    make_caster<std::tuple<Fields...>> fields;
    if (!fields.load(source, convert)) return false;
    value = std::apply([](auto&&... field) { return Struct{std::move(field)...}; },
                       cast_op<std::tuple<Fields...>>(std::move(fields)));
    return true;
  }
};

template <>
struct type_caster<DType> {
  PYBIND11_TYPE_CASTER(DType, const_name("str"));

  bool load(handle source, bool) {
    if (!isinstance<str>(source)) return false;
    value = parse_dtype(source.cast<std::string_view>());
    return true;
  }
};

template <>
struct type_caster<Operand> : tuple_as_struct<Operand, int, int64_t, DType, Dims, Dims> {};
template <>
struct type_caster<MapStep> : tuple_as_struct<MapStep, std::string, DType, std::vector<int>> {};
template <>
struct type_caster<MapSpec> : tuple_as_struct<MapSpec, std::vector<Operand>, std::vector<MapStep>,
                                              std::vector<int>, std::vector<Operand>> {};
template <>
struct type_caster<Address> : tuple_as_struct<Address, int, int64_t> {};
template <>
struct type_caster<Call> : tuple_as_struct<Call, int, std::vector<Address>, int64_t> {};

}  // namespace pybind11::detail

namespace {

constexpr int kHoldsObjects = 1;  // NumPy's NPY_ITEM_HASOBJECT

std::span<char> memory_of(const py::array& array, bool written) {
  require(array.flags() & py::array::c_style, "an array is not contiguous");
  require(array.flags() & py::detail::npy_api::NPY_ARRAY_ALIGNED_, "an array is misaligned");
  require(!(array.dtype().flags() & kHoldsObjects), "an array holds Python objects");
  require(array.writeable() || !written, "an array is read-only");
  return {static_cast<char*>(const_cast<void*>(array.data())), static_cast<size_t>(array.nbytes())};
}

std::vector<std::span<char>> memories_of(const std::vector<py::array>& arrays, bool written) {
  std::vector<std::span<char>> memories;
  for (const py::array& array : arrays) memories.push_back(memory_of(array, written));
  return memories;
}

// Releases the GIL. Python ends a daemon thread that asks for it during shutdown by unwinding its stack,
// which would abort the process, so such a thread sleeps here until the process has gone.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() { lock(); }

  template <class Predicate>
  bool call_locked(const Predicate& predicate) {
    lock();
    const bool answer = predicate();
    state_ = PyEval_SaveThread();
    return answer;
  }

 private:
  struct SleepIfUnwound {
    bool returned = false;
    ~SleepIfUnwound() {
      while (!returned) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  };

  // Not inlined into a destructor, where unwinding would terminate without running the guard.
  [[gnu::noinline]] void lock() {
    SleepIfUnwound guard;
    PyEval_RestoreThread(state_);
    guard.returned = true;
  }

  PyThreadState* state_;
};

// An Executor with the arrays that it points into.
class HostedExecutor {
 public:
  HostedExecutor(const Plan& plan, bool timed) : executor_(plan, timed) {}

  void bind(int slot, int replica, const py::array& array) {
    idle().bind(slot, replica, memory_of(array, false), array.writeable());
    py::object& held = bound_[{slot, replica}];
    if (held) forget_copies(py::reinterpret_borrow<py::array>(held));
    held = array;
  }

  void lend(int32_t number, const py::array& entries, int64_t first, const std::optional<py::array>& file) {
    idle().lend(number,
                {memory_of(entries, false), first, file ? memory_of(*file, false) : std::span<char>()});
    lent_[number] = py::make_tuple(entries, file);
  }

  bool run(std::vector<py::array> inputs, std::vector<py::array> outputs, int64_t transfers,
           bool defers_signal) {
    idle().start(memories_of(inputs, false), memories_of(outputs, true), transfers);
    defers_signal_ = defers_signal;
    deferred_.reset();
    inputs_ = std::move(inputs);
    outputs_ = std::move(outputs);
    return resume();
  }

  bool resume() {
    Executor& executor = idle();
    running_ = true;
    bool finished = false;
    try {
      Unlocked unlocked;
      finished = executor.proceed([&] { return unlocked.call_locked([&] { return should_stop(); }); });
    } catch (const std::bad_alloc&) {
      running_ = false;
      py::set_error(PyExc_MemoryError, "this machine cannot provide the working memory that an op needs");
      throw py::error_already_set();
    } catch (...) {
      running_ = false;
      if (PyErr_Occurred()) throw py::error_already_set();  // what the signal handler raised
      throw;
    }
    running_ = false;
    if (PyErr_Occurred()) throw py::error_already_set();  // the run ended before it saw the signal
    if (finished) {
      inputs_.clear();
      outputs_.clear();
      if (deferred_) throw *std::exchange(deferred_, std::nullopt);
    }
    return finished;
  }

  void confirm() { idle().confirm(); }

  std::optional<int64_t> recover() {
    deferred_.reset();
    return idle().recover();
  }

  void keep_undo_in(const std::shared_ptr<UndoFile>& file) { idle().keep_undo_in(file); }

  int64_t saved_bytes() {
    int64_t bytes = 0;
    for (const Replica& replica : idle().replicas()) bytes += replica.undo_log().saved_bytes();
    return bytes;
  }

  py::list suspensions() {
    py::list found;
    const std::vector<Replica>& replicas = idle().replicas();
    for (size_t index = 0; index < replicas.size(); ++index) {
      const Suspend* suspend = replicas[index].waiting_at<Suspend>();
      if (!suspend) continue;
      py::list contents;
      for (const Operand& operand : suspend->operands) {
        contents.append(py::bytes(operand.data(replicas[index].slots()), operand.bytes()));
      }
      found.append(py::make_tuple(index, suspend->tag, contents));
    }
    return found;
  }

  py::list call_stack(size_t index) {
    const Replica& replica = idle().replicas().at(index);
    py::list stack;
    for (const Replica::Frame& frame : replica.frames())
      stack.append(py::make_tuple(replica.index_of(frame.function), frame.next, frame.remaining));
    return stack;
  }

  std::vector<std::optional<int64_t>> pending_exchanges() {
    std::vector<std::optional<int64_t>> tags;
    for (const Replica& replica : idle().replicas()) {
      const Exchange* exchange = replica.waiting_at<Exchange>();
      tags.push_back(exchange ? std::optional(exchange->tag) : std::nullopt);
    }
    return tags;
  }

  py::tuple exchange_memory(int replica) {
    const auto [source, target] = idle().exchange_memory(replica);
    const auto view = [owner = py::cast(this)](std::span<char> memory) {
      return py::array_t<uint8_t>(memory.size(), reinterpret_cast<uint8_t*>(memory.data()), owner);
    };
    return py::make_tuple(view(source), view(target));
  }

  void forget_copies(const py::array& memory) {
    idle().forget_copies(
        {static_cast<char*>(const_cast<void*>(memory.data())), static_cast<size_t>(memory.nbytes())});
  }

  void pass_exchange(int replica) { idle().pass_exchange(replica); }

  std::vector<int64_t> transfer_counts() {
    std::vector<int64_t> most;
    for (const Replica& replica : idle().replicas()) {
      most.resize(replica.loads().size() + replica.stores().size());
      auto entry = most.begin();
      for (const auto* counts : {&replica.loads(), &replica.stores()}) {
        for (int64_t count : *counts) {
          *entry = std::max(*entry, count);
          ++entry;
        }
      }
    }
    return most;
  }

  std::vector<double> kernel_seconds() { return idle().kernel_seconds(); }

 private:
  using Clock = std::chrono::steady_clock;

  // Runs the handlers of pending signals. What the first one raises may wait for the end of a committed run.
  bool should_stop() {
    if (PyErr_CheckSignals() != 0) {
      if (executor_.stop_undoably() || !defers_signal_ || deferred_) return true;
      deferred_.emplace();
      notice_due_ = Clock::now() + std::chrono::seconds(1);
    }
    if (deferred_ && Clock::now() >= notice_due_) {
      notice_due_ = Clock::time_point::max();
      PySys_WriteStderr(
          "popxl is finishing a run that has begun to update the weights. Press Ctrl-C again to abandon "
          "it.\n");
    }
    return false;
  }

  Executor& idle() {
    if (running_) throw std::runtime_error("the executor is already running");
    return executor_;
  }

  Executor executor_;
  std::map<std::pair<int, int>, py::object> bound_;
  std::map<int32_t, py::object> lent_;
  std::vector<py::array> inputs_;
  std::vector<py::array> outputs_;
  std::atomic<bool> running_ = false;
  bool defers_signal_ = false;
  std::optional<py::error_already_set> deferred_;
  Clock::time_point notice_due_;
};

// A Plan method that appends an instruction, made of its arguments, to the newest function.
template <class Form, class... Fields>
void append(Plan& plan, Fields... fields) {
  require(!plan.functions.empty(), "begin a function first");
  plan.functions.back().body.emplace_back(Form{std::move(fields)...});
}

std::map<std::string_view, std::set<std::string>> map_steps() {
  std::map<std::string_view, std::set<std::string>> steps;
  for (const StepDefinition& row : step_definitions()) steps[row.name].merge(dtype_names(row.kinds));
  return steps;
}

template <class T>
int numbered(std::vector<T>& items, T item) {
  items.push_back(std::move(item));
  return static_cast<int>(items.size()) - 1;
}

}  // namespace

PYBIND11_MODULE(_popxl_engine, module) {
  using Operands = std::vector<Operand>;

  module.attr("INDEX_SLOT") = kIndexSlot;
  module.def("map_steps", map_steps);
  module.def("step_loop", step_loop);
  module.def("supported_isas", supported_isas);
  module.def("active_isa", active_isa_name);
  module.def("set_active_isa", set_active_isa);
  module.def("thread_count", thread_count);
  module.def("set_thread_count", set_thread_count, py::call_guard<Unlocked>());

  py::class_<NativeCode, std::shared_ptr<NativeCode>>(module, "NativeCode")
      .def(py::init([](uintptr_t address, py::object owner) {
        return std::make_shared<NativeCode>(address, std::make_shared<py::object>(std::move(owner)));
      }))
      .def_readonly("number", &NativeCode::number);

  py::class_<Plan>(module, "Plan")
      .def(py::init([](int replicas) { return Plan{replicas, {}, {}, {}, {}, {}, {}, {}}; }))
      .def(
          "add_slot",
          [](Plan& plan, int64_t bytes, int64_t alignment, bool writable, bool external) {
            return numbered(plan.slots, Slot{bytes, alignment, writable, external});
          },
          py::arg("nbytes"), py::arg("alignment"), py::arg("writable"), py::arg("external"))
      .def("add_input", [](Plan& plan, int64_t bytes) { return numbered(plan.input_bytes, bytes); })
      .def("add_output", [](Plan& plan, int64_t bytes) { return numbered(plan.output_bytes, bytes); })
      .def("add_grouping",
           [](Plan& plan, Grouping groups) { return numbered(plan.groupings, std::move(groups)); })
      .def(
          "set_undo",
          [](Plan& plan, std::vector<int> slots, int64_t capacity, bool saves_all, bool awaits_confirmation) {
            plan.undo = {std::move(slots), capacity, saves_all, awaits_confirmation};
          },
          py::arg("slots"), py::arg("capacity"), py::arg("saves_all"), py::arg("awaits_confirmation"))
      .def("set_scratch",
           [](Plan& plan, int slot, int64_t bytes) {
             require(slot >= 0 && slot < std::ssize(plan.slots), "unknown slot");
             plan.slots[slot].bytes = bytes;
             plan.scratch = slot;
           })
      .def("begin_function",
           [](Plan& plan, std::vector<int> slots) {
             return numbered(plan.functions, Function{std::move(slots), {}});
           })
      .def("kernel", append<KernelSpec, std::string, Operands, Operands, std::map<std::string, Attribute>,
                            std::optional<MapSpec>>)
      .def("call", append<Call, Call>)
      .def("stepping_call", append<Call, int, std::vector<Address>, int64_t, Dims>)
      .def("loop", append<While, Operand, Call>)
      .def("branch", append<Branch, Operand, Call, Call>)
      .def("host_load", append<HostLoad, int, Operand, bool>)
      .def("host_store", append<HostStore, int, Operand>)
      .def("entry_load", append<EntryLoad, Operand, Operand, Operand, Operand, bool>)
      .def("entry_release", append<EntryRelease, int>)
      .def("exchange", append<Exchange, int, Operand, Operand, int64_t>)
      .def("permute", append<Exchange, int, Operand, Operand, int64_t, std::vector<int>>)
      .def("suspend", append<Suspend, std::optional<Operand>, Operands, int64_t>);

  py::class_<UndoFile, std::shared_ptr<UndoFile>>(module, "UndoFile")
      .def(py::init<int>())
      .def("seconds_writing", &UndoFile::seconds_writing);

  py::class_<HostedExecutor>(module, "Executor")
      .def(py::init<const Plan&, bool>(), py::arg("plan"), py::arg("timed") = false)
      .def("bind", &HostedExecutor::bind)
      .def("lend", &HostedExecutor::lend)
      .def("forget_copies", &HostedExecutor::forget_copies)
      .def("run", &HostedExecutor::run, py::arg("inputs"), py::arg("outputs"), py::arg("transfers"),
           py::arg("defers_signal") = false)
      .def("confirm", &HostedExecutor::confirm)
      .def("recover", &HostedExecutor::recover)
      .def("keep_undo_in", &HostedExecutor::keep_undo_in)
      .def("saved_bytes", &HostedExecutor::saved_bytes)
      .def("resume", &HostedExecutor::resume)
      .def("suspensions", &HostedExecutor::suspensions)
      .def("call_stack", &HostedExecutor::call_stack)
      .def("pending_exchanges", &HostedExecutor::pending_exchanges)
      .def("exchange_memory", &HostedExecutor::exchange_memory)
      .def("pass_exchange", &HostedExecutor::pass_exchange)
      .def("kernel_seconds", &HostedExecutor::kernel_seconds)
      .def("transfer_counts", &HostedExecutor::transfer_counts);
}
