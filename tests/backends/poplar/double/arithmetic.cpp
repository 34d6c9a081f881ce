// The chip's floating-point modes and seeds. The double only records them, and computes as IEEE 754 does.
#include <cstdio>

#include "internal.h"

void mock::record(const std::string& line) {
  const char* path = std::getenv("POPLAR_DOUBLE_LOG");
  if (std::FILE* file = path ? std::fopen(path, "a") : nullptr) {
    std::fprintf(file, "%s\n", line.c_str());
    std::fclose(file);
  }
}

void poplar::setFloatingPointBehaviour(Graph&, program::Sequence& prog, const FloatingPointBehaviour& b,
                                       const DebugContext& debug) {
  const std::string line = std::string("behaviour") + (b.inv ? " inv" : "") + (b.div0 ? " div0" : "") +
                           (b.oflo ? " oflo" : "") + (b.esr ? " esr" : "") + (b.nanoo ? " nanoo" : "");
  prog.add({mock::together(debug.name, [=](const mock::Active&) { mock::record(line); })});
}

void poplar::setStochasticRounding(Graph&, program::Sequence& prog, bool isOn, const DebugContext& debug) {
  const std::string line = isOn ? "rounding on" : "rounding off";
  prog.add({mock::together(debug.name, [=](const mock::Active&) { mock::record(line); })});
}

void poprand::addCodelets(Graph& graph) { graph.state->root->codelets.insert("poprand"); }

void poprand::setSeed(Graph& graph, T masterSeed, std::uint32_t seedModifier, Prog prog, Debug debug) {
  const Op op(graph, "poprand", "setSeed", debug);
  op.reads(masterSeed, UNSIGNED_INT, {2});
  op.add(prog, [=](Memory& memory) {
    const std::vector<Bits> words = memory.bits(masterSeed);
    record("seed " + text({words[0], words[1], seedModifier}));
  });
}
