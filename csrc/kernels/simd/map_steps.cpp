// Every step of a map program: its name, arity, dtypes and formula. A new step is one more row of kSteps.
#include <cmath>
#include <numbers>
#include <utility>

#include "kernels/simd/map_formula.h"

namespace popxl::POPXL_ISA {

// With math.h, these let one formula serve vectors, float64 and complex numbers.
using std::abs, std::ceil, std::floor, std::rint, std::sqrt;
using std::cos, std::erf, std::exp, std::expm1, std::log, std::log1p, std::log2, std::sin, std::tanh;

namespace {

// Activations. The float32 forms are arranged for speed. The float64 forms, which only the baseline uses, are
// arranged for accuracy.

// Both terms are 2^32 times too large, so that only the division can underflow.
POPXL_INLINE Floats sigmoid(Floats x) {
  const auto [excess, exponent] = exp_parts(at_least(-abs(x), splat(-104.0f)));
  const Floats power = (Floats)((Words)(exponent + (kRounder + 127 + 32)) << 23), one = splat(0x1p32f);
  const Floats odds = multiply_add(excess, power, power);
  return (x < 0.0f ? odds : one) / (odds + one);
}

inline double sigmoid(double x) { return x < 0 ? exp(x) / (1 + exp(x)) : 1 / (1 + exp(-x)); }

// The derivative of x * sigmoid(u(x)), given e^-|u| and x * u'(x). u has the sign of x.
POPXL_INLINE Floats gated_slope(Floats odds, Floats stretch) {
  const Floats larger = 1.0f / (odds + 1.0f), smaller = odds * larger;
  return multiply_add(stretch * larger, smaller, stretch < 0.0f ? smaller : larger);
}

POPXL_INLINE Floats swish_slope(Floats x) { return gated_slope(exp_of_negative(-abs(x)), x); }
[[maybe_unused]] double swish_slope(double x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

// GELU's tanh form is x * sigmoid(u), where u = 2 sqrt(2 / pi) (x + kGeluCubic x^3).
constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kGeluCubic = 0.044715;
constexpr float kLogitLinear = 1.59576912f, kLogitCubic = 0.0713548163f;  // u's coefficients

inline double gelu_logit(double x) { return 2 * kRootTwoOverPi * x * (1 + kGeluCubic * x * x); }

POPXL_INLINE Floats gelu_odds(Floats x) {
  return quick_exp2(x * polynomial(x * x, -kLogitLinear * kLog2E, -kLogitCubic * kLog2E));
}

POPXL_INLINE Floats gelu_slope(Floats x) {
  const Floats square = at_most(x * x, splat(200.0f));  // the odds are 0 from here on
  const Floats stretch = clamp(x, -15.0f, 15.0f) * polynomial(square, kLogitLinear, 3 * kLogitCubic);
  return gated_slope(gelu_odds(abs(x)), stretch);
}

[[maybe_unused]] double gelu_slope(double x) {
  if (abs(x) > 100) x = std::copysign(100.0, x);  // flat from here on, and the cube stays finite
  const double logit = gelu_logit(x), logit_slope = 2 * kRootTwoOverPi * (1 + 3 * kGeluCubic * x * x);
  return sigmoid(logit) * (1 + x * logit_slope * sigmoid(-logit));
}

POPXL_INLINE Floats normal_cdf(Floats x) {
  const Floats t = at_most(abs(x), splat(6.0f));
  // log2(cdf(-t)) + t^2 / ln(4) up to 6, for the absolute error of the cdf.
  const Floats rest = polynomial(t, -1.0f, -1.1511115f, 0.26220807f, -0.05273657f, 0.0074405083f,
                                 -0.00043707018f, -6.125435e-05f, 1.36321405e-05f, -7.6972634e-07f);
  const Floats tail = quick_exp2(multiply_add(x * x, splat(-kLog2E / 2), rest));
  return x < 0.0f ? tail : 1.0f - tail;
}

inline double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

POPXL_INLINE Floats geluerf_slope(Floats x) {
  // cdf(-t) / e^(-t^2 / 2) up to 6, for the absolute error of the cdf.
  const Floats ratio =
      polynomial(at_most(abs(x), splat(6.0f)), 0.5f, -0.39893836f, 0.24993102f, -0.13256256f, 0.061244316f,
                 -0.02441005f, 0.00800261f, -0.0020002816f, 0.0003459799f, -3.6039422e-05f, 1.6781926e-06f);
  const Floats tail = multiply_add(abs(x), splat(-0.39894228f), ratio) * quick_exp2(x * x * (-kLog2E / 2));
  return x < 0.0f ? tail : 1.0f - tail;
}

[[maybe_unused]] double geluerf_slope(double x) {
  return normal_cdf(x) + x * exp(-x * x / 2) * kRootTwoOverPi / 2;
}

// Integers.

template <class T>
bool is_negative(T x) {
  return std::cmp_less(x, 0);
}

template <class T>
T negated(T x) {
  return static_cast<T>(0 - Wrapping<T>(x));
}

// Dividing by -1 may overflow, so it is not left to the processor.
template <class T>
T quotient(T a, T b) {
  return b == 0 ? 0 : std::cmp_equal(b, -1) ? negated(a) : a / b;
}

template <class T>
T truncated_remainder(T a, T b) {
  return b == 0 || std::cmp_equal(b, -1) ? 0 : a % b;
}

template <class T>
T integer_power(T base, T exponent) {
  if (is_negative(exponent)) return 0;
  Wrapping<T> result = 1, square = base;
  for (Wrapping<T> bits = exponent; bits != 0; bits >>= 1, square *= square) {
    if (bits & 1) result *= square;
  }
  return static_cast<T>(result);
}

template <class T>
T integer_root(T x) {
  if (is_negative(x)) return 0;
  // The estimate is never too small, but a value just below a square may round up to it.
  const uint64_t value = x, root = std::min<uint64_t>(sqrt(static_cast<double>(value)), 0xffffffff);
  return static_cast<T>(root - (root * root > value));
}

// Like their vector forms, these shift every bit out for a count outside the width.
using POPXL_ISA::shift_left, POPXL_ISA::shift_right;

template <IsInteger T>
T shift_left(T x, T count) {
  return count < 8 * sizeof(T) ? x << count : 0;
}

template <IsInteger T>
T shift_right(T x, T count) {
  return static_cast<uint64_t>(count) < 8 * sizeof(T) ? x >> count : -is_negative(x);
}

template <class T>
T power(T a, T b) {
  return b == T(0) ? T(1) : b == T(2) ? a * a : std::pow(a, b);
}

constexpr auto kUnchanged = [](auto x) { return x; };

using enum Cost;

constexpr unsigned kOrdered = kBool | kInteger | kFloat, kNumber = kWrappingInteger | kFloat | kComplex;

// A step has a row for each formula, and no two of its rows share a dtype. map_formula.h says which loops a
// formula gets. A MapOp at the end marks a step that fusion looks for.
// clang-format off
constexpr StepDefinition kSteps[] = {
    {"cast", 1, kAnyDType, MapOp::Cast},
    {"bitcast", 1, kAnyDType, MapOp::Bitcast},
    {"where", 3, kAnyDType, MapOp::Where},
    {"round_at_random", 3, kInteger, MapOp::RoundAtRandom, Medium},

    binary<kNumber>("add", [](auto a, auto b) { return a + b; }, MapOp::Add),
    binary<kNumber>("sub", [](auto a, auto b) { return a - b; }, MapOp::Sub),
    binary<kNumber>("mul", [](auto a, auto b) { return a * b; }, MapOp::Mul),
    unary<kNumber>("negate", [](auto x) { return -x; }),
    binary<kFloat | kComplex, Medium>("div", [](auto a, auto b) { return a / b; }, MapOp::Div),
    binary<kInteger, Medium>("div", [](IsScalar auto a, IsScalar auto b) { return quotient(a, b); }),
    binary<kFloat, High>("fmod", [](double a, double b) { return std::fmod(a, b); }),
    binary<kInteger, High>("fmod", [](IsScalar auto a, IsScalar auto b) { return truncated_remainder(a, b); }),
    binary<kVectorFloat, High>("pow", [](Floats a, Floats b) { return pow(a, b); }),
    binary<kFloat64 | kComplex, High>("pow", [](auto a, auto b) { return power(a, b); }),
    binary<kInteger, High>("pow", [](IsScalar auto a, IsScalar auto b) { return integer_power(a, b); }),
    unary<kFloat | kComplex, Medium>("sqrt", [](auto x) { return sqrt(x); }, MapOp::Sqrt),
    unary<kInteger, Medium>("sqrt", [](IsScalar auto x) { return integer_root(x); }),

    unary<kFloat>("abs", [](auto x) { return abs(x); }),
    unary<kInteger>("abs", [](IsScalar auto x) { return is_negative(x) ? negated(x) : x; }),
    unary<kVectorFloat>("sign", [](Floats x) { return abs(x) > 0.0f ? with_sign(splat(1.0f), x) : Floats{}; }),
    unary<kInteger | kFloat64>("sign", []<IsScalar T>(T x) { return (x > T{}) - (x < T{}); }),
    binary<kVectorFloat>("maximum", [](Floats a, Floats b) { return b != b ? b : at_least(a, b); }),
    binary<kVectorFloat>("minimum", [](Floats a, Floats b) { return b != b ? b : at_most(a, b); }),
    binary<kInteger | kFloat64>("maximum", [](auto a, auto b) { return a > b || a != a ? a : b; }),
    binary<kInteger | kFloat64>("minimum", [](auto a, auto b) { return a < b || a != a ? a : b; }),
    unary<kFloat>("floor", [](auto x) { return floor(x); }),
    unary<kFloat>("ceil", [](auto x) { return ceil(x); }),
    unary<kFloat>("round", [](auto x) { return rint(x); }),
    unary<kWrappingInteger>("floor", kUnchanged),
    unary<kWrappingInteger>("ceil", kUnchanged),
    unary<kWrappingInteger>("round", kUnchanged),

    unary<kFloat | kComplex, High>("exp", [](auto x) { return exp(x); }),
    unary<kFloat | kComplex, High>("log", [](auto x) { return log(x); }),
    unary<kFloat | kComplex, High>("sin", [](auto x) { return sin(x); }),
    unary<kFloat | kComplex, High>("cos", [](auto x) { return cos(x); }),
    unary<kFloat | kComplex, High>("tanh", [](auto x) { return tanh(x); }),
    unary<kFloat, High>("log2", [](auto x) { return log2(x); }),
    unary<kFloat, High>("log1p", [](auto x) { return log1p(x); }),
    unary<kFloat, High>("expm1", [](auto x) { return expm1(x); }),
    unary<kFloat, High>("erf", [](auto x) { return erf(x); }),

    unary<kVectorFloat>("relu", [](Floats x) { return at_least(x, Floats{}); }),
    unary<kInteger | kFloat64>("relu", []<class T>(T x) { return x < T{} ? T{} : x; }),
    unary<kFloat, High>("sigmoid", [](auto x) { return sigmoid(x); }),
    unary<kVectorFloat, High>("gelu", [](Floats x) { return x / (gelu_odds(x) + 1.0f); }),
    unary<kFloat64, High>("gelu", [](double x) { return x * sigmoid(gelu_logit(x)); }),
    unary<kFloat, High>("geluerf", [](auto x) { return x * normal_cdf(x); }),
    unary<kVectorFloat, High>("swish", [](Floats x) { return x / (exp(-x) + 1.0f); }),
    unary<kFloat64, High>("swish", [](double x) { return x * sigmoid(x); }),
    binary<kFloat>("relu_grad", []<class T>(T x, T g) { return x > T{} ? g : T{}; }),
    binary<kFloat, High>("gelu_grad", [](auto x, auto g) { return g * gelu_slope(x); }),
    binary<kFloat, High>("geluerf_grad", [](auto x, auto g) { return g * geluerf_slope(x); }),
    binary<kFloat, High>("swish_grad", [](auto x, auto g) { return g * swish_slope(x); }),

    predicate<2, kOrdered | kComplex>("equal", [](auto a, auto b) { return a == b; }),
    predicate<2, kOrdered>("greater", [](auto a, auto b) { return a > b; }),
    predicate<2, kOrdered>("greater_equal", [](auto a, auto b) { return a >= b; }),
    predicate<1, kFloat>("isnan", [](auto x) { return x != x; }),
    predicate<1, kFloat>("isinf", [](auto x) { return abs(x) == kInfinity; }),
    predicate<1, kFloat>("isfinite", [](auto x) { return abs(x) < kInfinity; }),

    binary<kBool>("logical_and", [](auto a, auto b) { return a & b; }),
    binary<kBool>("logical_or", [](auto a, auto b) { return a | b; }),
    unary<kBool>("logical_not", [](auto x) { return x ^ 1; }),
    binary<kBool | kWrappingInteger>("bitwise_and", [](auto a, auto b) { return a & b; }),
    binary<kBool | kWrappingInteger>("bitwise_or", [](auto a, auto b) { return a | b; }, MapOp::BitwiseOr),
    binary<kBool | kWrappingInteger>("bitwise_xor", [](auto a, auto b) { return a ^ b; }),
    unary<kWrappingInteger>("bitwise_not", [](auto x) { return ~x; }),
    unary<kBool>("bitwise_not", [](auto x) { return x ^ 1; }),
    binary<kWrappingInteger>("shift_left", [](auto x, auto n) { return shift_left(x, n); }, MapOp::ShiftLeft),
    binary<kInteger>("shift_right", [](auto x, auto n) { return shift_right(x, n); }, MapOp::ShiftRight),
};
// clang-format on

}  // namespace

StepTable step_table() { return {kSteps, sizeof kSteps / sizeof *kSteps}; }

}  // namespace popxl::POPXL_ISA
