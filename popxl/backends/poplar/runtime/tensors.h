// The libraries and the short forms that the generated code is written in.
#pragma once

#include <cstddef>
#include <gcl/Collectives.hpp>
#include <initializer_list>
#include <poplar/CSRFunctions.hpp>
#include <poplar/Graph.hpp>
#include <poplar/OptionFlags.hpp>
#include <poplar/Program.hpp>
#include <poplar/Tensor.hpp>
#include <poplar/Type.hpp>
#include <poplin/ConvParams.hpp>
#include <poplin/ConvUtil.hpp>
#include <poplin/Convolution.hpp>
#include <poplin/MatMul.hpp>
#include <popnn/GroupNorm.hpp>
#include <popnn/LogSoftmax.hpp>
#include <popnn/NonLinearity.hpp>
#include <popnn/Pooling.hpp>
#include <popops/Cast.hpp>
#include <popops/DynamicSlice.hpp>
#include <popops/ElementWise.hpp>
#include <popops/Encoding.hpp>
#include <popops/Expr.hpp>
#include <popops/Reduce.hpp>
#include <popops/SortOrder.hpp>
#include <popops/TopK.hpp>
#include <popops/Zero.hpp>
#include <poputil/TileMapping.hpp>
#include <poputil/Util.hpp>

namespace popxl {

using namespace popops::expr;
using poplar::BOOL, poplar::HALF, poplar::FLOAT;
using poplar::Graph, poplar::OptionFlags, poplar::Tensor, poplar::Type;
using poplar::SIGNED_CHAR, poplar::SHORT, poplar::INT, poplar::LONGLONG;
using poplar::UNSIGNED_CHAR, poplar::UNSIGNED_SHORT, poplar::UNSIGNED_INT, poplar::UNSIGNED_LONGLONG;
using poplar::program::Call, poplar::program::Copy, poplar::program::If, poplar::program::Repeat;
using poplar::program::RepeatWhileTrue, poplar::program::Sequence, poplar::program::WriteUndef;

using Shape = std::initializer_list<std::size_t>;

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");

// The two forms of a map. The optimiser stays off: it throws on some 64-bit constants, can take exponential
// time, and turns `x + 0` into a cast, which loses an update in place.
inline const OptionFlags kFused = {{"enableExpressionOptimizations", "false"},
                                   {"forceGenerateCodelet", "true"}};
inline const OptionFlags kStepwise = {{"enableExpressionOptimizations", "false"},
                                      {"enableGenerateCodelet", "false"}};

// A variable that is spread evenly over the graph's tiles. A small one starts at `firstTile`, which wraps.
Tensor linear(Graph& graph, const Type& type, Shape shape, const char* name, unsigned firstTile = 0);

// A copy with elements of its own, whatever `t` is a view of.
Tensor fresh(Graph& graph, const Tensor& t, Sequence& prog, const char* name);

// `t` with each axis of size 1 repeated to fill `shape`, which has its rank.
Tensor repeated(Tensor t, Shape shape);

// The elements of `t` at `offset` plus the sums of multiples of the strides. They may overlap.
Tensor strided(const Tensor& t, std::size_t offset, Shape shape,
               std::initializer_list<std::ptrdiff_t> strides);

// One number in a shape.
template <class Number>
Tensor constant(Graph& graph, const Type& type, Shape shape, Number value, unsigned tile = 0) {
  Tensor t = graph.addConstant(type, std::vector<std::size_t>(shape.size(), 1), value, "constant");
  graph.setTileMapping(t, tile % graph.getTarget().getNumTiles());
  return repeated(t, shape);
}

// The number of the replica, as a scalar.
Tensor replicaIndex(Graph& graph);

// `padding` lists the starts and then the ends. A negative entry crops.
poplin::ConvParams windowed(poplin::ConvParams params, std::vector<unsigned> stride, std::vector<int> padding,
                            std::vector<unsigned> dilation);

// A Sequence of one call.
Sequence only(const Call& call);

}  // namespace popxl
