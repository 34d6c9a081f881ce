// Where tensors are, and how much each tile holds at its fullest.
//
// The count is coarse. It has variables, constants, live temporaries, the blocks of matmuls, and the copies
// that a call makes of badly placed operands. It has no code and no padding, so a chip needs more.
#include <cstdlib>
#include <fstream>

#include "internal.h"

namespace mock {

constexpr std::size_t kLeastBytesPerTile = 128, kVectorBytes = 8, kSamples = 8192;

static const char* reportPath() { return std::getenv("POPLAR_DOUBLE_TILES"); }

unsigned tileOf(T t, std::size_t position) {
  const auto [variable, index] = locate(t, position);
  return variable->mapping->tileOf(index);
}

Shares sharesOf(T t) {
  if (isWhole(t)) return of(t).variables[0]->mapping->shares;
  const std::size_t size = t.numElements(), samples = std::min(size, kSamples);
  Shares shares;
  for (std::size_t i = 0; i < samples; ++i) {
    const std::size_t begin = i * size / samples, count = (i + 1) * size / samples - begin;
    shares[tileOf(t, begin + i % count)] += count;
  }
  return shares;
}

Mapping mappingOf(T t) {
  const Elements* e = &of(t);
  while (e->parents.size() == 1 && e->strides.empty()) e = e->parents[0];
  if (e->parents.empty()) return *e->variables[0]->mapping;
  return {[t](std::size_t i) { return tileOf(t, i); }, sharesOf(t)};
}

Tensor mapped(T whole, Mapping mapping) {
  require(isWhole(whole), "the double maps only whole variables");
  of(whole).variables[0]->mapping = &of(whole).root->mappings.emplace_back(std::move(mapping));
  return whole;
}

Mapping evenly(const Graph& graph, const Type& type, std::size_t size, std::size_t grain, std::size_t first) {
  const unsigned* tiles = graph.state->tiles.data();
  const std::size_t count = graph.state->tiles.size();
  const std::size_t least = std::max((size + count - 1) / count, kLeastBytesPerTile / type.size);
  const std::size_t each = (least + grain - 1) / grain * grain;
  Mapping mapping = {[=](std::size_t i) { return tiles[(first + i / each) % count]; }};
  for (std::size_t i = 0; i < size; i += each) mapping.shares[mapping.tileOf(i)] = std::min(each, size - i);
  return mapping;
}

static Mapping linearly(const Graph& graph, const Type& type, std::size_t size, std::size_t first) {
  return evenly(graph, type, size, kVectorBytes / type.size, first);
}

Mapping planned(const Graph& graph, const Type& type, std::size_t size, const std::string& plan) {
  return linearly(graph, type, size, std::hash<std::string>()(plan) >> 8);
}

// Whether some elements from all over a tensor are where `wanted` says.
static bool follows(T t, const std::function<unsigned(std::size_t)>& wanted) {
  const std::size_t size = t.numElements();
  for (std::size_t i = 0; i < std::min<std::size_t>(size, 32); ++i) {
    const std::size_t position = size <= 32 ? i : i * 2654435761u % size;
    if (tileOf(t, position) != wanted(position)) return false;
  }
  return true;
}

static void noteMove(const char* verb, const std::string& name, T t) {
  const std::size_t bytes = t.numElements() * t.elementType().size;
  of(t).root->notes.push_back(verb + (" " + std::to_string(bytes)) + " " + name);
}

void noteCopy(const std::string& name, T source, T target) {
  if (!reportPath() || !locate(source, 0).first->mapping || !locate(target, 0).first->mapping) return;
  const unsigned tiles = of(source).root->tilesPerIpu;
  if (tileOf(source, 0) / tiles != tileOf(target, 0) / tiles || of(source).repeats == Elements::kYes) return;
  if (!follows(source, [&](std::size_t i) { return tileOf(target, i); })) noteMove("moved", name, source);
}

void Op::wants(T t, const Mapping& mapping) const {
  if (follows(t, mapping.tileOf)) return;
  for (const auto& [tile, count] : mapping.shares) uses.scratch[tile] += count * t.elementType().size;
  noteMove("rearranged", name, t);
}

Tensor Op::result(const Type& type, const Sizes& shape, Mapping mapping) const {
  return uses.writes.emplace_back(mapped(graph.addVariable(type, shape, debug_), std::move(mapping)));
}

Tensor Op::result(const Type& type, const Sizes& shape) const {
  for (T t : uses.reads) {
    const bool isQuickToTell = of(t).repeats != Elements::kUnknown || t.numElements() <= kSamples;
    if (of(t).shape == shape && isQuickToTell && t.isParallelWriteable())
      return result(type, shape, mappingOf(t));
  }
  return result(type, shape, linearly(graph, type, product(shape), 0));
}

// Walks a program backwards. A variable is live from a write of all of it to the last read of any of it.
class Liveness {
 public:
  using Live = std::set<const Variable*>;

  // The `permanent` variables are held throughout.
  Liveness(const Root& root, const Live& permanent)
      : peaks(root.ipus * root.tilesPerIpu),
        causes(peaks.size()),
        held_(peaks.size()),
        permanent_(permanent) {
    for (const Variable* variable : permanent) change(*variable, 1);
  }

  // Returns what the program reads before it writes it.
  Live run(const Step* program) {
    walk(program);
    const Live atStart = live_;
    for (const Variable* variable : atStart) drop(variable);
    return atStart;
  }

  Sizes peaks;
  std::vector<const Uses*> causes;

 private:
  void walk(const Step* step) {
    for (; step && !step->action; step = step->before) walk(step->last);
    if (!step) return;
    if (step->bodies.size() == 1) {  // a turn of a loop is followed by another, or by none
      branch({step->bodies[0], nullptr});
      walk(step->bodies[0]);
    } else if (!step->bodies.empty()) {
      branch(step->bodies);
    }
    const Uses& uses = *(current_ = &step->uses);
    Live replaced;
    for (T t : uses.writes) {
      for (const Variable* variable : of(t).variables) hold(variable);
      if (isWhole(t)) replaced.insert(of(t).variables[0]);
    }
    for (T t : uses.reads) {
      for (const Variable* variable : of(t).variables) hold(variable), replaced.erase(variable);
    }
    for (const auto& [tile, bytes] : uses.scratch) reach(tile, held_[tile] + bytes);
    for (const Variable* variable : replaced) drop(variable);
  }

  void branch(const std::vector<const Step*>& bodies) {
    const Live after = live_;
    Live before;
    for (const Step* body : bodies) {
      for (const Variable* variable : Live(live_)) {
        if (!after.count(variable)) drop(variable);
      }
      for (const Variable* variable : after) hold(variable);
      walk(body);
      before.insert(live_.begin(), live_.end());
    }
    for (const Variable* variable : before) hold(variable);
  }

  void hold(const Variable* variable) {
    if (!permanent_.count(variable) && live_.insert(variable).second) change(*variable, 1);
  }

  void drop(const Variable* variable) {
    if (live_.erase(variable)) change(*variable, -1);
  }

  void change(const Variable& variable, int sign) {
    for (const auto& [tile, count] : variable.mapping->shares)
      reach(tile, held_[tile] += sign * count * variable.elementBytes);
  }

  void reach(unsigned tile, std::size_t bytes) {
    if (bytes > peaks[tile]) peaks[tile] = bytes, causes[tile] = current_;
  }

  Sizes held_;
  const Live permanent_;
  Live live_;
  const Uses* current_ = nullptr;
};

void checkTiles(const Root& root, const std::vector<program::Program>& programs, bool mayOverflow) {
  Liveness::Live permanent;
  for (const Variable& variable : root.variables) {
    if (!variable.mapping) fail("the tensor " + variable.name + " is not mapped to tiles");
    if (variable.role != Variable::kVariable) permanent.insert(&variable);
  }
  Liveness first(root, permanent);
  for (const program::Program& program : programs) permanent.merge(first.run(program.step));
  Liveness memory(root, permanent);
  for (const program::Program& program : programs) memory.run(program.step);

  const auto peaks = memory.peaks.begin();
  if (reportPath()) {
    std::ofstream report(reportPath());
    for (auto ipu = peaks; ipu != memory.peaks.end(); ipu += root.tilesPerIpu)
      report << "fullest " << *std::max_element(ipu, ipu + root.tilesPerIpu) << "\n";
    for (const std::string& note : root.notes) report << note << "\n";
  }
  const std::size_t tile = std::max_element(peaks, memory.peaks.end()) - peaks;
  if (peaks[tile] <= kTileBytes || mayOverflow) return;
  fail("out of memory: tile " + std::to_string(tile) + " needs " + std::to_string(peaks[tile]) + " of " +
       std::to_string(kTileBytes) + " bytes" +
       (memory.causes[tile] ? " at " + memory.causes[tile]->name : ""));
}

}  // namespace mock

namespace poplar {
using namespace mock;

Tensor Graph::addVariable(const Type& type, const Sizes& shape, VariableMappingMethod, Debug debug) {
  return mapped(addVariable(type, shape, debug), linearly(*this, type, product(shape), 0));
}

Tensor Graph::clone(T t, Debug debug) {
  Op(*this, nullptr, "clone", debug).reads(t);
  require(t.isParallelWriteable(), "a clone of a constant or of a broadcast view could not be written");
  return mapped(addVariable(t.elementType(), t.shape(), debug), mappingOf(t));
}

void Graph::setTileMapping(T t, unsigned tile) {
  require(tile < state->tiles.size(), "the graph has no such tile");
  const unsigned own = state->tiles[tile];
  const std::size_t size = t.numElements();
  if (isWhole(t)) return void(mapped(t, {[own](std::size_t) { return own; }, {{own, size}}}));
  Variable& variable = *of(t).variables[0];
  const std::size_t start = locate(t, 0).second;
  require(start == variable.inRuns &&
              locate(t, size - 1) == std::pair<const Variable*, std::size_t>(&variable, start + size - 1),
          "the double maps the parts of a variable in order");
  variable.runs[start] = {size, own};
  if ((variable.inRuns += size) < variable.size) return;
  Mapping mapping = {
      [&runs = variable.runs](std::size_t i) { return (--runs.upper_bound(i))->second.second; }};
  for (const auto& run : variable.runs) mapping.shares[run.second.second] += run.second.first;
  variable.mapping = &state->root->mappings.emplace_back(std::move(mapping));
}

}  // namespace poplar

namespace poputil {

void mapTensorLinearlyWithOffset(Graph& graph, T t, unsigned offset, bool ascending) {
  require(ascending && offset < graph.state->tiles.size(),
          "the double maps upwards, from a tile of the graph");
  mapped(t, linearly(graph, t.elementType(), t.numElements(), offset));
}

// Each element is beside one of those that it is broadcast to.
Tensor createBroadcastOperand(Graph& graph, T full, const Type& type, unsigned dim, bool, Debug debug) {
  const Op op(graph, nullptr, "createBroadcastOperand", debug);
  op.reads(full);
  const Sizes shape = full.shape();
  const std::size_t size = full.dim(dim), inner = product(Sizes(shape.begin() + dim + 1, shape.end()));
  const std::size_t outer = full.numElements() / size / inner;
  Mapping mapping = {[=](std::size_t i) { return tileOf(full, (i * outer / size * size + i) * inner); }};
  for (std::size_t i = 0; i < size; ++i) ++mapping.shares[mapping.tileOf(i)];
  return op.result(type, {size}, std::move(mapping));
}

}  // namespace poputil
