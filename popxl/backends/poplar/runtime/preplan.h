// Planning ahead. Only a program with matmuls or convolutions includes this.
#pragma once

#include <poplin/ConvPreplan.hpp>
#include <set>

#include "tensors.h"

namespace popxl {

struct PlannedMatMul {
  Graph& graph;
  Type input, output;
  Shape a, b;
  OptionFlags options;
};
struct PlannedConvolution {
  Graph& graph;
  poplin::ConvParams params;
  OptionFlags options;
};

// Makes many plans at once, which is faster than one by one.
inline void preplan(poplin::PlanningCache* cache, std::initializer_list<PlannedMatMul> matmuls,
                    std::initializer_list<PlannedConvolution> convolutions) {
  std::set<poplin::MatMulPlanParams> products;
  std::set<poplin::ConvPlanParams> windows;
  for (const PlannedMatMul& p : matmuls)
    products.emplace(&p.graph.getTarget(), poplin::MatMulParams{p.input, p.output, p.a, p.b}, &p.options);
  for (const PlannedConvolution& p : convolutions)
    windows.emplace(&p.graph.getTarget(), p.params, &p.options);
  poplin::preplan(windows, products, *cache);
}

}  // namespace popxl
