// The chip's floating-point modes, and the generator that rounding and poprand share. Traps are only
// recorded.
#include <cstdio>

#include "internal.h"

namespace mock {

thread_local Arithmetic* Computing::now = nullptr;

void record(const std::string& line) {
  const char* path = std::getenv("POPLAR_DOUBLE_LOG");
  if (std::FILE* file = path ? std::fopen(path, "a") : nullptr) {
    std::fprintf(file, "%s\n", line.c_str());
    std::fclose(file);
  }
}

Bits mixed(Bits state, Bits more) {
  state += (more + 1) * 0x9e3779b97f4a7c15;
  for (int round = 0; round < 3; ++round) state = (state ^ state >> 32) * 0xd6e8feb86659fd93;
  return state ^ state >> 32;
}

double fractionOf(Bits bits) { return std::ldexp(bits >> 11, -53); }

double roundedSteps(double steps) {
  Arithmetic* chip = Computing::now;
  if (!chip || !chip->isStochastic) return std::nearbyint(steps);
  const double below = std::floor(steps);
  return below + (fractionOf(chip->noise = mixed(chip->noise, 0)) < steps - below);
}

Bits overflowedHalf(bool isInfinite) {
  const Arithmetic* chip = Computing::now;
  if (!chip || chip->overflow == Arithmetic::kInfinity || (isInfinite && chip->hasReadInfinity))
    return 0x7c00;
  return chip->overflow == Arithmetic::kNan ? 0x7e00 : 0x7bff;
}

static void change(Graph& graph, Prog prog, Debug debug, const std::string& line,
                   std::function<void(Arithmetic&)> action) {
  require(graph.getTarget().getTargetType() == TargetType::IPU, "only a chip has floating-point modes");
  prog.add({onEach(debug.name, [=](Memory& memory) {
    if (!memory.replica) record(line);
    if (!memory.arithmetic.noise) memory.arithmetic.noise = mixed(0, memory.replica);  // it was never seeded
    action(memory.arithmetic);
  })});
}

}  // namespace mock

void poplar::setFloatingPointBehaviour(Graph& graph, program::Sequence& prog, const FloatingPointBehaviour& b,
                                       const DebugContext& debug) {
  const std::string line = std::string("behaviour") + (b.inv ? " inv" : "") + (b.div0 ? " div0" : "") +
                           (b.oflo ? " oflo" : "") + (b.esr ? " esr" : "") + (b.nanoo ? " nanoo" : "");
  mock::change(graph, prog, debug, line, [=](mock::Arithmetic& chip) {
    chip.overflow = b.nanoo ? chip.kNan : chip.kSaturate;
    chip.isStochastic = b.esr;
  });
}

void poplar::setStochasticRounding(Graph& graph, program::Sequence& prog, bool isOn,
                                   const DebugContext& debug) {
  mock::change(graph, prog, debug, isOn ? "rounding on" : "rounding off",
               [=](mock::Arithmetic& chip) { chip.isStochastic = isOn; });
}
