// Arithmetic on bools, integers, float64 and complex numbers.
#include "kernels/map_scalar.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/visit_dtype.h"

namespace popxl {
namespace {

using enum MapOp;

template <class T>
Loop comparison(MapOp op) {
  using C = Compute<T>;
  if (op == Equal) return binary_loop<T>([](T a, T b) { return Bool(C(a) == C(b)); });
  if constexpr (!IsComplex<T>) {
    if (op == Greater) return binary_loop<T>([](T a, T b) { return Bool(C(a) > C(b)); });
    if (op == GreaterEqual) return binary_loop<T>([](T a, T b) { return Bool(C(a) >= C(b)); });
  }
  return nullptr;
}

template <class T>
T negated(T value) {
  return static_cast<T>(0 - Wrapping<T>(value));
}

template <class T>
bool is_minus_one(T value) {
  return std::is_signed_v<T> && value == static_cast<T>(-1);
}

template <class T>
T integer_power(T base, T exponent) {
  if (std::cmp_less(exponent, 0)) return 0;
  Wrapping<T> result = 1, square = base;
  for (Wrapping<T> bits = exponent; bits != 0; bits >>= 1, square *= square) {
    if (bits & 1) result *= square;
  }
  return static_cast<T>(result);
}

uint64_t integer_root(uint64_t value) {
  // The estimate is never too small, but a value just below a square may round up to it.
  const uint64_t root = std::min<uint64_t>(std::sqrt(static_cast<double>(value)), 0xffffffff);
  return root - (root * root > value);
}

template <class T>
bool is_inside_width(T count) {
  return static_cast<uint64_t>(count) < 8 * sizeof(T);
}

// The ops that treat signed and unsigned integers alike. T is unsigned.
template <class T>
Loop wrapping_loop(MapOp op) {
  using W = Wrapping<T>;
  // clang-format off
  switch (op) {
    case Add: return binary_loop<T>([](W a, W b) { return T(a + b); });
    case Sub: return binary_loop<T>([](W a, W b) { return T(a - b); });
    case Mul: return binary_loop<T>([](W a, W b) { return T(a * b); });
    case Negate: return unary_loop<T>([](T x) { return negated(x); });
    case Floor: case Ceil: case Round: return unary_loop<T>([](T x) { return x; });
    case BitwiseAnd: return binary_loop<T>([](T a, T b) { return T(a & b); });
    case BitwiseOr: return binary_loop<T>([](T a, T b) { return T(a | b); });
    case BitwiseXor: return binary_loop<T>([](T a, T b) { return T(a ^ b); });
    case BitwiseNot: return unary_loop<T>([](T x) { return T(~x); });
    case ShiftLeft: return binary_loop<T>([](W x, T n) { return T(is_inside_width(n) ? x << n : 0); });
    default: return nullptr;
  }
  // clang-format on
}

template <IsInteger T>
Loop loop_for(MapOp op) {
  static constexpr auto is_negative = [](T x) { return std::cmp_less(x, 0); };
  if (const Loop loop = wrapping_loop<std::make_unsigned_t<T>>(op)) return loop;
  // clang-format off
  switch (op) {
    case Div: return binary_loop<T>([](T a, T b) { return T(b == 0 ? 0 : is_minus_one(b) ? negated(a) : a / b); });
    case Fmod: return binary_loop<T>([](T a, T b) { return T(b == 0 || is_minus_one(b) ? 0 : a % b); });
    case Pow: return binary_loop<T>([](T a, T b) { return integer_power(a, b); });
    case Abs: return unary_loop<T>([](T x) { return is_negative(x) ? negated(x) : x; });
    case Sign: return unary_loop<T>([](T x) { return T((x > 0) - is_negative(x)); });
    case Maximum: return binary_loop<T>([](T a, T b) { return std::max(a, b); });
    case Minimum: return binary_loop<T>([](T a, T b) { return std::min(a, b); });
    case Relu: return unary_loop<T>([](T x) { return std::max<T>(x, 0); });
    case Sqrt: return unary_loop<T>([](T x) { return T(is_negative(x) ? 0 : integer_root(x)); });
    case ShiftRight: return binary_loop<T>([](T x, T n) { return T(is_inside_width(n) ? x >> n : -is_negative(x)); });
    default: return comparison<T>(op);
  }
  // clang-format on
}

template <IsBool T>
Loop loop_for(MapOp op) {
  // clang-format off
  switch (op) {
    case BitwiseAnd: return binary_loop<T>([](T a, T b) { return uint8_t(int(bool(a)) & int(bool(b))); });
    case BitwiseOr: return binary_loop<T>([](T a, T b) { return uint8_t(int(bool(a)) | int(bool(b))); });
    case BitwiseXor: return binary_loop<T>([](T a, T b) { return uint8_t(bool(a) ^ bool(b)); });
    case BitwiseNot: return unary_loop<T>([](T x) { return uint8_t(!x); });
    default: return comparison<T>(op);
  }
  // clang-format on
}

// What float64 and the complex dtypes share.
template <class T>
Loop field_loop(MapOp op) {
  // clang-format off
  switch (op) {
    case Add: return binary_loop<T>([](T a, T b) { return a + b; });
    case Sub: return binary_loop<T>([](T a, T b) { return a - b; });
    case Mul: return binary_loop<T>([](T a, T b) { return a * b; });
    case Div: return binary_loop<T>([](T a, T b) { return a / b; });
    case Negate: return unary_loop<T>([](T x) { return -x; });
    case Pow: return binary_loop<T>([](T a, T b) { return b == T(0) ? T(1) : b == T(2) ? a * a : std::pow(a, b); });
    case Sqrt: return unary_loop<T>([](T x) { return std::sqrt(x); });
    case Exp: return unary_loop<T>([](T x) { return std::exp(x); });
    case Log: return unary_loop<T>([](T x) { return std::log(x); });
    case Sin: return unary_loop<T>([](T x) { return std::sin(x); });
    case Cos: return unary_loop<T>([](T x) { return std::cos(x); });
    case Tanh: return unary_loop<T>([](T x) { return std::tanh(x); });
    default: return comparison<T>(op);
  }
  // clang-format on
}

template <IsComplex T>
Loop loop_for(MapOp op) {
  return field_loop<T>(op);
}

constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kGeluCubic = 0.044715;

double sigmoid(double x) { return x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x)); }
double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double gelu_logit(double x) { return 2 * kRootTwoOverPi * x * (1 + kGeluCubic * x * x); }

double gelu_slope(double x) {
  x = std::clamp(x, -100.0, 100.0);  // flat from here on, and the cube stays finite
  const double logit = gelu_logit(x), logit_slope = 2 * kRootTwoOverPi * (1 + 3 * kGeluCubic * x * x);
  return sigmoid(logit) * (1 + x * logit_slope * sigmoid(-logit));
}

double geluerf_slope(double x) { return normal_cdf(x) + x * std::exp(-x * x / 2) * kRootTwoOverPi / 2; }
double swish_slope(double x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

template <std::same_as<double> T>
Loop loop_for(MapOp op) {
  // clang-format off
  switch (op) {
    case Abs: return unary_loop<T>([](T x) { return std::abs(x); });
    case Sign: return unary_loop<T>([](T x) { return T((x > 0) - (x < 0)); });
    case Fmod: return binary_loop<T>([](T a, T b) { return std::fmod(a, b); });
    case Maximum: return binary_loop<T>([](T a, T b) { return a > b || a != a ? a : b; });
    case Minimum: return binary_loop<T>([](T a, T b) { return a < b || a != a ? a : b; });
    case Relu: return unary_loop<T>([](T x) { return x < 0 ? 0 : x; });
    case Floor: return unary_loop<T>([](T x) { return std::floor(x); });
    case Ceil: return unary_loop<T>([](T x) { return std::ceil(x); });
    case Round: return unary_loop<T>([](T x) { return std::rint(x); });
    case Log2: return unary_loop<T>([](T x) { return std::log2(x); });
    case Log1p: return unary_loop<T>([](T x) { return std::log1p(x); });
    case Expm1: return unary_loop<T>([](T x) { return std::expm1(x); });
    case Erf: return unary_loop<T>([](T x) { return std::erf(x); });
    case Sigmoid: return unary_loop<T>([](T x) { return sigmoid(x); });
    case Gelu: return unary_loop<T>([](T x) { return x * sigmoid(gelu_logit(x)); });
    case GeluErf: return unary_loop<T>([](T x) { return x * normal_cdf(x); });
    case Swish: return unary_loop<T>([](T x) { return x * sigmoid(x); });
    case ReluGrad: return binary_loop<T>([](T x, T g) { return x > 0 ? g : 0; });
    case GeluGrad: return binary_loop<T>([](T x, T g) { return g * gelu_slope(x); });
    case GeluErfGrad: return binary_loop<T>([](T x, T g) { return g * geluerf_slope(x); });
    case SwishGrad: return binary_loop<T>([](T x, T g) { return g * swish_slope(x); });
    case IsNan: return unary_loop<T>([](T x) { return Bool(std::isnan(x)); });
    case IsInf: return unary_loop<T>([](T x) { return Bool(std::isinf(x)); });
    case IsFinite: return unary_loop<T>([](T x) { return Bool(std::isfinite(x)); });
    default: return field_loop<T>(op);
  }
  // clang-format on
}

template <class T>
Loop where_loop() {
  const auto choose = [](Bool condition, T a, T b) { return condition ? a : b; };
  return scalar_loop<decltype(choose), Bool, T, T>;
}

}  // namespace

Loop find_scalar_loop(const LoopKey& key) {
  if (key.op == Where)
    return size_of(key.dtype) == 8 ? where_loop<uint64_t>() : where_loop<std::complex<double>>();
  return visit_dtype(key.dtype, [&]<class T>(T) -> Loop {
    if constexpr (requires { loop_for<T>(key.op); }) return loop_for<T>(key.op);
    return nullptr;
  });
}

}  // namespace popxl
