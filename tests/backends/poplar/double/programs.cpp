// Programs, devices and the engine.
#include <mutex>

#include "internal.h"

namespace mock {

struct EngineState {
  Root& root;
  std::vector<program::Program> programs;
  const Device* device = nullptr;
  unsigned attachment = 0;
  std::vector<Memory> replicas;

  Memory& replica(unsigned index) {
    require(device && device->attachment == attachment, "the engine is not loaded on an attached device");
    require(index < replicas.size(), "there is no such replica");
    return replicas[index];
  }

  const Channel& channel(const std::string& handle, bool isRemote) const {
    const auto found = root.channels.find(handle);
    if (found == root.channels.end() || (found->second.kind == Channel::kRemote) != isRemote) {
      fail("there is no stream or remote buffer " + handle);
    }
    return found->second;
  }
};

std::vector<Bits> Memory::bits(T t) const {
  std::vector<Bits> result(t.numElements());
  Bits* next = result.data();
  const Value* all = values.data();
  for (const unsigned *cell = of(t).cells().data(), *end = cell + result.size(); cell < end; ++cell) {
    if (!all[*cell].defined)
      fail(std::string("it reads an unwritten element of ") + locate(t, next - result.data()).first->name);
    *next++ = all[*cell].bits;
  }
  return result;
}

Numbers Memory::numbers(T t) const {
  Numbers result(t.numElements());
  double* next = result.data();
  const Type type = t.elementType();
  for (Bits element : bits(t)) *next++ = number(element, type);
  return result;
}

void Memory::set(T t, const std::vector<Bits>& bits) {
  require(bits.size() == t.numElements(), "the double computed a wrong number of elements");
  const Bits* next = bits.data();
  Value* all = values.data();
  for (const unsigned *cell = of(t).cells().data(), *end = cell + bits.size(); cell < end; ++cell) {
    all[*cell] = {*next++, true};
  }
}

void Memory::set(T t, const Numbers& numbers) {
  std::vector<Bits> bits(numbers.size());
  Bits* next = bits.data();
  const Type type = t.elementType();
  for (double element : numbers) *next++ = encoded(element, type);
  set(t, bits);
}

void execute(const Step* step, const Active& active) {
  if (!step || active.empty()) return;
  if (step->action) return step->action(active);
  std::vector<const Step*> steps;
  for (; step; step = step->before) steps.push_back(step->last);
  for (std::size_t i = steps.size(); i--;) execute(steps[i], active);
}

// Steps are never freed, so that copies of a program can share them.
const Step* together(std::string name, std::function<void(const Active&)> action, Uses uses) {
  uses.name = name;
  return new Step{[=](const Active& active) {
                    try {
                      action(active);
                    } catch (const poplar_error& error) {
                      fail(name + ": " + error.what());
                    }
                  },
                  nullptr, nullptr, std::move(uses)};
}

const Step* onEach(std::string name, std::function<void(Memory&)> action, Uses uses) {
  return together(
      name,
      [=](const Active& active) {
        for (Memory* memory : active) action(*memory);
      },
      std::move(uses));
}

static std::string checkedCopy(Debug debug, bool fits, const Tensor* target) {
  const std::string name = std::string("Copy (") + debug.name + ")";
  if (!fits) fail(name + ": the two ends differ in type or shape");
  if (target && !target->isParallelWriteable()) fail(name + ": it writes a constant or a broadcast view");
  return name;
}

static bool carries(const Channel& channel, Channel::Kind kind, T t) {
  return channel.kind == kind && channel.type == t.elementType() && channel.size == t.numElements();
}

static std::vector<char> toBytes(const Memory& memory, T t) {
  const unsigned size = t.elementType().size;
  std::vector<char> bytes(t.numElements() * size);
  char* next = bytes.data();
  for (Bits bits : memory.bits(t)) next = static_cast<char*>(std::memcpy(next, &bits, size)) + size;
  return bytes;
}

static void fromBytes(Memory& memory, T t, const std::vector<char>& bytes) {
  const unsigned size = t.elementType().size;
  std::vector<Bits> bits(t.numElements());
  const char* next = bytes.data();
  for (Bits& element : bits) std::memcpy(&element, std::exchange(next, next + size), size);
  memory.set(t, bits);
}

static void callHost(Memory& memory, const Channel& stream, std::vector<char>& bytes) {
  if (!memory.callbacks.count(stream.handle)) fail("the stream " + stream.handle + " is not connected");
  memory.callbacks[stream.handle](bytes.data());
}

static std::vector<char>& rowOf(Memory& memory, const Channel& buffer, std::size_t row, bool isRead) {
  require(row < buffer.rows, "the remote buffer has no such row");
  std::vector<char>& bytes = memory.remoteRows[buffer.handle][row];
  require(!isRead || !bytes.empty(), "a row of a remote buffer is read before it is written");
  return bytes;
}

static bool isOffset(T t) { return t.elementType() == UNSIGNED_INT && t.numElements() == 1; }

static std::mutex machineMutex;
static std::set<unsigned> busyIpus;
static unsigned attachments = 0;

}  // namespace mock

namespace poplar {
using namespace mock;

namespace program {

void Sequence::add(const Program& program) { step = new Step{nullptr, step, program.step}; }

Copy::Copy(Tensor source, Tensor target, bool, Debug debug) {
  const bool fits = source.elementType() == target.elementType() && source.shape() == target.shape();
  const std::string name = checkedCopy(debug, fits, &target);
  if (overlap(source, target)) fail(name + ": the two ends overlap");
  step = onEach(name,
                [=](Memory& memory) {
                  Value* values = memory.values.data();
                  const unsigned *from = of(source).cells().data(), *to = of(target).cells().data();
                  for (std::size_t i = 0, n = source.numElements(); i < n; ++i)
                    values[to[i]] = values[from[i]];
                },
                {{source}, {target}});
  noteCopy(name, source, target);
}

Copy::Copy(const DataStream& source, Tensor target, bool, Debug debug) {
  const Channel* stream = source.channel;
  step = onEach(checkedCopy(debug, carries(*stream, Channel::kToDevice, target), &target),
                [=](Memory& memory) {
                  std::vector<char> bytes(stream->size * stream->type.size, '\x55');
                  callHost(memory, *stream, bytes);
                  fromBytes(memory, target, bytes);
                },
                {{}, {target}});
}

Copy::Copy(Tensor source, const DataStream& target, bool, Debug debug) {
  const Channel* stream = target.channel;
  step = onEach(checkedCopy(debug, carries(*stream, Channel::kToHost, source), nullptr),
                [=](Memory& memory) {
                  std::vector<char> bytes = toBytes(memory, source);
                  callHost(memory, *stream, bytes);
                },
                {{source}});
}

Copy::Copy(const RemoteBuffer& source, Tensor target, Tensor offset, Debug debug) {
  const Channel* buffer = source.channel;
  const bool fits = carries(*buffer, Channel::kRemote, target) && isOffset(offset);
  step = onEach(checkedCopy(debug, fits, &target),
                [=](Memory& memory) {
                  fromBytes(memory, target, rowOf(memory, *buffer, memory.bits(offset)[0], true));
                },
                {{offset}, {target}});
}

Copy::Copy(Tensor source, const RemoteBuffer& target, Tensor offset, Debug debug) {
  const Channel* buffer = target.channel;
  const bool fits = carries(*buffer, Channel::kRemote, source) && isOffset(offset);
  step = onEach(checkedCopy(debug, fits, nullptr),
                [=](Memory& memory) {
                  rowOf(memory, *buffer, memory.bits(offset)[0], false) = toBytes(memory, source);
                },
                {{source, offset}});
}

Repeat::Repeat(unsigned count, const Program& body, Debug) {
  step = new Step{[count, body](const Active& active) {
                    for (unsigned i = 0; i < count; ++i) execute(body.step, active);
                  },
                  nullptr,
                  nullptr,
                  {},
                  {body.step}};
}

If::If(Tensor predicate, const Program& thenBody, const Program& elseBody, Debug) {
  require(predicate.elementType() == BOOL && !predicate.rank(), "If needs a scalar of the type bool");
  step = new Step{[=](const Active& active) {
                    Active taking[2];
                    for (Memory* memory : active) taking[memory->bits(predicate)[0] != 0].push_back(memory);
                    execute(thenBody.step, taking[1]);
                    execute(elseBody.step, taking[0]);
                  },
                  nullptr,
                  nullptr,
                  {{predicate}},
                  {thenBody.step, elseBody.step}};
}

Call::Call(Function function, Debug) { step = function.body; }

WriteUndef::WriteUndef(Tensor t) {
  step = onEach("WriteUndef",
                [=](Memory& memory) {
                  for (unsigned cell : of(t).cells()) memory.values[cell].defined = false;
                },
                {{}, {t}});
}

}  // namespace program

OptionFlags::OptionFlags(std::initializer_list<Option> options) {
  for (const Option& entry : options) set(entry.key, entry.value);
}

void OptionFlags::set(const std::string& key, const std::string& value) {
  using Entries = std::vector<std::pair<std::string, std::string>>;
  Entries* more = entries ? new Entries(*entries) : new Entries;
  more->emplace_back(key, value);
  entries = more;
}

// The machine has devices of every size up to POPLAR_DOUBLE_IPUS, although real ones come in powers of two.
std::vector<Device> DeviceManager::getDevices(TargetType, unsigned ipus, Options) const {
  const char* total = std::getenv("POPLAR_DOUBLE_IPUS");
  std::vector<Device> devices;
  for (unsigned first = 0; first + ipus <= unsigned(total ? std::atoi(total) : 64); first += ipus) {
    devices.emplace_back(first, ipus);
  }
  return devices;
}

bool Device::attach() {
  const std::lock_guard<std::mutex> lock(machineMutex);
  if (busyIpus.lower_bound(first_) != busyIpus.lower_bound(first_ + target_.ipus)) return false;
  for (unsigned i = 0; i < target_.ipus; ++i) busyIpus.insert(first_ + i);
  attachment = ++attachments;
  return true;
}

void Device::detach() {
  const std::lock_guard<std::mutex> lock(machineMutex);
  for (unsigned i = 0; attachment && i < target_.ipus; ++i) busyIpus.erase(first_ + i);
  attachment = 0;
}

Engine::Engine(const Graph& graph, const std::vector<program::Program>& programs, Options options) {
  require(graph.state->isTop, "an engine needs the top graph");
  checkTiles(*graph.state->root, programs, option(options, "debug.allowOutOfMemory", "false") == "true");
  for (std::size_t i = 0; options.entries && i < options.entries->size(); ++i) {
    const std::string& key = options.entries->at(i).first;
    record("option " + key + "=" + options.entries->at(i).second);
    if (key.find('.') == key.npos) fail("unrecognised option " + key);  // each is in a group, as opt.*
  }
  state_ = new EngineState{*graph.state->root, programs};
}

Engine::~Engine() { delete state_; }

void Engine::load(const Device& device) {
  const Root& root = state_->root;
  require(device.attachment, "the device is not attached");
  require(device.getTarget().ipus == root.ipus * root.replicas, "the device has another number of IPUs");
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
  state_->replica(replica).callbacks[state_->channel(handle, false).handle] = callback;
}

void Engine::run(unsigned program) {
  Active all;
  for (unsigned replica = 0; replica < state_->root.replicas; ++replica)
    all.push_back(&state_->replica(replica));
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
