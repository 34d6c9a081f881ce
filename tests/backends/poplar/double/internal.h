// What the double's files share. Every element of every variable is a numbered cell, and a tensor lists
// cells.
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

constexpr unsigned kTilesPerIpu = 1472;
constexpr int kUnmapped = -1;

struct Root;

struct Elements {
  Root* root;
  Type type;
  Sizes shape;
  Cells cells;
};

struct Channel {
  enum Kind { kToDevice, kToHost, kRemote } kind;
  std::string handle;
  Type type;
  std::size_t size, rows;
};

struct Cell {
  int tile;
  enum : char { kVariable, kConstant, kReplicaIndex } role;
  unsigned mark;  // scratch, for finding repeats
  Bits initial;
  const char* name;
};

// The state of a top graph and of all its virtual graphs.
struct Root {
  unsigned ipus, replicas, marks = 0;
  std::vector<Cell> cells;
  std::deque<Elements> tensors;
  std::map<std::string, Channel> channels;
  std::set<std::string> codelets;
};

struct GraphState {
  Root* root;
  bool isTop;
  std::vector<unsigned> tiles;  // in the top graph's numbers
  std::vector<char> owns;       // by those numbers
};

struct Value {
  Bits bits;
  bool defined;
};

// One replica's memory. Computing with a value that was never written is an error.
struct Memory {
  std::vector<Bits> bits(T t) const;
  Numbers numbers(T t) const;
  void set(T t, const std::vector<Bits>& bits);
  void set(T t, const Numbers& numbers);

  unsigned replica;
  std::vector<Value> values;
  std::map<std::string, std::function<void(void*)>> callbacks;
  std::map<std::string, std::map<std::size_t, std::vector<char>>> remoteRows;
};

// The replicas run in step. Those that took the other branch of an `If` are not among the active ones.
using Active = std::vector<Memory*>;
struct Step {
  std::function<void(const Active&)> action;
  const Step *before = nullptr, *last = nullptr;  // a sequence has these instead
};

[[noreturn]] inline void fail(const std::string& message) { throw poplar_error(message); }
inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

std::size_t product(const Sizes& shape);
std::string text(const Sizes& shape);
const Elements& of(T t);
Tensor tensor(Root* root, Type type, Sizes shape, Cells cells);
bool overlap(T a, T b);
void execute(const Step* step, const Active& active);
const Step* together(std::string name, std::function<void(const Active&)> action);
const Step* onEach(std::string name, std::function<void(Memory&)> action);

// Integers wrap, and floats round to nearest even.
Bits wrapped(Bits bits, const Type& type);
std::int64_t integer(Bits bits, const Type& type);
double number(Bits bits, const Type& type);
Bits encoded(long double number, const Type& type);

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
  Tensor result(const Type& type, const Sizes& shape) const;
  void add(Prog prog, std::function<void(Memory&)> action) const;

  Graph& graph;
  const std::string name;

 private:
  [[noreturn]] void fail(const std::string& message) const;
  const DebugContext debug_;
};

// Appends a line to the file that POPLAR_DOUBLE_LOG names, if any.
void record(const std::string& line);

std::string option(Options options, const std::string& key, const std::string& otherwise);

}  // namespace mock
