// Elementary functions of float32 vectors. A lane's result never depends on the other lanes.
//
// The polynomials are minimax fits, on the range and for the error that each comment gives.
#pragma once

#include "kernels/simd/vec.h"

namespace popxl::POPXL_ISA {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLog2E = 1.44269504f;
inline constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // the first has 9 bits

POPXL_INLINE Floats abs(Floats x) { return (Floats)((Words)x & ~kSignBit); }
POPXL_INLINE Floats with_sign(Floats x, Floats sign) {
  return (Floats)(((Words)x & ~kSignBit) | ((Words)sign & kSignBit));
}

// These three keep a NaN in x. The compiler misses x86's instruction for this when the bound is a constant.
POPXL_INLINE Floats at_least(Floats x, Floats bound) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, bound, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(bound, x);
#else
  return bound > x ? bound : x;
#endif
}

POPXL_INLINE Floats at_most(Floats x, Floats bound) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, bound, x);
#elif defined(__AVX2__)
  return _mm256_min_ps(bound, x);
#else
  return bound < x ? bound : x;
#endif
}

POPXL_INLINE Floats clamp(Floats x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

POPXL_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

POPXL_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
#endif
}

// Ties to even.
POPXL_INLINE Floats rint(Floats x) {
#if defined(__AVX512F__)
  // Clang 19 miscompiles the other form, by swapping the operands of a masked vpternlog.
  return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return abs(x) < 0x1p23f ? with_sign(abs(x) + 0x1p23f - 0x1p23f, x) : x;
#endif
}

POPXL_INLINE Floats floor(Floats x) {
  const Floats nearest = rint(x);
  return nearest > x ? nearest - 1.0f : nearest;
}

POPXL_INLINE Floats ceil(Floats x) { return -floor(-x); }

// The coefficients run from the constant term up.
template <class... Higher>
POPXL_INLINE Floats polynomial([[maybe_unused]] Floats x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(constant));
  }
}

// Adding this rounds a small number to an integer, which then fills the low bits of the sum.
inline constexpr float kRounder = 0x1.8p23f;

// 2^n for a whole n from -126 to 127. It is 0 for -127 and infinite for 128.
POPXL_INLINE Floats power_of_two(Floats n) { return (Floats)((Words)(n + (kRounder + 127)) << 23); }

// x * 2^n in one rounding, for x near 1 and a whole n within ±250.
POPXL_INLINE Floats scale(Floats x, Floats n) {
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, x, n);
#else
  const Floats half = multiply_add(n, splat(0.5f), splat(kRounder)) - kRounder;
  return x * power_of_two(half) * power_of_two(n - half);
#endif
}

// e^x as (1 + excess) * 2^exponent.
struct ExpParts {
  Floats excess;
  Floats exponent;
};

POPXL_INLINE ExpParts exp_parts(Floats x) {
  const Floats n = multiply_add(x, splat(kLog2E), splat(kRounder)) - kRounder;
  const Floats r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  // On ±ln(2)/2, for the relative error of e^r - 1.
  const Floats higher = polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366277f, 0.0013870724f);
  return {multiply_add(r * r, higher, r), n};
}

// It holds for positive x too, up to 89.
POPXL_INLINE Floats exp_of_negative(Floats x) {
  // Masked scores are common, and Intel's processors take a hundred cycles to underflow.
  const Ints vanishes = x < -104.0f;
  const auto [excess, exponent] = exp_parts(vanishes ? Floats{} : x);
  return vanishes ? Floats{} : scale(excess + 1.0f, exponent);
}

POPXL_INLINE Floats exp(Floats x) { return exp_of_negative(at_most(x, splat(89.0f))); }

POPXL_INLINE Floats expm1(Floats x) {
  const auto [excess, exponent] = exp_parts(clamp(x, -20.0f, 89.0f));
  const Floats half_power = power_of_two(exponent - 1.0f);  // the whole power may overflow
  const Floats result = 2.0f * multiply_add(half_power, excess, half_power - 0.5f);
  return abs(x) < 0x1p-25f ? x : result;
}

// 2^x within 2e-7. It may underflow a little early, to 0, and overflow a little early.
POPXL_INLINE Floats quick_exp2(Floats x) {
  // On ±1/2, for relative error.
  const auto fractional_power = [](Floats f) {
    return polynomial(f, 1.0f, 0.693147f, 0.24022245f, 0.05550708f, 0.009671361f, 0.0013270897f);
  };
#if defined(__AVX512F__)
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return scale(fractional_power(fraction), x - fraction);
#else
  x = clamp(x, -127.0f, 128.0f);
  const Floats biased = x + (kRounder + 127);
  return fractional_power(x - (biased - (kRounder + 127))) * (Floats)((Words)biased << 23);
#endif
}

// For a positive finite x, ln(x) as fraction + correction + exponent * ln(2).
struct LogParts {
  Floats fraction;
  Floats correction;
  Floats exponent;
};

POPXL_INLINE LogParts log_parts(Floats x) {
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const Ints subnormal = x < 0x1p-126f;
  const Words bits = (Words)(subnormal ? x * 0x1p23f : x) - kRootHalf;
  const Floats exponent = __builtin_convertvector((Ints)bits >> 23, Floats);
  const Floats f = (Floats)((bits & 0x7fffff) + kRootHalf) - 1.0f;
  // For 1 + f from sqrt(1/2) to sqrt(2), and the relative error of its logarithm.
  const Floats higher = polynomial(f, -0.49999988f, 0.33333325f, -0.250016f, 0.20002002f, -0.16608754f,
                                   0.1418115f, -0.13244762f, 0.12909202f, -0.076235786f);
  return {f, f * f * higher, subnormal ? exponent - 23.0f : exponent};
}

// A logarithm of x: `ordinary` if x is positive and finite.
POPXL_INLINE Floats with_log_limits(Floats x, Floats ordinary) {
  const Floats not_positive = x == 0.0f ? splat(-kInfinity) : splat(__builtin_nanf(""));
  return x > 0.0f ? (x == kInfinity ? x : ordinary) : not_positive;
}

// ln(x) + delta, for a delta below the last place of x's mantissa.
POPXL_INLINE Floats log_plus(Floats x, Floats delta) {
  const auto [fraction, correction, exponent] = log_parts(x);
  const Floats small_terms = multiply_add(exponent, splat(kLn2Low), correction + delta);
  return with_log_limits(x, multiply_add(exponent, splat(kLn2High), fraction + small_terms));
}

POPXL_INLINE Floats log(Floats x) { return log_plus(x, splat(-0.0f)); }

POPXL_INLINE Floats log1p(Floats x) {
  const Floats sum = x + 1.0f;
  return x == 0.0f ? x : log_plus(sum, (x - (sum - 1.0f)) / sum);
}

POPXL_INLINE Floats log2(Floats x) {
  const auto [fraction, correction, exponent] = log_parts(x);
  const Floats small_terms = multiply_add(fraction, splat(0.44269504f), correction * kLog2E);
  return with_log_limits(x, small_terms + fraction + exponent);
}

POPXL_INLINE Floats tanh(Floats x) {
  const Floats t = abs(x), square = x * x;
  // Up to 0.7, for relative error.
  const Floats higher =
      polynomial(square, -0.33333197f, 0.13329253f, -0.053567484f, 0.020112729f, -0.005155936f);
  const Floats far = 1.0f - 2.0f / (quick_exp2(t * (2 * kLog2E)) + 1.0f);
  return with_sign(t < 0.7f ? multiply_add(t * square, higher, t) : far, x);
}

POPXL_INLINE Floats erf(Floats x) {
  const Floats t = at_most(abs(x), splat(4.0f));
  // erf(t) / t - 1 up to 0.93, for relative error; from there, log2(erfc(t)) / t, for the error of erfc.
  const Floats near =
      polynomial(t * t, 0.12837915f, -0.3761249f, 0.11281731f, -0.026762966f, 0.004987353f, -0.00059595896f);
  const Floats far = polynomial(t, -1.6283009f, -0.91630733f, -0.15330546f, 0.034315098f, -0.0052712974f,
                                0.00046982078f, -1.6623044e-05f);
  return with_sign(t < 0.93f ? multiply_add(t, near, t) : 1.0f - quick_exp2(t * far), x);
}

// Replaces the chosen lanes of `results` with function(a, b), a lane at a time.
[[gnu::noinline]] inline Floats by_lane(Ints chosen, Floats results, float (*function)(float, float),
                                        Floats a, Floats b) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (chosen[lane]) results[lane] = function(a[lane], b[lane]);
  }
  return results;
}

// sin(x + pi/2) if `kCosine`, or else sin(x).
template <bool kCosine>
POPXL_INLINE Floats sinusoid(Floats x) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  const Floats shifted = multiply_add(x, splat(0.318309886f), splat(kCosine ? 0.5f : 0.0f)) + kRounder;
  const Floats half_turns = shifted - kRounder - (kCosine ? 0.5f : 0.0f);
  const Doubles turns = __builtin_convertvector(half_turns, Doubles);
  constexpr double kPiHigh = 0x1.921fb544p1, kPiLow = 0x1.0b4611a626331p-33;  // the first has 31 bits
  const Floats r =
      __builtin_convertvector(__builtin_convertvector(x, Doubles) - turns * kPiHigh - turns * kPiLow, Floats);
  // Up to 1.6, for relative error.
  const Floats higher = polynomial(r * r, -0.16666658f, 0.008333031f, -0.00019806954f, 2.5997815e-06f);
  const Floats sine = clamp(with_sign(multiply_add(r * r * r, higher, r), r), -1.0f, 1.0f);
  const Floats result = (Floats)((Words)sine ^ (Words)shifted << 31);
  const Ints huge = abs(x) > 1e5f;
  if (!any(huge)) return result;
  return by_lane(
      huge, result, [](float a, float) { return kCosine ? __builtin_cosf(a) : __builtin_sinf(a); }, x, x);
}

POPXL_INLINE Floats sin(Floats x) { return sinusoid<false>(x); }
POPXL_INLINE Floats cos(Floats x) { return sinusoid<true>(x); }

// Common exponents take a short cut, and the rest go to the C library.
POPXL_INLINE Floats pow(Floats x, Floats exponent) {
  const Floats square = x * x;
  if (!any(exponent != 2.0f)) return square;
  const Floats size = abs(exponent), root = x == -kInfinity ? -x : sqrt(x + 0.0f);
  const Floats positive = size == 0.5f ? root : size == 1.0f ? x : size == 2.0f ? square : square * x;
  const Floats quick = exponent < 0.0f ? 1.0f / positive : positive;
  const Ints other = (size != 0.5f) & (size != 1.0f) & (exponent != 2.0f) & (exponent != 3.0f);
  if (!any(other)) return quick;
  return by_lane(other, quick, [](float a, float b) { return __builtin_powf(a, b); }, x, exponent);
}

}  // namespace popxl::POPXL_ISA
