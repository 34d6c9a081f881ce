// poprand. A number depends on the seed, on the type, and on where the reference tensor has its element.
#include "internal.h"

namespace mock {

static Bits seedOf(const Memory& memory, T seed, std::uint32_t modifier) {
  const std::vector<Bits> words = memory.bits(seed);
  return mixed(words[0] << 32 | words[1], modifier);
}

// `values(memory, fractions)` turns a uniform number in [0, 1) for each element into the results.
static Tensor drawn(const Op& op, const Tensor* given, std::uint32_t modifier, T reference, const Type& type,
                    Prog prog, std::function<void(const Memory&, Numbers&)> values) {
  op.require(given, "the double needs a seed");
  const Tensor seed = *given;
  op.reads(seed, UNSIGNED_INT, {2});
  Op(op.graph, nullptr, "the reference", "").reads(reference);  // only its layout is used
  const Tensor out = op.result(type, reference.shape(), mappingOf(reference));
  const bool isChip = op.graph.getTarget().getTargetType() == TargetType::IPU;
  const unsigned firstTile = op.graph.state->tiles[0];
  op.add(prog, [=](Memory& memory) {
    Bits& state = memory.arithmetic.noise;  // nothing promises that a draw puts it back
    state = isChip ? seedOf(memory, seed, modifier) : mixed(state, 0);
    std::map<unsigned, Bits> counts;
    Numbers numbers(out.numElements());
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      const unsigned tile = tileOf(reference, i) - firstTile;
      numbers[i] = fractionOf(mixed(mixed(state + type.size, tile), counts[tile]++));
    }
    values(memory, numbers);
    memory.set(out, numbers);
  });
  return out;
}

}  // namespace mock

namespace poprand {

void addCodelets(Graph& graph) { graph.state->root->codelets.insert("poprand"); }

void setSeed(Graph& graph, T masterSeed, std::uint32_t modifier, Prog prog, Debug debug) {
  const Op op(graph, "poprand", "setSeed", debug);
  op.reads(masterSeed, UNSIGNED_INT, {2});
  op.require(graph.state->isTop, "the double seeds all tiles at once");
  op.add(prog, [=](Memory& memory) {
    const std::vector<Bits> words = memory.bits(masterSeed);
    record("seed " + text({words[0], words[1], modifier}));
    memory.arithmetic.noise = seedOf(memory, masterSeed, modifier);
  });
}

Tensor uniform(Graph& graph, const Tensor* seed, std::uint32_t modifier, T reference, const Type& type,
               double least, double most, Prog prog, Debug debug) {
  const Op op(graph, "poprand", "uniform", debug);
  op.require(type == FLOAT || type == HALF || type == INT, "it gives only float, half and int");
  op.require(least <= most, "the ends are in the wrong order");
  return drawn(op, seed, modifier, reference, type, prog, [=](const Memory&, Numbers& numbers) {
    for (double& x : numbers)
      x = least + (type == INT ? std::floor(x * (most - least + 1)) : x * (most - least));
  });
}

Tensor normal(Graph& graph, const Tensor* seed, std::uint32_t modifier, T reference, const Type& type,
              double mean, double deviation, Prog prog, Debug debug) {
  const Op op(graph, "poprand", "normal", debug);
  op.require(type == FLOAT || type == HALF, "it gives only float and half");
  return drawn(op, seed, modifier, reference, type, prog, [=](const Memory&, Numbers& numbers) {
    for (double& x : numbers) {
      const double angle = 2 * M_PI * fractionOf(mixed(Bits(std::ldexp(x, 53)), 0));
      x = mean + deviation * std::sqrt(-2 * std::log1p(-x)) * std::cos(angle);
    }
  });
}

Tensor dropout(Graph& graph, const Tensor* seed, std::uint32_t modifier, T input, T reference, double keep,
               double scale, Prog prog, Debug debug) {
  const Op op(graph, "poprand", "dropout", debug);
  op.reads(input, {FLOAT, HALF});
  op.require(input.shape() == reference.shape(), "the reference has another shape");
  op.require(keep >= 0 && keep <= 1, "that is no probability");
  return drawn(op, seed, modifier, reference, input.elementType(), prog,
               [=](const Memory& memory, Numbers& out) {
                 const Numbers in = memory.numbers(input);
                 for (std::size_t i = 0; i < in.size(); ++i) out[i] = out[i] < keep ? in[i] * scale : 0;
               });
}

}  // namespace poprand
