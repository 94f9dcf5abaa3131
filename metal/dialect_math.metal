// What elementwise programs need from a GPU, in Metal. cuda_fallback/dialect_math.cuh defines the
// same names. A `quick` function is only good enough for a result that is rounded to 16 bits.
#pragma once
#include "dialect.metal"

// Each rounds on its own, as MLX's operations do: none may be contracted into a multiply-add.
#define POOL_ARITHMETIC(name, sign)                                                   \
  template <typename E, int N>                                                        \
  POOL_FN pool_vec<E, N> name(pool_vec<E, N> a, pool_vec<E, N> b) {                   \
    _Pragma("clang fp contract(off)")                                                 \
    POOL_UNROLL                                                                       \
    for (int i = 0; i < N; i++) a.lane[i] = E(float(a.lane[i]) sign float(b.lane[i])); \
    return a;                                                                         \
  }
POOL_ARITHMETIC(pool_add, +)
POOL_ARITHMETIC(pool_subtract, -)
POOL_ARITHMETIC(pool_multiply, *)

POOL_FN float pool_abs(float x) { return metal::abs(x); }
POOL_FN float pool_fma(float x, float y, float z) { return metal::fma(x, y, z); }
POOL_FN float pool_floor(float x) { return metal::floor(x); }
POOL_FN float pool_ceil(float x) { return metal::ceil(x); }
POOL_FN float pool_rint(float x) { return metal::rint(x); }
POOL_FN float pool_rsqrt(float x) { return metal::precise::rsqrt(x); }
POOL_FN float pool_exp(float x) { return metal::precise::exp(x); }
POOL_FN float pool_log(float x) { return metal::precise::log(x); }
POOL_FN float pool_sin(float x) { return metal::precise::sin(x); }
POOL_FN float pool_cos(float x) { return metal::precise::cos(x); }
POOL_FN float pool_tanh(float x) { return metal::precise::tanh(x); }
POOL_FN float pool_quick_exp2(float x) { return metal::fast::exp2(x); }
POOL_FN float pool_quick_log2(float x) { return metal::fast::log2(x); }
// metal::fast::tanh overflows to NaN.
POOL_FN float pool_quick_tanh(float x) { return metal::precise::tanh(x); }

// MLX's sigmoid goes on in the type that its exponential has. Metal has no precise one for half, so
// that is float, and MLX's prelude adds one for bfloat.
template <typename E>
struct PoolSigmoidSteps {
  typedef decltype(metal::precise::exp(E(0.0f))) Type;
};

// Metal has none of the next three. In the first two, the rounding error of `sum` or `power`
// cancels between the numerator and the denominator.
POOL_FN float pool_log1p(float x) {
  const float sum = 1.0f + x;
  return sum == 1.0f || sum == INFINITY ? x : pool_log(sum) * (x / (sum - 1.0f));
}

POOL_FN float pool_expm1(float x) {
  const float power = pool_exp(x);
  if (!(pool_abs(x) < 1.0f)) return power - 1.0f;
  return power == 1.0f ? x : (power - 1.0f) * (x / pool_log(power));
}

// Taylor's series near zero, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
POOL_FN float pool_erf(float x) {
  const float s = x * x;
  if (s < 0.0625f) return 1.1283792f * x * (1.0f - s * (1.0f / 3 - s * (0.1f - s * (1.0f / 42))));
  const float t = 1.0f / (1.0f + 0.3275911f * pool_abs(x));
  const float high = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  const float tail = t * (0.254829592f + t * (-0.284496736f + t * high)) * pool_exp(-s);
  return metal::copysign(1.0f - tail, x);
}
