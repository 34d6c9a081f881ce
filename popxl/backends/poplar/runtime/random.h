// The chip's random numbers. Only a program that draws them, or that rounds at random, includes this.
#pragma once

#include <poprand/RandomGen.hpp>
#include <poprand/codelets.hpp>
#include <stdexcept>

#include "tensors.h"

namespace popxl {

// A draw depends on the layout of its reference tensor. This one depends only on the type and the size, so a
// seed gives the same mask in a gradient, in another call and on another IPU. Nothing reads or writes it.
inline Tensor drawLayout(Graph& graph, const Type& type, std::size_t size, const char* name) {
  if (graph.getTarget().getTargetType() != poplar::TargetType::IPU) {
    throw std::runtime_error(
        "poprand ignores seeds on this device: set ir.options.portableRandomNumbers = True, and generate "
        "again");
  }
  return linear(graph, type, {size}, name, size % 1009);  // small draws of different sizes start apart
}

// Seeds the noise of stochastic rounding on every tile, from one word.
inline void seedTiles(Graph& top, const Tensor& key, Sequence& prog, const char* name) {
  poprand::setSeed(top, fresh(top, key.broadcast(2, 0), prog, name), 0, prog, name);
}

}  // namespace popxl
