// The C interface: compiles the model, holds the IPUs, and serves its streams.
#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <poplar/Engine.hpp>
#include <poplar/Executable.hpp>
#include <poplar/StreamCallback.hpp>
#include <poplar/exceptions.hpp>
#include <sstream>
#include <stdexcept>

#include "model.h"
#include "popxl_program.h"
#include "storage.h"
#include "target.h"

namespace {

using popxl::Bytes;
using popxl::Fifo;
using popxl::Model;

thread_local std::string lastError;

template <class Action>
int guarded(Action action) {
  try {
    action();
    return 0;
  } catch (const poplar::poplar_error& error) {
    lastError = error.what();
  } catch (const std::exception& error) {  // PopLibs' errors are among these
    lastError = error.what();
  } catch (...) {
    lastError = "an unknown exception";
  }
  return 1;
}

struct Run {
  const void* const* inputs;
  void* const* outputs;
  std::size_t transfers;
  popxl_host_call hostCall;
  void* context;
};

// How far a stream of one replica has got in this run. An input may have handed out more than was used.
struct Cursor {
  std::size_t served = 0, used = 0;
};

struct Failure {
  unsigned call, checksReached;  // `call` counts from 1, and is 0 if no check failed
};

}  // namespace

struct popxl_program {
  popxl_program(const char* constants, std::size_t bytes, const char* const* options)
      : description_(popxl::describe()),
        machine(description_.ipusPerReplica * description_.replicas),
        model_(machine.target, description_),
        constants_(constants, constants + bytes) {
    popxl::Options all = description_.engineOptions;
    for (; options && options[0] && options[1]; options += 2) all[options[0]] = options[1];
    options_ = popxl::flagsOf(all);
    popxl::build(model_);
    programs_ = model_.finish();
    for (const popxl::Span& span : model_.constants) bytes -= span.bytes;
    if (bytes) throw std::runtime_error("the constants are not this program's");
  }

  ~popxl_program() {
    guarded([&] { detach(); });
  }

  void compile(popxl_bytes_sink keep, void* context) {
    poplar::Executable executable = poplar::compileGraph(model_.top(), programs_, options_);
    if (keep) {
      std::stringstream stream;
      executable.serialize(stream);
      const std::string bytes = stream.str();
      keep(context, bytes.data(), bytes.size());
    }
    start(std::move(executable));
  }

  void restore(const char* data, std::size_t bytes) {
    std::istringstream stream(std::string(data, bytes));
    start(poplar::Executable::deserialize(stream));
  }

  void attach() {
    if (attached_) return;
    if (!engine_) throw std::runtime_error("the program is not compiled");
    attached_ = &machine.attach();
    try {
      load();
    } catch (...) {
      detach();
      throw;
    }
  }

  void detach() {
    memory_.reset();
    if (poplar::Device* device = std::exchange(attached_, nullptr)) device->detach();
  }

  popxl::Memory& memory() {
    if (!memory_) throw std::runtime_error("the program is not attached");
    return *memory_;
  }

  void run(const Run& run, std::size_t* counts) {
    if (!run.transfers) throw std::runtime_error("a run needs room for at least one transfer");
    memory().toDevice();
    for (std::size_t i = 0; i < cursors_.size(); ++i) {
      // Connecting again makes Poplar drop what it prefetched from the last run's arrays.
      if (cursors_[i].served != cursors_[i].used) connect(i / replicas(), i % replicas());
      cursors_[i] = {};
    }
    arrived_.assign(model_.hostCalls.size() * replicas(), 0);
    failures_.assign(replicas(), {});
    replies_.assign(replicas(), {});
    lacksReply_ = false;
    run_ = run;
    const int status = guarded([&] { engine_->run(Model::kMain); });
    run_ = {};
    if (status) throw std::runtime_error(lastError);
    if (counts) count(counts);
    reportFailure(run);
    if (lacksReply_) throw std::runtime_error("the host gave no reply to a call that computes");
    for (const Cursor& cursor : cursors_) {
      if (cursor.used > run.transfers)
        throw std::runtime_error("a stream made more transfers than there is room for");
    }
  }

  void reply(unsigned replica, const char* data, std::size_t bytes) {
    replies_.at(replica).assign(data, data + bytes);
  }

 private:
  class Input : public poplar::StreamCallback {
   public:
    Input(popxl_program& program, const Fifo& fifo, unsigned replica, Cursor& cursor)
        : program_(program), fifo_(fifo), replica_(replica), cursor_(cursor) {}

    Result prefetch(void* data) noexcept override {
      if (!program_.description_.prefetchDepths[fifo_.number] || cursor_.served >= program_.run_.transfers)
        return Result::NotAvailable;
      fetch(data);
      return Result::Success;
    }
    void fetch(void* data) noexcept override {
      const char* slot = program_.slot(fifo_, replica_, cursor_.served++);
      slot ? std::memcpy(data, slot, fifo_.bytes) : std::memset(data, 0, fifo_.bytes);
    }
    void complete() noexcept override { ++cursor_.used; }
    void invalidatePrefetched() noexcept override { cursor_.served = cursor_.used; }

   private:
    popxl_program& program_;
    const Fifo& fifo_;
    const unsigned replica_;
    Cursor& cursor_;
  };

  unsigned replicas() const { return description_.replicas; }

  void start(poplar::Executable&& executable) {
    detach();
    engine_ = std::make_unique<poplar::Engine>(std::move(executable), options_);
  }

  void load() {
    engine_->load(*attached_);
    memory_ = std::make_unique<popxl::Memory>(description_, model_, *engine_, constants_);
    callData_.resize(model_.hostCalls.size() * replicas());
    cursors_.resize(model_.fifos.size() * replicas());
    for (std::size_t fifo = 0; fifo < model_.fifos.size(); ++fifo) {
      const unsigned callbacks = model_.fifos[fifo].role == Fifo::kBroadcast ? 1 : replicas();
      for (unsigned replica = 0; replica < callbacks; ++replica) connect(fifo, replica);
    }
    if (!model_.poolBytes.empty()) engine_->run(Model::kSetUp);
  }

  void connect(std::size_t index, unsigned replica) {
    const Fifo& fifo = model_.fifos[index];
    Cursor& cursor = cursors_[index * replicas() + replica];
    if (fifo.role == Fifo::kInput) {
      std::unique_ptr<poplar::StreamCallback> input = std::make_unique<Input>(*this, fifo, replica, cursor);
      return engine_->connectStreamToCallback(fifo.handle, replica, std::move(input));
    }
    engine_->connectStreamToCallback(fifo.handle, replica, [this, &fifo, replica, &cursor](void* data) {
      serve(fifo, replica, cursor, data);
    });
  }

  // Null if the stream has run out. The device cannot be stopped, so `run` fails at the end.
  char* slot(const Fifo& fifo, unsigned replica, std::size_t transfer) const {
    if (transfer >= run_.transfers) return nullptr;
    const bool isInput = fifo.role == Fifo::kInput;
    void* array = isInput ? const_cast<void*>(run_.inputs[fifo.number]) : run_.outputs[fifo.number];
    const std::size_t size = (isInput ? description_.inputBytes : description_.outputBytes)[fifo.number];
    return static_cast<char*>(array) + (transfer * replicas() + replica) * size + fifo.offset;
  }

  // Fills or takes one transfer. Poplar may call it from several threads.
  void serve(const Fifo& fifo, unsigned replica, Cursor& cursor, void* data) {
    char* target = nullptr;
    switch (fifo.role) {
      case Fifo::kInput:
      case Fifo::kOutput:
        target = slot(fifo, replica, cursor.used);
        cursor.served = ++cursor.used;
        break;
      case Fifo::kUpload:
      case Fifo::kBroadcast:
        std::memcpy(data, memory_->row(fifo.number, replica) + fifo.offset, fifo.bytes);
        break;
      case Fifo::kDownload:
        target = memory_->row(fifo.number, replica) + fifo.offset;
        break;
      case Fifo::kHostCall:
        return receive(fifo, replica, data);
      case Fifo::kReply:
        return answer(fifo, replica, data);
      case Fifo::kFailure:
        target = reinterpret_cast<char*>(&failures_[replica]) + fifo.offset;
        break;
      case Fifo::kEvidence:
        if (replica == failedReplica_) target = &evidence_[fifo.number][fifo.offset];
    }
    if (target) std::memcpy(target, data, fifo.bytes);
  }

  // The host is called when the last of a call's tensors has come, in whatever order they do.
  void receive(const Fifo& fifo, unsigned replica, const void* data) {
    const std::lock_guard<std::mutex> lock(callMutex_);
    const popxl::HostCall& known = model_.hostCalls[fifo.number];
    const std::size_t call = fifo.number * replicas() + replica;
    Bytes& block = callData_[call];
    block.resize(known.bytes + known.gates);
    std::memcpy(&block[fifo.offset], data, fifo.bytes);
    arrived_[call] = (arrived_[call] + fifo.bytes) % block.size();
    if (arrived_[call]) return;
    replies_[replica].clear();
    if (run_.hostCall && !std::memchr(&block[known.bytes], 0, known.gates))
      run_.hostCall(run_.context, fifo.number, replica, block.data());
  }

  void answer(const Fifo& fifo, unsigned replica, void* data) {
    const std::lock_guard<std::mutex> lock(callMutex_);
    const bool isGiven = replies_[replica].size() >= fifo.offset + fifo.bytes;
    // Zeros also stop a while loop, which might wait for ever on a stream that has run out.
    const bool hasRunOut = std::any_of(cursors_.begin(), cursors_.end(),
                                       [&](const Cursor& cursor) { return cursor.used > run_.transfers; });
    isGiven && !hasRunOut ? std::memcpy(data, &replies_[replica][fifo.offset], fifo.bytes)
                          : std::memset(data, 0, fifo.bytes);
    lacksReply_ |= !isGiven;
  }

  // Makes the host call of the first check that failed, with the tensors that the device kept.
  void reportFailure(const Run& run) {
    const auto first = std::min_element(failures_.begin(), failures_.end(), [](Failure a, Failure b) {
      return a.call && (!b.call || a.checksReached < b.checksReached);
    });
    if (!first->call) return;
    failedReplica_ = first - failures_.begin();
    evidence_.clear();
    for (std::size_t bytes : model_.poolBytes) evidence_.emplace_back(bytes);
    if (!evidence_.empty()) engine_->run(Model::kEvidence);
    Bytes block;
    for (const popxl::Span& span : model_.hostCalls.at(first->call - 1).evidence) {
      const char* start = evidence_[span.block].data() + span.offset;
      block.insert(block.end(), start, start + span.bytes);
    }
    if (run.hostCall) run.hostCall(run.context, first->call - 1, failedReplica_, block.data());
    throw std::runtime_error("a check failed on replica " + std::to_string(failedReplica_));
  }

  void count(std::size_t* counts) const {
    const std::size_t inputs = description_.inputBytes.size();
    std::fill_n(counts, inputs + description_.outputBytes.size(), 0);
    for (std::size_t i = 0; i < cursors_.size(); ++i) {
      const Fifo& fifo = model_.fifos[i / replicas()];
      if (!cursors_[i].used) continue;
      std::size_t& most = counts[fifo.number + (fifo.role == Fifo::kOutput ? inputs : 0)];
      most = std::max(most, cursors_[i].used);
    }
  }

  const popxl::Description description_;

 public:
  popxl::Machine machine;
  const std::string identity = machine.identity();

 private:
  Model model_;
  const Bytes constants_;
  poplar::OptionFlags options_;
  std::vector<poplar::program::Program> programs_;

  poplar::Device* attached_ = nullptr;
  std::unique_ptr<popxl::Memory> memory_;
  Run run_ = {};
  std::vector<Cursor> cursors_;       // by stream and replica
  std::vector<std::size_t> arrived_;  // the bytes so far, by host call and replica
  std::vector<Bytes> callData_, replies_, evidence_;
  std::vector<Failure> failures_;
  unsigned failedReplica_ = 0;
  bool lacksReply_ = false;
  std::mutex callMutex_;
  std::unique_ptr<poplar::Engine> engine_;  // last, since its callbacks use the rest
};

const char* popxl_last_error(void) { return lastError.c_str(); }

int popxl_build(popxl_program** program, const void* constants, size_t bytes, const char* const* options) {
  return guarded([&] { *program = new popxl_program(static_cast<const char*>(constants), bytes, options); });
}

const char* popxl_target(const popxl_program* program) { return program->identity.c_str(); }

int popxl_can_run(const popxl_program* program) { return program->machine.canRun(); }

int popxl_compile(popxl_program* program, popxl_bytes_sink keep, void* context) {
  return guarded([&] { program->compile(keep, context); });
}

int popxl_restore(popxl_program* program, const void* executable, size_t bytes) {
  return guarded([&] { program->restore(static_cast<const char*>(executable), bytes); });
}

int popxl_create(popxl_program** program, const void* constants, size_t bytes, const char* const* options) {
  if (popxl_build(program, constants, bytes, options)) return 1;
  if (!popxl_compile(*program, nullptr, nullptr)) return 0;
  popxl_destroy(std::exchange(*program, nullptr));
  return 1;
}

void popxl_destroy(popxl_program* program) { delete program; }

int popxl_attach(popxl_program* program) {
  return guarded([&] { program->attach(); });
}

int popxl_detach(popxl_program* program) {
  return guarded([&] { program->detach(); });
}

int popxl_write(popxl_program* program, unsigned storage, unsigned replica, size_t offset, const void* data,
                size_t bytes) {
  return guarded([&] {
    program->memory().access(storage, replica, offset, bytes, static_cast<const char*>(data), nullptr);
  });
}

int popxl_read(popxl_program* program, unsigned storage, unsigned replica, size_t offset, void* data,
               size_t bytes) {
  return guarded(
      [&] { program->memory().access(storage, replica, offset, bytes, nullptr, static_cast<char*>(data)); });
}

int popxl_run(popxl_program* program, const void* const* inputs, void* const* outputs, size_t transfers,
              size_t* counts, popxl_host_call host_call, void* context) {
  return guarded([&] { program->run({inputs, outputs, transfers, host_call, context}, counts); });
}

int popxl_reply(popxl_program* program, unsigned replica, const void* data, size_t bytes) {
  return guarded([&] { program->reply(replica, static_cast<const char*>(data), bytes); });
}
