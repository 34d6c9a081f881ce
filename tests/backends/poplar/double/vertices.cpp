// Codelets and compute sets. A codelet's source is compiled for the host, with vertex.h as its Poplar.
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <mutex>
#include <sstream>

#include "internal.h"
#include "vertex.h"

namespace mock {

struct FieldClass {
  std::string name;
  Type type;
  bool isWritten;
};

struct VertexClass {
  std::string name;
  std::vector<FieldClass> fields;
  bool (*compute)(const Span* fields);
};

struct VertexState {
  const VertexClass* definition;
  std::vector<Tensor> fields;
  int tile = -1;
  bool hasEstimate = false;
};

struct ComputeSetState {
  Root* root;
  std::deque<VertexState> vertices;
  bool isExecuted = false;
};

void checkPosition(const Span& field, long long position) {
  if (position < 0 || std::size_t(position) >= field.count)
    fail("a vertex reaches element " + std::to_string(position) + " of a field of " +
         std::to_string(field.count));
}

float widened(unsigned short bits) { return number(bits, HALF); }
unsigned short narrowed(float value) { return encoded(value, HALF); }

// A class starts on a line of its own, as does each field.
static std::vector<VertexClass> classesIn(const std::string& source) {
  std::vector<VertexClass> classes;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    char name[100], direction[100], element[100], end;
    if (std::sscanf(line.c_str(), "class %99s : public Vertex %c", name, &end) == 2)
      classes.push_back({name});
    if (std::sscanf(line.c_str(), " %99[A-Za-z]<Vector<%99[a-z ]>> %99[^;];", direction, element, name) != 3)
      continue;
    const Types types = {BOOL,           HALF,         FLOAT,    SIGNED_CHAR,      SHORT, INT, UNSIGNED_CHAR,
                         UNSIGNED_SHORT, UNSIGNED_INT, LONGLONG, UNSIGNED_LONGLONG};
    const Type* type =
        std::find_if(types.begin(), types.end(), [&](Type t) { return !std::strcmp(t.name, element); });
    if (type == types.end() || classes.empty()) fail(std::string("no vertex has a field of ") + element);
    classes.back().fields.push_back({name, *type, std::strcmp(direction, "Input") != 0});
  }
  return classes;
}

// Builds a library against the SDK that this file is in.
static void* built(const std::string& source) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(checkPosition), &self);
  const std::string library = self.dli_fname, lib = library.substr(0, library.rfind('/'));
  const char *compiler = std::getenv("CXX"), *temporary = std::getenv("TMPDIR");
  std::string folder = std::string(temporary ? temporary : "/tmp") + "/codelets-XXXXXX";
  require(mkdtemp(folder.data()), "there is no room to compile codelets");
  std::ofstream(folder + "/in.cpp") << source;
  const std::string command = std::string(compiler && *compiler ? compiler : "c++") +
                              " -std=c++17 -ffp-contract=off -Werror=double-promotion -fPIC -shared '-I" +
                              lib + "/../include' '" + folder + "/in.cpp' '" + library + "' -o '" + folder +
                              "/out.so' 2>&1";
  std::string output;
  std::FILE* pipe = popen(command.c_str(), "r");
  for (int c; pipe && (c = std::fgetc(pipe)) != EOF;) output += char(c);
  void* handle = pipe && !pclose(pipe) ? dlopen((folder + "/out.so").c_str(), RTLD_NOW) : nullptr;
  for (const char* file : {"/in.cpp", "/out.so", ""}) std::remove((folder + file).c_str());
  if (!handle) fail("the codelets do not compile: " + output.substr(0, 4000));
  return handle;
}

static const std::vector<VertexClass>& compiledClasses(const std::string& source) {
  static std::mutex mutex;
  static std::map<std::string, std::vector<VertexClass>> known;
  const std::lock_guard<std::mutex> lock(mutex);
  if (known.count(source)) return known[source];
  std::vector<VertexClass> classes = classesIn(source);
  std::string entries;
  for (const VertexClass& c : classes) {
    entries += "\nextern \"C\" bool run" + c.name + "(const mock::Span* next) { " + c.name + " vertex; ";
    for (const FieldClass& field : c.fields)
      entries += "static_cast<mock::Span&>(vertex." + field.name + ") = *next++; ";
    entries += "return vertex.compute(); }";
  }
  void* handle = built(source + entries);
  for (VertexClass& c : classes)
    c.compute = reinterpret_cast<decltype(c.compute)>(dlsym(handle, ("run" + c.name).c_str()));
  return known[source] = classes;
}

// It runs twice, with other bytes in its outputs. An element that then differs was never given a value.
static void runVertex(const VertexState& vertex, Memory& memory) {
  const std::vector<FieldClass>& fields = vertex.definition->fields;
  const Arithmetic before = memory.arithmetic;
  std::vector<std::vector<char>> bytes[2];
  for (char filling : {0, 1}) {
    std::vector<Span> spans;
    for (std::size_t i = 0; i < fields.size(); ++i) {
      const std::size_t count = vertex.fields[i].numElements();
      bytes[+filling].push_back(fields[i].isWritten ? std::vector<char>(count * fields[i].type.size, filling)
                                                    : toBytes(memory, vertex.fields[i]));
      spans.push_back({bytes[+filling].back().data(), count});
    }
    memory.arithmetic = before;
    require(vertex.definition->compute(spans.data()), "a vertex reports a failure");
  }
  for (std::size_t i = 0; i < fields.size(); ++i) {
    const char *first = bytes[0][i].data(), *second = bytes[1][i].data();
    const unsigned size = fields[i].type.size;
    for (unsigned cell : fields[i].isWritten ? of(vertex.fields[i]).cells() : Cells()) {
      Value& value = memory.values[cell] = {0, !std::memcmp(first, second, size)};
      std::memcpy(&value.bits, first, size);
      first += size, second += size;
    }
  }
}

static void checkVertex(const VertexState& vertex, const Root& root) {
  require(vertex.tile >= 0, "a vertex is not mapped to a tile");
  require(vertex.hasEstimate || root.target.type != TargetType::IPU_MODEL,
          "a vertex has no estimate of its cycles");
  for (T t : vertex.fields) {
    require(t.elements, "a field of a vertex is not connected");
    for (const Variable* variable : of(t).variables)
      require(variable->mapping, "a field is not mapped to tiles");
    // Poplar would add an exchange, which popxl never leaves to it.
    for (std::size_t i : {std::size_t(0), t.numElements() - 1})
      require(tileOf(t, i) == unsigned(vertex.tile), "a field is not on its vertex's tile");
  }
}

// Fails if vertices race. A variable that they write between them counts as written whole.
static Uses usesOf(const ComputeSetState& set) {
  std::map<const Variable*, std::vector<char>> written;
  std::map<const Variable*, Tensor> wholes;
  Uses uses;
  for (const bool isWritten : {true, false}) {
    for (const VertexState& vertex : set.vertices) {
      for (std::size_t i = 0; i < vertex.fields.size(); ++i) {
        if (vertex.definition->fields[i].isWritten != isWritten) continue;
        const Elements* whole = &of(vertex.fields[i]);
        require(whole->variables.size() == 1, "the double connects a field to one variable");
        while (!whole->parents.empty()) whole = whole->parents[0];
        const Variable* variable = whole->variables[0];
        if (wholes.emplace(variable, Tensor{whole}).second && !isWritten) uses.reads.push_back({whole});
        if (!isWritten && !written.count(variable)) continue;
        (isWritten ? uses.writes : uses.reads).push_back(vertex.fields[i]);
        std::vector<char>& marks = written[variable];
        marks.resize(variable->size);
        for (unsigned cell : of(vertex.fields[i]).cells()) {
          require(!marks[cell - variable->first], "an output overlaps another field in its compute set");
          marks[cell - variable->first] = isWritten;
        }
      }
    }
  }
  for (const auto& [variable, marks] : written) {
    if (!std::count(marks.begin(), marks.end(), 0)) uses.writes.push_back(wholes[variable]);
  }
  return uses;
}

}  // namespace mock

namespace poplar {
using namespace mock;

void Graph::addCodelets(std::stringstream& source, const std::string& flags) {
  require(flags == "-O2", "the double knows no such flag of the codelets' compiler");
  for (const VertexClass& c : compiledClasses(source.str()))
    require(state->root->vertexClasses.emplace(c.name, &c).second, "two codelets have one name");
}

// Like steps, compute sets are never freed.
ComputeSet Graph::addComputeSet(Debug) { return {new ComputeSetState{state->root}}; }

VertexRef Graph::addVertex(ComputeSet set, const std::string& vertexClass) {
  const auto found = state->root->vertexClasses.find(vertexClass);
  if (found == state->root->vertexClasses.end()) fail("there is no codelet " + vertexClass);
  require(set.state->root == state->root && !set.state->isExecuted, "the compute set takes no more vertices");
  set.state->vertices.push_back({found->second, std::vector<Tensor>(found->second->fields.size())});
  return {&set.state->vertices.back()};
}

FieldRef VertexRef::operator[](const std::string& field) const {
  const std::vector<FieldClass>& fields = state->definition->fields;
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (fields[i].name == field) return {state, i};
  }
  fail(state->definition->name + " has no field " + field);
}

void Graph::connect(FieldRef field, T t) {
  const FieldClass& declared = field.vertex->definition->fields[field.index];
  require(t.rank() == 1 && t.elementType() == declared.type, "a field needs a vector of its own type");
  require(!declared.isWritten || t.isParallelWriteable(), "a vertex writes a constant or a broadcast view");
  field.vertex->fields[field.index] = t;
}

void Graph::setTileMapping(VertexRef vertex, unsigned tile) {
  require(tile < state->tiles.size(), "the graph has no such tile");
  vertex.state->tile = state->tiles[tile];
}

void Graph::setPerfEstimate(VertexRef vertex, std::uint64_t) { vertex.state->hasEstimate = true; }

program::Execute::Execute(ComputeSet set, Debug debug) {
  set.state->isExecuted = true;
  for (const VertexState& vertex : set.state->vertices) checkVertex(vertex, *set.state->root);
  step = onEach(
      std::string("Execute (") + debug.name + ")",
      [set](Memory& memory) {
        for (const VertexState& vertex : set.state->vertices) runVertex(vertex, memory);
      },
      usesOf(*set.state));
}

}  // namespace poplar
