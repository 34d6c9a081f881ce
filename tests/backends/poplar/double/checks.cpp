// The checks that every library call makes, and poputil.
#include "internal.h"

namespace mock {

Op::Op(Graph& graph, const char* codelets, const char* name, Debug debug)
    : graph(graph),
      name(std::string(name) + " (" + debug.name + ")"),
      debug_(debug),
      firstOwnCell_(graph.state->root->cells) {
  if (codelets && !graph.state->root->codelets.count(codelets)) {
    fail(std::string("the codelets of ") + codelets + " were not added");
  }
}

void Op::fail(const std::string& message) const { throw poputil::poplibs_error(name + ": " + message); }

void Op::require(bool condition, const char* message) const {
  if (!condition) fail(message);
}

void Op::reads(T t, Types types) const {
  check(t, types);
  if (of(t).variables[0]->first < firstOwnCell_) uses.reads.push_back(t);
}

void Op::check(T t, Types types) const {
  require(of(t).root == graph.state->root, "an operand belongs to another graph");
  const char* owns = graph.state->owns.data();
  for (const Variable* variable : of(t).variables) {
    require(variable->mapping, "an operand is not mapped to tiles");
    for (const auto& share : variable->mapping->shares)
      require(owns[share.first], "an operand is on tiles outside the virtual graph");
  }
  if (types.size() && std::find(types.begin(), types.end(), t.elementType()) == types.end()) {
    fail(std::string("it does not take the type ") + t.elementType().name);
  }
}

void Op::reads(T t, const Type& type, const Sizes& shape) const {
  reads(t, {type});
  if (t.shape() != shape) fail("an operand has the shape " + text(t.shape()) + ", not " + text(shape));
}

void Op::writes(T t, Types types) const {
  check(t, types);
  uses.writes.push_back(t);
  require(t.isParallelWriteable(), "it writes a constant or a broadcast view");
}

void Op::accepts(Options options, std::initializer_list<const char*> known) const {
  if (!options.entries) return;
  for (const auto& [key, value] : *options.entries) {
    char* end;
    const double share = std::strtod(value.c_str(), &end);
    const std::string wanted = !*end && share >= 0 && share <= 1 ? key : key + "=" + value;
    if (std::find(known.begin(), known.end(), wanted) == known.end()) fail("bad option " + key + "=" + value);
  }
}

void Op::add(Prog prog, std::function<void(Memory&)> action) const { prog.add({onEach(name, action, uses)}); }

std::string option(Options options, const std::string& key, const std::string& otherwise) {
  for (std::size_t i = 0; options.entries && i < options.entries->size(); ++i) {
    if (options.entries->at(i).first == key) return options.entries->at(i).second;
  }
  return otherwise;
}

}  // namespace mock

void popops::addCodelets(Graph& graph) { graph.state->root->codelets.insert("popops"); }
void poplin::addCodelets(Graph& graph) { graph.state->root->codelets.insert("poplin"); }
void popnn::addCodelets(Graph& graph) { graph.state->root->codelets.insert("popnn"); }

namespace poputil {

Tensor duplicate(Graph& graph, T t, Prog prog, Debug debug) {
  const Tensor copy = graph.clone(t, debug);
  prog.add(program::Copy(t, copy, false, debug));
  return copy;
}

Tensor copyToIpu(Graph& top, T t, Prog prog, unsigned ipu, Debug debug) {
  const Op op(top, nullptr, "copyToIpu", debug);
  op.require(top.state->isTop && ipu < top.state->root->ipus, "it needs the top graph and one of its IPUs");
  const unsigned tiles = top.state->root->tilesPerIpu;
  const Mapping there = mappingOf(t);
  Mapping here = {[=, old = there.tileOf](std::size_t i) { return old(i) % tiles + ipu * tiles; }};
  for (const auto& [tile, count] : there.shares) here.shares[tile % tiles + ipu * tiles] += count;
  const Tensor copy = mapped(top.clone(t, debug), here);
  prog.add(program::Copy(t, copy, false, debug));
  return copy;
}

}  // namespace poputil
