// The map's loops for float16 and float32.
#include "kernels/simd/map_lanes.h"

namespace popxl::POPXL_ISA {
namespace {

template <class F>
POPXL_INLINE Floats rounded(Floats x) {
  return F::decode(F::encode(x));
}

// Only the last argument may be a scalar.
template <class F, class Function>
Loop ternary(const LoopKey& key, Function) {
  using Vector = Reader<F>;
  if (key.scalars == 0) return vector_loop<kCheapUnroll<F>, F, Function, Vector, Vector, Vector>;
  return key.scalars == 4 ? vector_loop<kCheapUnroll<F>, F, Function, Vector, Vector, Reader<F, true>>
                          : nullptr;
}

template <class F>
Loop float_loop(const LoopKey& key) {
  using enum MapOp;
  using V = Floats;
  // clang-format off
  switch (key.op) {
    case Add: return binary<F>(key, [](V a, V b) { return a + b; });
    case Sub: return binary<F>(key, [](V a, V b) { return a - b; });
    case Mul: return binary<F>(key, [](V a, V b) { return a * b; });
    case Div: return binary<F>(key, [](V a, V b) { return a / b; });
    case AddProduct: return ternary<F>(key, [](V a, V b, V c) { return a + rounded<F>(b * c); });
    case SubProduct: return ternary<F>(key, [](V a, V b, V c) { return a - rounded<F>(b * c); });
    case DivByRoot: return ternary<F>(key, [](V a, V b, V c) { return a / rounded<F>(rounded<F>(sqrt(b)) + c); });
    case Maximum: return binary<F>(key, [](V a, V b) { return b != b ? b : at_least(a, b); });
    case Minimum: return binary<F>(key, [](V a, V b) { return b != b ? b : at_most(a, b); });
    case Pow: return plain_binary<F>(key, [](V a, V b) { return pow(a, b); });
    case Fmod: return plain_binary<F>(key, [](V a, V b) { return fmod(a, b); });
    case Negate: return unary<F>([](V x) { return -x; });
    case Abs: return unary<F>([](V x) { return abs(x); });
    case Sign: return unary<F>([](V x) { return abs(x) > 0.0f ? with_sign(splat(1.0f), x) : V{}; });
    case Relu: return unary<F>([](V x) { return at_least(x, V{}); });
    case Floor: return unary<F>([](V x) { return floor(x); });
    case Ceil: return unary<F>([](V x) { return ceil(x); });
    case Round: return unary<F>([](V x) { return round(x); });
    case Sqrt: return unary<F>([](V x) { return sqrt(x); });
    case Exp: return unary<F>([](V x) { return exp(x); });
    case Log: return unary<F>([](V x) { return log(x); });
    case Sin: return unary<F>([](V x) { return sin(x); });
    case Cos: return unary<F>([](V x) { return cos(x); });
    case Tanh: return unary<F>([](V x) { return tanh(x); });
    case Log2: return unary<F>([](V x) { return log2(x); });
    case Log1p: return unary<F>([](V x) { return log1p(x); });
    case Expm1: return unary<F>([](V x) { return expm1(x); });
    case Erf: return unary<F>([](V x) { return erf(x); });
    case Sigmoid: return unary<F>([](V x) { return sigmoid(x); });
    case Gelu: return unary<F>([](V x) { return gelu(x); });
    case GeluErf: return unary<F>([](V x) { return geluerf(x); });
    case Swish: return unary<F>([](V x) { return swish(x); });
    case ReluGrad: return plain_binary<F>(key, [](V x, V g) { return x > 0.0f ? g : V{}; });
    case GeluGrad: return plain_binary<F>(key, [](V x, V g) { return g * gelu_slope(x); });
    case GeluErfGrad: return plain_binary<F>(key, [](V x, V g) { return g * geluerf_slope(x); });
    case SwishGrad: return plain_binary<F>(key, [](V x, V g) { return g * swish_slope(x); });
    case IsNan: return unary<F, BoolFormat>([](V x) { return x != x; });
    case IsInf: return unary<F, BoolFormat>([](V x) { return abs(x) == kInfinity; });
    case IsFinite: return unary<F, BoolFormat>([](V x) { return abs(x) < kInfinity; });
    default: return comparison<F>(key);
  }
  // clang-format on
}

Loop find(const LoopKey& key) {
  if (key.dtype == DType::Float32) return float_loop<Float32Format>(key);
  return key.dtype == DType::Float16 ? float_loop<Float16Format>(key) : nullptr;
}

}  // namespace

const LoopFinder& float_loops() {
  static const LoopFinder finder = find;
  return finder;
}

}  // namespace popxl::POPXL_ISA
