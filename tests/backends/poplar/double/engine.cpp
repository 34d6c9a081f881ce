// Devices, executables and the engine.
#include <fstream>
#include <mutex>
#include <random>

#include "internal.h"

namespace mock {

struct EngineState {
  Root& root;
  std::vector<program::Program> programs;
  bool mayPrefetch;
  const Device* device = nullptr;
  unsigned attachment = 0;
  std::vector<Memory> replicas;

  Memory& replica(unsigned index) {
    require(device && device->attachment == attachment, "the engine is not loaded on an attached device");
    require(index < replicas.size(), "there is no such replica");
    return replicas[index];
  }

  void connect(const std::string& handle, unsigned index, Connection connection) {
    const Channel& stream = channel(handle, false);
    require(!stream.isBroadcast || !index, "a broadcast stream has one callback");
    require(connection.plain || stream.kind == Channel::kToDevice, "only an input prefetches");
    Connection& old = replica(index).connections[handle];
    if (!old.prefetched.empty()) old.callback->invalidatePrefetched();
    old = connection;
    old.mayPrefetch = mayPrefetch;
  }

  const Channel& channel(const std::string& handle, bool isRemote) const {
    const auto found = root.channels.find(handle);
    if (found == root.channels.end() || (found->second.kind == Channel::kRemote) != isRemote) {
      fail("there is no stream or remote buffer " + handle);
    }
    return found->second;
  }
};

static std::mutex machineMutex;
static std::set<unsigned> busyIpus;
static unsigned attachments = 0;
static std::map<std::string, Executable> serialised;

void traffic(const std::string& line) {
  if (const char* path = std::getenv("POPLAR_DOUBLE_TRAFFIC"))
    std::ofstream(path, std::ios::app) << line << "\n";
}

static void checkOptions(Options options) {
  for (std::size_t i = 0; options.entries && i < options.entries->size(); ++i) {
    const std::string& key = options.entries->at(i).first;
    if (key.find('.') == key.npos) fail("unrecognised option " + key);  // each is in a group, as opt.*
  }
}

static void checkMemory(const Executable& e) {
  const bool isAllowed = option(e.options, "debug.allowOutOfMemory", "false") == "true";
  checkTiles(*e.root, e.programs, isAllowed || e.root->target.type != TargetType::IPU);
}

}  // namespace mock

namespace poplar {
using namespace mock;

Target Target::createIPUTarget(unsigned ipus, const std::string& architecture) {
  if (architecture != "ipu2" && architecture != "ipu21") fail("there is no architecture " + architecture);
  return {ipus, TargetType::IPU, 1472, architecture == "ipu2" ? 2u : 21u};
}

// The machine has devices of every size up to POPLAR_DOUBLE_IPUS, although real ones come in powers of two.
std::vector<Device> DeviceManager::getDevices(TargetType, unsigned ipus, Options) const {
  const char* total = std::getenv("POPLAR_DOUBLE_IPUS");
  std::vector<Device> devices;
  for (unsigned first = 0; first + ipus <= unsigned(total ? std::atoi(total) : 64); first += ipus) {
    const char* architecture = std::getenv("POPLAR_DOUBLE_ARCHITECTURE");
    devices.emplace_back(first, Target::createIPUTarget(ipus, architecture ? architecture : "ipu2"));
  }
  return devices;
}

bool Device::attach() {
  const std::lock_guard<std::mutex> lock(machineMutex);
  if (target_.type != TargetType::IPU) return attachment = ++attachments;
  if (busyIpus.lower_bound(first_) != busyIpus.lower_bound(first_ + target_.ipus)) return false;
  for (unsigned i = 0; i < target_.ipus; ++i) busyIpus.insert(first_ + i);
  attachment = ++attachments;
  return true;
}

void Device::detach() {
  const std::lock_guard<std::mutex> lock(machineMutex);
  const bool holdsIpus = attachment && target_.type == TargetType::IPU;
  for (unsigned i = 0; holdsIpus && i < target_.ipus; ++i) busyIpus.erase(first_ + i);
  attachment = 0;
}

Executable compileGraph(const Graph& graph, const std::vector<program::Program>& programs, Options options) {
  require(graph.state->isTop, "an engine needs the top graph");
  checkOptions(options);
  const Executable executable = {graph.state->root, programs, options};
  for (const program::Program& program : programs) {
    if (executable.root->replicas > 1) checkBranches(program.step);
  }
  checkMemory(executable);
  traffic("compiled " + std::to_string(programs.size()) + " programs and " +
          std::to_string(executable.root->channels.size()) + " channels");
  return executable;
}

void Executable::serialize(std::ostream& out) const {
  require(root->target.type == TargetType::IPU, "only an executable for IPUs can be serialised");
  require(out.tellp() != -1, "serialising needs a stream that can seek");
  const std::lock_guard<std::mutex> lock(machineMutex);
  std::random_device noise;
  const std::string name = std::to_string(noise()) + "." + std::to_string(noise());
  root->isKept = true;
  serialised.emplace(name, *this);
  out << name;
}

Executable Executable::deserialize(std::istream& in) {
  const std::lock_guard<std::mutex> lock(machineMutex);
  std::string name;
  in >> name;
  require(serialised.count(name), "the executable is from another package");
  checkMemory(serialised.at(name));  // for its report
  return serialised.at(name);
}

Engine::Engine(Executable&& executable, Options options) {
  checkOptions(options);
  for (std::size_t i = 0; options.entries && i < options.entries->size(); ++i)
    record("option " + options.entries->at(i).first + "=" + options.entries->at(i).second);
  const bool mayPrefetch = option(executable.options, "exchange.enablePrefetch", "false") == "true";
  state_ = new EngineState{*executable.root, executable.programs, mayPrefetch};
}

Engine::Engine(const Graph& graph, const std::vector<program::Program>& programs, Options options)
    : Engine(compileGraph(graph, programs, options), options) {}

Engine::~Engine() { delete state_; }

void Engine::load(const Device& device) {
  const Root& root = state_->root;
  require(device.attachment, "the device is not attached");
  require(device.getTarget().ipus == root.ipus * root.replicas, "the device has another number of IPUs");
  const Target& target = device.getTarget();
  require(target.type == root.target.type && target.version == root.target.version &&
              target.tilesPerIpu == root.tilesPerIpu,
          "the executable is for another target");
  state_->device = &device;
  state_->attachment = device.attachment;
  state_->replicas.clear();
  for (unsigned replica = 0; replica < root.replicas; ++replica) {
    state_->replicas.push_back({replica, std::vector<Value>(root.cells)});
    Value* next = state_->replicas.back().values.data();
    for (const Variable& v : root.variables) {
      const Value value = {v.role == Variable::kReplicaIndex ? replica : v.initial,
                           v.role != Variable::kVariable};
      next = std::fill_n(next, v.size, value);
    }
  }
}

void Engine::connectStreamToCallback(const std::string& handle, unsigned replica,
                                     std::function<void(void*)> callback) {
  state_->connect(handle, replica, {callback});
}

void Engine::connectStreamToCallback(const std::string& handle, unsigned replica,
                                     std::unique_ptr<StreamCallback> callback) {
  state_->connect(handle, replica, {nullptr, std::move(callback)});
}

void Engine::run(unsigned program) {
  Active all;
  for (unsigned replica = 0; replica < state_->root.replicas; ++replica)
    all.push_back(&state_->replica(replica));
  for (Memory* memory : all) {
    for (auto& [handle, connection] : memory->connections)
      prefetch(connection, state_->channel(handle, false));
  }
  execute(state_->programs.at(program).step, all);
}

void Engine::copyToRemoteBuffer(void* source, const std::string& handle, int row, unsigned replica) {
  const Channel& buffer = state_->channel(handle, true);
  const char* bytes = static_cast<const char*>(source);
  rowOf(state_->replica(replica), buffer, row, false).assign(bytes, bytes + buffer.size * buffer.type.size);
}

void Engine::copyFromRemoteBuffer(const std::string& handle, void* target, int row, unsigned replica) {
  const std::vector<char>& bytes = rowOf(state_->replica(replica), state_->channel(handle, true), row, true);
  std::memcpy(target, bytes.data(), bytes.size());
}

}  // namespace poplar
