// What the double's files share. Every element of every variable is a numbered cell. A tensor lists its
// cells only when a program runs, so a graph of any size can be built and checked.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <set>

#include "poplibs.h"

namespace mock {

using namespace poplar;
using Bits = std::uint64_t;
using Cells = std::vector<unsigned>;
using Numbers = std::vector<double>;
using Types = std::initializer_list<Type>;

constexpr std::size_t kTileBytes = 624 * 1024;

struct Root;
struct VertexClass;

using Shares = std::map<unsigned, std::size_t>;  // an amount for each tile, in the top graph's numbers

struct Mapping {
  std::function<unsigned(std::size_t)> tileOf;  // an element, by its row-major position
  Shares shares;                                // of the elements
};

struct Variable {
  enum Role { kVariable, kConstant, kReplicaIndex } role;
  Bits initial;
  std::string name;
  std::size_t first, size;  // its cells
  unsigned elementBytes;
  const Mapping* mapping;  // null until it is mapped
  Tensor metadata;         // of QUARTER
  std::map<std::size_t, std::pair<std::size_t, unsigned>>
      runs;  // mapped one by one: by start, the size and the tile
  std::size_t inRuns = 0;
};

// All of a variable, a view of one parent, or several parents end to end.
struct Elements {
  const Cells& cells() const;  // slow the first time

  Root* root;
  Type type;
  Sizes shape;
  std::size_t size;
  std::vector<Variable*> variables;
  std::vector<const Elements*> parents;
  std::ptrdiff_t offset;
  std::vector<std::ptrdiff_t>
      strides;  // in the parent's row-major positions. With none, the order is its own
  mutable enum Repeats { kNo, kYes, kUnknown } repeats;
  mutable Cells listed;
};

struct Channel {
  enum Kind { kToDevice, kToHost, kRemote } kind;
  std::string handle;
  Type type;
  std::size_t size, rows;
  bool isBroadcast = false;
  unsigned depth = 1;  // of prefetching
};

// The state of a top graph and of all its virtual graphs.
struct Root {
  unsigned ipus, replicas, tilesPerIpu;
  std::size_t cells = 0;
  std::deque<Variable> variables;
  std::deque<Mapping> mappings;
  std::vector<std::string> notes;  // for the report on the tiles
  std::deque<Elements> tensors;
  std::map<std::string, Channel> channels;
  std::set<std::string> codelets;
  Target target;
  bool isKept = false;  // for a serialised executable
  std::map<std::string, const VertexClass*> vertexClasses;
};

struct GraphState {
  Root* root;
  bool isTop;
  std::vector<unsigned> tiles;  // in the top graph's numbers
  std::vector<char> owns;       // by those numbers
  Target target;
};

struct Value {
  Bits bits;
  bool defined;
};

struct Connection {
  std::function<void(void*)> plain;
  std::shared_ptr<StreamCallback> callback;
  std::deque<std::vector<char>> prefetched;  // it outlasts a run
  bool mayPrefetch;
};

// How one replica rounds. Each rounding at random steps `noise`, so replicas that do other work drift apart.
struct Arithmetic {
  enum Overflow { kInfinity, kSaturate, kNan } overflow = kInfinity;  // a chip must be told one of the others
  bool isStochastic = false;
  bool hasReadInfinity = false;  // in this step, which may then pass it on. No step makes one in float16
  Bits noise = 0;
};

// While one lives, `encoded` rounds float16 by its modes.
struct Computing {
  explicit Computing(Arithmetic& chip) { (now = &chip)->hasReadInfinity = false; }
  ~Computing() { now = nullptr; }
  static thread_local Arithmetic* now;
};

// One replica's memory. Computing with a value that was never written is an error.
struct Memory {
  std::vector<Bits> bits(T t) const;
  Numbers numbers(T t) const;
  void set(T t, const std::vector<Bits>& bits);
  void set(T t, const Numbers& numbers);

  unsigned replica;
  std::vector<Value> values;
  std::map<std::string, Connection> connections;
  std::map<std::string, std::map<std::size_t, std::vector<char>>> remoteRows;
  Arithmetic arithmetic;
};

// The replicas run in step. Those that took the other branch of an `If` are not among the active ones.
using Active = std::vector<Memory*>;

// What a step does with memory. Liveness is worked out from it.
struct Uses {
  std::vector<Tensor> reads, writes;
  Shares scratch;  // in bytes
  std::string name;
};

struct Step {
  std::function<void(const Active&)> action;
  const Step *before = nullptr, *last = nullptr;  // a sequence has these instead
  Uses uses;
  std::vector<const Step*> bodies;  // the branches of an If, or the one body of a loop
  std::string meeting;              // the first step within it at which all replicas must meet, if any
  bool declaresEqual = false;       // what it reads
};

[[noreturn]] inline void fail(const std::string& message) { throw poplar_error(message); }
inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

std::size_t product(const Sizes& shape);
std::string text(const Sizes& shape);
const Elements& of(T t);
bool overlap(T a, T b);
bool repeats(T t);  // whether it shows an element twice
bool isWhole(T t);  // whether it shows each element of one variable once
// The variable that holds an element of a tensor, and the element's position in it.
std::pair<const Variable*, std::size_t> locate(T t, std::size_t position);
void execute(const Step* step, const Active& active);
const Step* together(std::string name, std::function<void(const Active&)> action, Uses uses = {});
const Step* onEach(std::string name, std::function<void(Memory&)> action, Uses uses = {});
// A step that all replicas must reach.
const Step* meeting(const Step* step);
// Fails if replicas could take different branches around such a step.
void checkBranches(const Step* program);
std::vector<char> toBytes(const Memory& memory, T t);
void prefetch(Connection& connection, const Channel& stream);
std::vector<char>& rowOf(Memory& memory, const Channel& buffer, std::size_t row, bool isRead);

unsigned tileOf(T t, std::size_t position);
Shares sharesOf(T t);  // exact for a whole variable or a small view, and otherwise from a sample
// Equal runs of whole grains, on as many of the graph's tiles as get 128 bytes, from its tile `first` on.
Mapping evenly(const Graph& graph, const Type& type, std::size_t size, std::size_t grain, std::size_t first);
// Stands for the layout that a planner chooses: even, and another for each `plan`.
Mapping planned(const Graph& graph, const Type& type, std::size_t size, const std::string& plan);
Mapping mappingOf(T t);
Tensor mapped(T whole, Mapping mapping);
// Notes a copy whose ends are on different tiles of one IPU.
void noteCopy(const std::string& name, T source, T target);
// Fails if a tile ever holds more than it can, unless `mayOverflow`. It writes the most that a tile of each
// IPU holds, and the notes, to the file that POPLAR_DOUBLE_TILES names.
void checkTiles(const Root& root, const std::vector<program::Program>& programs, bool mayOverflow);

Bits mixed(Bits state, Bits more);
double fractionOf(Bits bits);
double roundedSteps(double steps);  // to a whole number, as `Computing::now` says
Bits overflowedHalf(bool isInfinite);
Numbers quarterNumbers(const Memory& memory, T t);
Tensor castFromQuarter(Graph& graph, T t, const Type& type, Prog prog, Debug debug);

// Integers wrap, and floats round to nearest even, but see `Computing`.
Bits wrapped(Bits bits, const Type& type);
std::int64_t integer(Bits bits, const Type& type);
double number(Bits bits, const Type& type);
Bits encoded(long double number, const Type& type);
// Where PopLibs starts a maximum of floats is minus this. Some of its float32 vertices do start from
// infinity.
inline double largestFinite(const Type& type) { return type.size == 2 ? 65504 : 0x1.fffffep127; }

// One call of a library, with the checks that all of them make.
class Op {
 public:
  // `codelets` is the library whose codelets it needs, if any.
  Op(Graph& graph, const char* codelets, const char* name, Debug debug);

  void require(bool condition, const char* message) const;
  // The tensor must be mapped to the graph's tiles, and have one of the types if any are given.
  void reads(T t, Types types = {}) const;
  void reads(T t, const Type& type, const Sizes& shape) const;
  void writes(T t, Types types = {}) const;
  // Each option must be among `known`, as "key=value", or as "key" if it is a proportion.
  void accepts(Options options, std::initializer_list<const char*> known) const;
  // It is laid out as an operand of its shape, if one was read, and otherwise linearly from tile 0.
  Tensor result(const Type& type, const Sizes& shape) const;
  Tensor result(const Type& type, const Sizes& shape, Mapping mapping) const;
  // The call works on a copy of an operand that is not laid out like this.
  void wants(T t, const Mapping& mapping) const;
  void add(Prog prog, std::function<void(Memory&)> action) const;

  Graph& graph;
  const std::string name;
  mutable Uses uses;  // so far

 private:
  void check(T t, Types types) const;
  [[noreturn]] void fail(const std::string& message) const;
  const DebugContext debug_;
  const std::size_t firstOwnCell_;  // the call's own temporaries are not live before it
};

// Appends a line to the file that POPLAR_DOUBLE_LOG names, if any.
void record(const std::string& line);

// As `record`, to POPLAR_DOUBLE_TRAFFIC: what was compiled, and what passed between the host and the device.
void traffic(const std::string& line);

std::string option(Options options, const std::string& key, const std::string& otherwise);

}  // namespace mock
