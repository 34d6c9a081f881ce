// A test double of Poplar: the calls that popxl emits, and no others. It is not Graphcore's code.
//
// Handles are plain pointers with no destructor, which keeps generated code quick to compile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <iosfwd>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace mock {
struct Elements;
struct GraphState;
struct EngineState;
struct Root;
struct Step;
struct Channel;
struct ComputeSetState;
struct VertexState;
}  // namespace mock

namespace poplar {

using Sizes = std::vector<std::size_t>;

// A list that a call only reads.
template <class Item>
struct ArrayRef {
  ArrayRef(std::initializer_list<Item> items) : first(std::data(items)), count(items.size()) {}
  ArrayRef(const std::vector<Item>& items) : first(items.data()), count(items.size()) {}
  std::vector<Item> list() const { return std::vector<Item>(first, first + count); }
  const Item* first;
  std::size_t count;
};

struct poplar_error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Type {
  const char* name;
  char kind;  // bool, signed, unsigned or float
  unsigned size;
  bool operator==(const Type& other) const { return kind == other.kind && size == other.size; }
  bool operator!=(const Type& other) const { return !(*this == other); }
};
extern const Type BOOL, SIGNED_CHAR, UNSIGNED_CHAR, SHORT, UNSIGNED_SHORT, INT, UNSIGNED_INT, LONGLONG,
    UNSIGNED_LONGLONG, HALF, FLOAT, QUARTER, QUARTER_METADATA;

struct DebugContext {
  DebugContext(const char* name = "") : name(name) {}
  const char* name;
};

struct OptionFlags {
  struct Option {
    const char *key, *value;
  };
  OptionFlags() = default;
  OptionFlags(std::initializer_list<Option> options);
  void set(const std::string& key, const std::string& value);
  const std::vector<std::pair<std::string, std::string>>* entries = nullptr;
};

struct Tensor {
  Sizes shape() const;
  std::size_t dim(unsigned axis) const;
  unsigned rank() const;
  std::size_t numElements() const;
  Type elementType() const;
  bool isParallelWriteable() const;

  Tensor slice(std::size_t begin, std::size_t end, unsigned axis) const;
  Tensor dimShuffle(ArrayRef<unsigned> permutation) const;
  Tensor reshape(ArrayRef<std::size_t> shape) const;
  Tensor flatten() const;
  Tensor expand(ArrayRef<std::size_t> axes) const;
  Tensor squeeze(ArrayRef<std::size_t> axes) const;
  Tensor broadcast(unsigned times, unsigned axis) const;
  Tensor reverse(unsigned axis) const;
  Tensor reinterpret(const Type& type) const;

  const mock::Elements* elements = nullptr;
};
Tensor concat(const std::vector<Tensor>& ts, unsigned axis);

struct DataStream {
  const mock::Channel* channel;
};
struct RemoteBuffer {
  const mock::Channel* channel;
};
struct Function {
  const mock::Step* body;
};

struct ComputeSet {
  mock::ComputeSetState* state;
};
struct FieldRef {
  mock::VertexState* vertex;
  std::size_t index;
};
struct VertexRef {
  FieldRef operator[](const std::string& field) const;
  mock::VertexState* state;
};

enum class SyncType { INTERNAL };

namespace program {
struct Program {
  const mock::Step* step = nullptr;
};
struct Sequence : Program {
  void add(const Program& program);
};
struct Copy : Program {
  Copy(Tensor source, Tensor target, bool dontOutline, const DebugContext& debug);
  Copy(const DataStream& source, Tensor target, bool rearrangeOnHost, const DebugContext& debug);
  Copy(Tensor source, const DataStream& target, bool rearrangeOnHost, const DebugContext& debug);
  Copy(const RemoteBuffer& source, Tensor target, Tensor offset, const DebugContext& debug);
  Copy(Tensor source, const RemoteBuffer& target, Tensor offset, const DebugContext& debug);
};
struct Repeat : Program {
  Repeat(unsigned count, const Program& body, const DebugContext& debug);
};
struct RepeatWhileTrue : Program {
  RepeatWhileTrue(const Program& test, Tensor predicate, const Program& body, const DebugContext& debug);
};
struct CrossReplicaCopy : Program {
  CrossReplicaCopy(Tensor source, Tensor target, std::map<unsigned, unsigned> replicas,
                   const DebugContext& debug);
};
struct If : Program {
  If(Tensor predicate, const Program& thenBody, const Program& elseBody, const DebugContext& debug);
};
struct Call : Program {
  Call(Function function, const DebugContext& debug);
};
struct Execute : Program {
  Execute(ComputeSet set, const DebugContext& debug);
};
struct WriteUndef : Program {
  explicit WriteUndef(Tensor t);
};
struct AssumeEqualAcrossReplicas : Program {
  explicit AssumeEqualAcrossReplicas(Tensor t);
};
struct Sync : Program {
  explicit Sync(SyncType type);
};
}  // namespace program

// It converts to a string, but is not one.
struct StringRef {
  operator std::string() const { return text; }
  const char* text;
};

enum class TargetType { IPU, IPU_MODEL, CPU };
struct Target {
  static Target createIPUTarget(unsigned ipus, const std::string& architecture);
  TargetType getTargetType() const { return type; }
  StringRef getTargetArchString() const { return {version == 2 ? "ipu2" : "ipu21"}; }
  unsigned getTilesPerIPU() const { return tilesPerIpu; }
  std::size_t getTypeSize(const Type& type) const { return type.size; }
  unsigned getNumTiles() const { return tiles ? tiles : ipus * getTilesPerIPU(); }
  unsigned ipus;
  TargetType type = TargetType::IPU;
  unsigned tilesPerIpu = 1472, version = 2;
  unsigned tiles = 0;  // of a graph's own target
};

class Device {
 public:
  static Device createCPUDevice() { return {0, {1, TargetType::CPU, 1}}; }
  Device(unsigned first, const Target& target) : first_(first), target_(target) {}
  Device(const Device&) = delete;
  Device(Device&&) = default;
  bool attach();
  void detach();
  const Target& getTarget() const { return target_; }
  unsigned attachment = 0;  // another number each time, and 0 while detached

 private:
  unsigned first_;
  Target target_;
};

struct IPUModel {
  explicit IPUModel(const char* architecture) : target_(Target::createIPUTarget(1, architecture)) {}
  Device createDevice() const { return {0, {numIPUs, TargetType::IPU_MODEL, tilesPerIPU, target_.version}}; }
  unsigned numIPUs = 1, tilesPerIPU = 1472;
  bool compileIPUCode = true;

 private:
  Target target_;
};

struct DeviceManager {
  static DeviceManager createDeviceManager() { return {}; }
  std::vector<Device> getDevices(TargetType type, unsigned ipus, const OptionFlags& options) const;
};

struct replication_factor {
  explicit replication_factor(unsigned count) : count(count) {}
  unsigned count;
};
enum class VariableMappingMethod { LINEAR };
enum class ReplicatedStreamMode { REPLICATE, BROADCAST };

class Graph {
 public:
  Graph(const Target& target, replication_factor replicas);
  Graph(Graph&& other) noexcept : state(std::exchange(other.state, nullptr)) {}
  ~Graph();

  const Target& getTarget() const;
  Graph createVirtualGraph(unsigned firstTile, unsigned endTile);
  Graph createVirtualGraph(const std::vector<unsigned>& tiles);
  Tensor addVariable(const Type& type, const Sizes& shape, const DebugContext& debug);
  Tensor addVariable(const Type& type, const Sizes& shape, VariableMappingMethod, const DebugContext& debug);
  template <class Number>
  Tensor addConstant(const Type& type, const Sizes& shape, Number value, const DebugContext& debug) {
    return constant(type, shape, value, debug);
  }
  Tensor addReplicationIndexConstant();
  Tensor clone(const Tensor& t, const DebugContext& debug);
  Tensor clone(const Type& type, const Tensor& metadata, const Tensor& t, const DebugContext& debug);
  void setTileMapping(const Tensor& t, unsigned tile);
  void addCodelets(std::stringstream& source, const std::string& flags);
  ComputeSet addComputeSet(const DebugContext& debug);
  VertexRef addVertex(ComputeSet set, const std::string& vertexClass);
  void connect(FieldRef field, const Tensor& t);
  void setTileMapping(VertexRef vertex, unsigned tile);
  void setPerfEstimate(VertexRef vertex, std::uint64_t cycles);
  Function addFunction(const program::Program& body);
  DataStream addHostToDeviceFIFO(const std::string& handle, const Type& type, std::size_t size,
                                 ReplicatedStreamMode mode, const OptionFlags& options = {});
  DataStream addDeviceToHostFIFO(const std::string& handle, const Type& type, std::size_t size);
  RemoteBuffer addRemoteBuffer(const std::string& handle, const Type& type, std::size_t size,
                               std::size_t rows, bool rearrangeOnHost, bool optimiseMemory);

  mock::GraphState* state;

 private:
  explicit Graph(mock::GraphState* state) : state(state) {}
  Tensor constant(const Type& type, const Sizes& shape, long double value, const DebugContext& debug);
};

struct FloatingPointBehaviour {
  FloatingPointBehaviour(bool inv, bool div0, bool oflo, bool esr, bool nanoo)
      : inv(inv), div0(div0), oflo(oflo), esr(esr), nanoo(nanoo) {}
  bool inv, div0, oflo, esr, nanoo;
};
void setFloatingPointBehaviour(Graph& graph, program::Sequence& prog, const FloatingPointBehaviour& behaviour,
                               const DebugContext& debug);
void setStochasticRounding(Graph& graph, program::Sequence& prog, bool isOn, const DebugContext& debug);

struct Executable {
  // What it writes opens only in this process, as Poplar's opens only in one version.
  void serialize(std::ostream& out) const;
  static Executable deserialize(std::istream& in);
  mock::Root* root;
  std::vector<program::Program> programs;
  OptionFlags options;
};
Executable compileGraph(const Graph& graph, const std::vector<program::Program>& programs,
                        const OptionFlags& options);

struct StreamCallback {
  enum class Result { Success, NotAvailable };
  virtual ~StreamCallback() = default;
  virtual Result prefetch(void* data) = 0;
  virtual void fetch(void* data) = 0;
  virtual void complete() = 0;
  virtual void invalidatePrefetched() {}
};

class Engine {
 public:
  Engine(Executable&& executable, const OptionFlags& options);
  Engine(const Graph& graph, const std::vector<program::Program>& programs, const OptionFlags& options);
  Engine(const Engine&) = delete;
  ~Engine();
  void load(const Device& device);
  void connectStreamToCallback(const std::string& handle, unsigned replica,
                               std::function<void(void*)> callback);
  void connectStreamToCallback(const std::string& handle, unsigned replica,
                               std::unique_ptr<StreamCallback> callback);
  void run(unsigned program);
  void copyToRemoteBuffer(void* source, const std::string& handle, int row, unsigned replica);
  void copyFromRemoteBuffer(const std::string& handle, void* target, int row, unsigned replica);

 private:
  mock::EngineState* state_;
};

}  // namespace poplar
