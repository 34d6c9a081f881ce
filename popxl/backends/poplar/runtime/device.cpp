// The C interface: compiles the model, holds the IPUs, and serves its streams.
#include <algorithm>
#include <cstring>
#include <mutex>
#include <poplar/Device.hpp>
#include <poplar/DeviceManager.hpp>
#include <poplar/Engine.hpp>
#include <poplar/OptionFlags.hpp>
#include <poplar/exceptions.hpp>
#include <stdexcept>

#include "model.h"
#include "popxl_program.h"

namespace {

using popxl::Fifo;
using popxl::Model;
using Bytes = std::vector<char>;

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

std::vector<poplar::Device> devicesFor(poplar::DeviceManager& manager, const popxl::Description& d) {
  const unsigned ipus = d.ipusPerReplica * d.replicas;
  std::vector<poplar::Device> devices =
      manager.getDevices(poplar::TargetType::IPU, ipus, poplar::OptionFlags());
  if (devices.empty()) throw std::runtime_error("there is no device of " + std::to_string(ipus) + " IPUs");
  return devices;
}

Model& built(Model& model) {
  popxl::build(model);
  return model;
}

// The host's side of a variable or a remote buffer.
struct Mirror {
  Bytes bytes;  // a variable, for each replica in turn
  enum { kHost, kBoth, kDevice } current = kHost;
  std::vector<char> rowIsSet;  // of a remote buffer, for each replica in turn
};

struct Run {
  const void* const* inputs;
  void* const* outputs;
  std::size_t transfers;
  popxl_host_call hostCall;
  void* context;
};

}  // namespace

struct popxl_program {
  popxl_program(const char* constants, std::size_t bytes, const poplar::OptionFlags& options)
      : description_(popxl::describe()),
        manager_(poplar::DeviceManager::createDeviceManager()),
        devices_(devicesFor(manager_, description_)),
        target_(devices_.front().getTarget()),
        model_(target_, description_),
        engine_(model_.top(), built(model_).programs(), options),
        constants_(constants, constants + bytes) {
    if (bytes != model_.constantBytes) throw std::runtime_error("the constants are not this program's");
  }

  ~popxl_program() {
    guarded([&] { detach(); });
  }

  void attach() {
    if (attached_) return;
    auto device = devices_.begin();
    while (device != devices_.end() && !device->attach()) ++device;
    if (device == devices_.end()) {
      const std::string ipus = std::to_string(description_.ipusPerReplica * replicas());
      throw std::runtime_error("every device of " + ipus + " IPUs is in use");
    }
    attached_ = &*device;
    try {
      load();
    } catch (...) {
      detach();
      throw;
    }
  }

  void detach() {
    poplar::Device* device = attached_;
    attached_ = nullptr;
    mirrors_.clear();
    if (device) device->detach();
  }

  // Moves bytes from `source` into storage, or else from storage to `target`.
  void access(unsigned storage, unsigned replica, std::size_t offset, std::size_t bytes, const char* source,
              char* target) {
    checkAttached();
    const auto [rows, rowBytes] = description_.storage.at(storage);
    const std::size_t size = rows * rowBytes;
    if (!bytes) return;
    if (replica >= replicas() || offset > size || bytes > size - offset) {
      throw std::runtime_error("the bytes lie outside the storage");
    }
    auto move = [&](char* stored, std::size_t done, std::size_t count) {
      source ? std::memcpy(stored, source + done, count) : std::memcpy(target + done, stored, count);
    };
    const std::string& handle = model_.stored[storage].remoteHandle;
    if (handle.empty()) {
      move(onHost(storage) + replica * size + offset, 0, bytes);
      if (source) mirrors_[storage].current = Mirror::kHost;
      return;
    }
    for (std::size_t done = 0, count = 0; done < bytes; done += count) {
      const std::size_t row = (offset + done) / rowBytes, start = (offset + done) % rowBytes;
      count = std::min(bytes - done, rowBytes - start);
      char& isSet = mirrors_[storage].rowIsSet[replica * rows + row];
      Bytes whole(rowBytes);
      if (isSet && (!source || count < rowBytes))
        engine_.copyFromRemoteBuffer(handle, whole.data(), row, replica);
      move(whole.data() + start, done, count);
      if (!source) continue;
      engine_.copyToRemoteBuffer(whole.data(), handle, row, replica);
      isSet = true;
    }
  }

  void run(const Run& run, std::size_t* counts) {
    checkAttached();
    if (!run.transfers) throw std::runtime_error("a run needs room for at least one transfer");
    for (unsigned storage = 0; storage < mirrors_.size(); ++storage) toDevice(storage);
    hasRun_ = true;
    run_ = run;
    cursors_.assign(model_.fifos.size() * replicas(), 0);
    arrived_.assign(model_.hostCallBytes.size() * replicas(), 0);
    engine_.run(Model::kMain);
    if (counts) count(counts);
    for (std::size_t made : cursors_) {
      if (made > run.transfers)
        throw std::runtime_error("a stream made more transfers than there is room for");
    }
  }

 private:
  unsigned replicas() const { return description_.replicas; }

  void checkAttached() const {
    if (!attached_) throw std::runtime_error("the program is not attached");
  }

  void load() {
    engine_.load(*attached_);
    hasRun_ = false;
    mirrors_.resize(description_.storage.size());
    for (unsigned storage = 0; storage < mirrors_.size(); ++storage) {
      if (model_.stored[storage].remoteHandle.empty()) continue;
      mirrors_[storage].rowIsSet.resize(description_.storage[storage].rows * replicas());
    }
    callData_.resize(model_.hostCallBytes.size() * replicas());
    for (std::size_t fifo = 0; fifo < model_.fifos.size(); ++fifo) {
      for (unsigned replica = 0; replica < replicas(); ++replica) {
        engine_.connectStreamToCallback(model_.fifos[fifo].handle, replica,
                                        [this, fifo, replica](void* data) { serve(fifo, replica, data); });
      }
    }
    engine_.run(Model::kConstants);
  }

  std::size_t sizeOf(unsigned storage) const {
    return description_.storage[storage].rows * description_.storage[storage].rowBytes;
  }

  char* onHost(unsigned storage) {
    Mirror& mirror = mirrors_[storage];
    mirror.bytes.resize(sizeOf(storage) * replicas());
    if (mirror.current == Mirror::kDevice) {
      engine_.run(model_.stored[storage].upload + 1);
      mirror.current = Mirror::kBoth;
    }
    return mirror.bytes.data();
  }

  void toDevice(unsigned storage) {
    const Model::Stored& stored = model_.stored[storage];
    Mirror& mirror = mirrors_[storage];
    if (stored.upload) {
      if (mirror.current == Mirror::kHost) {
        onHost(storage);
        engine_.run(stored.upload);
      }
      mirror.current = Mirror::kDevice;
    }
    if (hasRun_ || stored.remoteHandle.empty()) return;
    const std::size_t rows = description_.storage[storage].rows;
    Bytes zeros(description_.storage[storage].rowBytes);
    for (std::size_t i = 0; i < mirror.rowIsSet.size(); ++i) {
      if (!mirror.rowIsSet[i])
        engine_.copyToRemoteBuffer(zeros.data(), stored.remoteHandle, i % rows, i / rows);
      mirror.rowIsSet[i] = true;
    }
  }

  // Fills or takes one transfer. Poplar may call it from several threads.
  void serve(std::size_t index, unsigned replica, void* data) {
    const Fifo& fifo = model_.fifos[index];
    const bool isStream = fifo.role == Fifo::kInput || fifo.role == Fifo::kOutput;
    const std::size_t transfer = isStream ? cursors_[index * replicas() + replica]++ : 0;
    if (isStream && transfer >= run_.transfers) {  // the device cannot be stopped, so `run` fails at the end
      if (fifo.role == Fifo::kInput) std::memset(data, 0, fifo.bytes);
      return;
    }
    auto slot = [&](const std::vector<std::size_t>& sizes) {
      return (transfer * replicas() + replica) * sizes[fifo.number] + fifo.offset;
    };
    auto mirrored = [&] { return &mirrors_[fifo.number].bytes[replica * sizeOf(fifo.number) + fifo.offset]; };
    switch (fifo.role) {
      case Fifo::kInput:
        std::memcpy(data, static_cast<const char*>(run_.inputs[fifo.number]) + slot(description_.inputBytes),
                    fifo.bytes);
        break;
      case Fifo::kOutput:
        std::memcpy(static_cast<char*>(run_.outputs[fifo.number]) + slot(description_.outputBytes), data,
                    fifo.bytes);
        break;
      case Fifo::kUpload:
        std::memcpy(data, mirrored(), fifo.bytes);
        break;
      case Fifo::kDownload:
        std::memcpy(mirrored(), data, fifo.bytes);
        break;
      case Fifo::kConstant:
        std::memcpy(data, &constants_[fifo.offset], fifo.bytes);
        break;
      case Fifo::kHostCall:
        receive(fifo, replica, data);
        break;
    }
  }

  // The host is called when the last of a call's tensors has come, in whatever order they do.
  void receive(const Fifo& fifo, unsigned replica, const void* data) {
    const std::lock_guard<std::mutex> lock(callMutex_);
    const std::size_t call = fifo.number * replicas() + replica;
    Bytes& block = callData_[call];
    block.resize(model_.hostCallBytes[fifo.number]);
    std::memcpy(&block[fifo.offset], data, fifo.bytes);
    arrived_[call] = (arrived_[call] + fifo.bytes) % block.size();
    if (!arrived_[call] && run_.hostCall) run_.hostCall(run_.context, fifo.number, replica, block.data());
  }

  void count(std::size_t* counts) const {
    const std::size_t inputs = description_.inputBytes.size();
    std::fill_n(counts, inputs + description_.outputBytes.size(), 0);
    for (std::size_t i = 0; i < cursors_.size(); ++i) {
      const Fifo& fifo = model_.fifos[i / replicas()];
      if (!cursors_[i]) continue;
      std::size_t& most = counts[fifo.number + (fifo.role == Fifo::kOutput ? inputs : 0)];
      most = std::max(most, cursors_[i]);
    }
  }

  const popxl::Description description_;
  poplar::DeviceManager manager_;
  std::vector<poplar::Device> devices_;
  const poplar::Target target_;
  Model model_;
  poplar::Engine engine_;
  const Bytes constants_;

  poplar::Device* attached_ = nullptr;
  bool hasRun_ = false;
  std::vector<Mirror> mirrors_;
  Run run_ = {};
  std::vector<std::size_t> cursors_;  // the transfers of this run, by stream and replica
  std::vector<std::size_t> arrived_;  // the bytes so far, by host call and replica
  std::vector<Bytes> callData_;
  std::mutex callMutex_;
};

const char* popxl_last_error(void) { return lastError.c_str(); }

int popxl_create(popxl_program** program, const void* constants, size_t bytes, const char* const* options) {
  return guarded([&] {
    std::map<std::string, std::string> all = popxl::describe().engineOptions;
    for (; options && options[0] && options[1]; options += 2) all[options[0]] = options[1];
    poplar::OptionFlags flags;
    for (const auto& [key, value] : all) flags.set(key, value);
    *program = new popxl_program(static_cast<const char*>(constants), bytes, flags);
  });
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
  return guarded(
      [&] { program->access(storage, replica, offset, bytes, static_cast<const char*>(data), nullptr); });
}

int popxl_read(popxl_program* program, unsigned storage, unsigned replica, size_t offset, void* data,
               size_t bytes) {
  return guarded(
      [&] { program->access(storage, replica, offset, bytes, nullptr, static_cast<char*>(data)); });
}

int popxl_run(popxl_program* program, const void* const* inputs, void* const* outputs, size_t transfers,
              size_t* counts, popxl_host_call host_call, void* context) {
  return guarded([&] { program->run({inputs, outputs, transfers, host_call, context}, counts); });
}
