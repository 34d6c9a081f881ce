// Programs.
#include "internal.h"

namespace mock {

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
  if (t.elementType() == QUARTER) return quarterNumbers(*this, t);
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
        for (Memory* memory : active) {
          const Computing computing(memory->arithmetic);
          action(*memory);
        }
      },
      std::move(uses));
}

const Step* meeting(const Step* step) {
  Step* copy = new Step(*step);
  copy->meeting = step->uses.name;
  return copy;
}

static std::string firstMeeting(std::initializer_list<const Step*> steps) {
  for (const Step* step : steps) {
    if (step && !step->meeting.empty()) return step->meeting;
  }
  return "";
}

// The elements that were declared equal, and whose variables have not been written since.
using Declared = std::set<std::pair<const Variable*, std::size_t>>;

static void followBranches(const Step* step, Declared& declared) {
  if (!step || (declared.empty() && step->meeting.empty() && step->action && !step->declaresEqual)) return;
  if (!step->action) {
    std::vector<const Step*> steps;
    for (; step; step = step->before) steps.push_back(step->last);
    for (std::size_t i = steps.size(); i--;) followBranches(steps[i], declared);
  } else if (step->declaresEqual) {
    for (std::size_t i = 0; i < step->uses.reads[0].numElements(); ++i)
      declared.insert(locate(step->uses.reads[0], i));
  } else if (step->bodies.size() == 2) {
    if (!step->meeting.empty() && !declared.count(locate(step->uses.reads[0], 0)))
      fail("replicas may take different branches around " + step->meeting);
    Declared first = declared, second = declared;
    followBranches(step->bodies[0], first);
    followBranches(step->bodies[1], second);
    declared.clear();
    for (const auto& element : first) {
      if (second.count(element)) declared.insert(element);
    }
  } else if (!step->bodies.empty()) {
    const Declared before = declared;
    followBranches(step->bodies[0], declared);
    if (declared != before) followBranches(step->bodies[0], declared);
  }
  for (std::size_t i = 0; step && i < step->uses.writes.size(); ++i) {
    for (const Variable* variable : of(step->uses.writes[i]).variables)
      declared.erase(declared.lower_bound({variable, 0}), declared.lower_bound({variable, variable->size}));
  }
}

void checkBranches(const Step* program) {
  Declared declared;
  followBranches(program, declared);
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

std::vector<char> toBytes(const Memory& memory, T t) {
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

static Connection& connectionOf(Memory& memory, const Channel& stream) {
  if (!memory.connections.count(stream.handle)) fail("the stream " + stream.handle + " is not connected");
  return memory.connections[stream.handle];
}

// Lets a callback at the bytes of one transfer, and at no more.
static void lend(const Channel& stream, std::vector<char>& bytes,
                 const std::function<void(void*)>& callback) {
  const std::size_t size = stream.size * stream.type.size;
  bytes.resize(size + 64, '\x55');
  callback(bytes.data());
  if (std::count(bytes.begin() + size, bytes.end(), '\x55') != 64)
    fail("a callback overruns the stream " + stream.handle);
  bytes.resize(size);
}

// As early and as far as Poplar may.
void prefetch(Connection& connection, const Channel& stream) {
  while (connection.callback && connection.mayPrefetch && connection.prefetched.size() < stream.depth) {
    std::vector<char> bytes;
    StreamCallback::Result result;
    lend(stream, bytes, [&](void* data) { result = connection.callback->prefetch(data); });
    if (result != StreamCallback::Result::Success) return;
    connection.prefetched.push_back(bytes);
    traffic("prefetched " + stream.handle + " " + std::to_string(connection.prefetched.size()));
  }
}

static std::vector<char> fromHost(Connection& connection, const Channel& stream) {
  std::vector<char> bytes;
  if (!connection.prefetched.empty()) {
    bytes = connection.prefetched.front();
    connection.prefetched.pop_front();
  } else if (connection.callback) {
    lend(stream, bytes, [&](void* data) { connection.callback->fetch(data); });
  } else {
    lend(stream, bytes, connection.plain);
  }
  traffic("sent " + stream.handle + " " + std::to_string(bytes.size()));
  if (connection.callback) connection.callback->complete();
  prefetch(connection, stream);
  return bytes;
}

std::vector<char>& rowOf(Memory& memory, const Channel& buffer, std::size_t row, bool isRead) {
  require(row < buffer.rows, "the remote buffer has no such row");
  std::vector<char>& bytes = memory.remoteRows[buffer.handle][row];
  require(!isRead || !bytes.empty(), "a row of a remote buffer is read before it is written");
  return bytes;
}

static bool isOffset(T t) { return t.elementType() == UNSIGNED_INT && t.numElements() == 1; }

}  // namespace mock

namespace poplar {
using namespace mock;

namespace program {

void Sequence::add(const Program& program) {
  step = new Step{nullptr, step, program.step, {}, {}, firstMeeting({step, program.step})};
}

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
  step = meeting(together(checkedCopy(debug, carries(*stream, Channel::kToDevice, target), &target),
                          [=](const Active& active) {
                            std::vector<char> bytes;
                            for (Memory* memory : active) {
                              if (!stream->isBroadcast || !memory->replica)
                                bytes = fromHost(connectionOf(*memory, *stream), *stream);
                              fromBytes(*memory, target, bytes);
                            }
                          },
                          {{}, {target}}));
}

Copy::Copy(Tensor source, const DataStream& target, bool, Debug debug) {
  const Channel* stream = target.channel;
  step = onEach(checkedCopy(debug, carries(*stream, Channel::kToHost, source), nullptr),
                [=](Memory& memory) {
                  std::vector<char> bytes = toBytes(memory, source);
                  lend(*stream, bytes, connectionOf(memory, *stream).plain);
                  traffic("received " + stream->handle + " " + std::to_string(bytes.size()));
                },
                {{source}});
  step = meeting(step);
}

Copy::Copy(const RemoteBuffer& source, Tensor target, Tensor offset, Debug debug) {
  const Channel* buffer = source.channel;
  const bool fits = carries(*buffer, Channel::kRemote, target) && isOffset(offset);
  step = onEach(checkedCopy(debug, fits, &target),
                [=](Memory& memory) {
                  fromBytes(memory, target, rowOf(memory, *buffer, memory.bits(offset)[0], true));
                },
                {{offset}, {target}});
  step = meeting(step);
}

Copy::Copy(Tensor source, const RemoteBuffer& target, Tensor offset, Debug debug) {
  const Channel* buffer = target.channel;
  const bool fits = carries(*buffer, Channel::kRemote, source) && isOffset(offset);
  step = onEach(checkedCopy(debug, fits, nullptr),
                [=](Memory& memory) {
                  rowOf(memory, *buffer, memory.bits(offset)[0], false) = toBytes(memory, source);
                },
                {{source, offset}});
  step = meeting(step);
}

Repeat::Repeat(unsigned count, const Program& body, Debug) {
  step = new Step{[count, body](const Active& active) {
                    for (unsigned i = 0; i < count; ++i) execute(body.step, active);
                  },
                  nullptr,
                  nullptr,
                  {},
                  {body.step},
                  firstMeeting({body.step})};
}

RepeatWhileTrue::RepeatWhileTrue(const Program& test, Tensor predicate, const Program& body, Debug debug) {
  // The checks of branches and of tiles see a loop of tests and of trips that each replica may skip.
  Sequence turn;
  turn.add(test);
  Sequence trip;
  trip.add(body);
  trip.add(test);
  turn.add(If(predicate, trip, Sequence(), debug));
  Step* loop = new Step(*Repeat(1, turn, debug).step);
  loop->action = [=](const Active& active) {
    for (Active going = active; !going.empty(); execute(body.step, going)) {
      execute(test.step, going);
      going.erase(
          std::remove_if(going.begin(), going.end(), [&](Memory* m) { return !m->bits(predicate)[0]; }),
          going.end());
    }
  };
  step = loop;
}

CrossReplicaCopy::CrossReplicaCopy(Tensor source, Tensor target, std::map<unsigned, unsigned> replicas,
                                   Debug debug) {
  const bool fits = source.elementType() == target.elementType() && source.shape() == target.shape();
  std::set<unsigned> targets;
  for (const auto& pair : replicas) targets.insert(pair.second);
  require(targets.size() == replicas.size(), "CrossReplicaCopy needs each replica once as a target");
  step = meeting(together(checkedCopy(debug, fits, &target),
                          [=](const Active& active) {
                            require(active.size() == replicas.size(), "CrossReplicaCopy needs every replica");
                            std::vector<std::vector<Bits>> sent;
                            for (Memory* memory : active) sent.push_back(memory->bits(source));
                            for (const auto& [from, to] : replicas) active.at(to)->set(target, sent.at(from));
                          },
                          {{source}, {target}}));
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
                  {thenBody.step, elseBody.step},
                  firstMeeting({thenBody.step, elseBody.step})};
}

Call::Call(Function function, Debug) { step = function.body; }

WriteUndef::WriteUndef(Tensor t) {
  step = onEach("WriteUndef",
                [=](Memory& memory) {
                  for (unsigned cell : of(t).cells()) memory.values[cell].defined = false;
                },
                {{}, {t}});
}

AssumeEqualAcrossReplicas::AssumeEqualAcrossReplicas(Tensor t) {
  Step* declaration = new Step(*together("AssumeEqualAcrossReplicas",
                                         [=](const Active& active) {
                                           for (Memory* memory : active)
                                             require(memory->bits(t) == active[0]->bits(t),
                                                     "the replicas differ, so the run could hang");
                                         },
                                         {{t}}));
  declaration->declaresEqual = true;
  step = declaration;
}

Sync::Sync(SyncType) {}

}  // namespace program

OptionFlags::OptionFlags(std::initializer_list<Option> options) {
  for (const Option& entry : options) set(entry.key, entry.value);
}

void OptionFlags::set(const std::string& key, const std::string& value) {
  using Entries = std::vector<std::pair<std::string, std::string>>;
  Entries* more = entries ? new Entries(*entries) : new Entries;
  more->erase(std::remove_if(more->begin(), more->end(), [&](const auto& old) { return old.first == key; }),
              more->end());
  more->emplace_back(key, value);
  entries = more;
}

}  // namespace poplar
