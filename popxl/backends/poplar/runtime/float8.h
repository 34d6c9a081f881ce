// Float8 is held as bytes, and is QUARTER only around a call. Only a program with float8 includes this.
#pragma once

#include "tensors.h"

namespace popxl {

// `byte` has the format in its top bit, and the exponent of a scale in its lowest six.
inline Tensor metadata(Graph& graph, const Tensor& byte, Sequence& prog, const char* name) {
  const Tensor t = linear(graph, poplar::QUARTER_METADATA, {}, name);
  prog.add(Copy(byte, t.reinterpret(UNSIGNED_CHAR), false, name));
  return t;
}

// Nothing can be reinterpreted as QUARTER, so the bytes are copied within their tiles.
inline Tensor quarter(Graph& graph, Tensor bytes, const Tensor& byte, Sequence& prog, const char* name) {
  if (!bytes.isParallelWriteable()) bytes = fresh(graph, bytes, prog, name);
  const Tensor t = graph.clone(poplar::QUARTER, metadata(graph, byte, prog, name), bytes, name);
  prog.add(Copy(bytes, t.reinterpret(UNSIGNED_CHAR), false, name));
  return t;
}

struct Float8 {
  Tensor bytes, format;  // the metadata with no scale
};

// `product(a, b, inputType, outputType, options)` of two float8 operands, scaled and as float16. `scaled` is
// the metadata of `a` with the scale. A chip with no float8 products widens the operands, and applies
// `factor`.
template <class Product>
Tensor scaledProduct(Graph& graph, Float8 a, Float8 b, const Tensor& scaled, const Tensor& factor,
                     OptionFlags options, Sequence& prog, const char* name, Product product) {
  const std::string architecture = graph.getTarget().getTargetArchString();
  const bool isNative = architecture == "ipu21";
  Tensor left = quarter(graph, a.bytes, isNative ? scaled : a.format, prog, name);
  Tensor right = quarter(graph, b.bytes, b.format, prog, name);
  if (isNative) {
    options.set("partialsType", "half");
    return product(left, right, poplar::QUARTER, HALF, options);
  }
  left = popops::cast(graph, left, HALF, prog, name);
  right = popops::cast(graph, right, HALF, prog, name);
  const Tensor sums = product(left, right, HALF, FLOAT, options);
  return popops::map(graph, Cast(Mul(_1, _2), HALF), {sums, factor}, prog, name, kStepwise);
}

}  // namespace popxl
