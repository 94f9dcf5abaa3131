// The steps that generated loads and stores are made of. Each rounds to its result's type.
//
// A function is a struct with `of`, on floats. Its QUICK form may differ from MLX's in the last bit
// of a 16-bit result, so it serves only values that are never compared.
#pragma once
#include "common/threads.metal"
#include "common/vectors.metal"
#include "dialect_math.metal"

template <typename R, typename F, int N, typename... E>
POOL_FN pool_vec<R, N> pool_map(pool_vec<E, N>... x) {
  pool_vec<decltype(F::of(float(pool_get(x, 0))...)), N> results;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(results, i, F::of(float(pool_get(x, i))...));
  return pool_convert(results, R());
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_select(pool_vec<bool, N> which, pool_vec<E, N> x, pool_vec<E, N> y) {
  pool_vec<E, N> chosen;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    pool_set(chosen, i, pool_get(which, i) ? pool_get(x, i) : pool_get(y, i));
  }
  return chosen;
}

// By way of float, which pairs of 16-bit lanes are rounded from in one instruction.
template <typename R, typename E, int N>
POOL_FN pool_vec<R, N> pool_cast(pool_vec<E, N> x) {
  return pool_convert(pool_convert(x, 0.0f), R());
}

// Metal leaves pow undefined for a negative base, and logarithms know none of its other cases.
POOL_FN float pool_signed_power(float magnitude, float x, float y) {
  const bool whole = pool_floor(y) == y, odd = whole && pool_floor(0.5f * y) != 0.5f * y;
  if (y == 0.0f || pool_abs(x) == 1.0f) magnitude = 1.0f;
  if (x < 0.0f && !whole && x != -INFINITY) return NAN;
  return odd && pool_bits(x) < 0 ? -magnitude : magnitude;
}

POOL_FN float pool_quick_exp(float x) { return pool_quick_exp2(x * 1.44269504f); }

// The polynomial is a fit of atanh(erf(x)), and holds up to where erf is 1.
POOL_FN float pool_quick_erf(float x) {
  const float s = pool_lesser(x * x, 16.0f);
  return pool_quick_tanh(x * (1.12831392f + s * (0.1036408f - s * 0.00161515f)));
}

POOL_FN float pool_log_add_exp(float x, float y, bool quick) {
  const float high = x > y ? x : y, low = x > y ? y : x;
  const float rest = pool_log1p(quick ? pool_quick_exp(low - high) : pool_exp(low - high));
  return x == y && pool_abs(x) == INFINITY ? x : high + rest;
}

// MLX's GPU kernels round to E at each of these steps, which decides where a maximum has ties.
template <typename E>
POOL_FN float pool_stepwise_sigmoid(float x) {
  const float sum = float(E(1.0f + float(E(pool_exp(pool_abs(x))))));
  const float low = float(E(sizeof(E) == 2 ? pool_quick_divide(1.0f, sum) : 1.0f / sum));
  return x < 0.0f ? low : 1.0f - low;
}

#define POOL_FUNCTION(Name, Result, parameters, expression)   \
  template <typename E, bool QUICK>                           \
  struct Pool##Name {                                         \
    static POOL_FN Result of parameters { return expression; } \
  };
#define POOL_UNARY(Name, expression) POOL_FUNCTION(Name, float, (float x), expression)
#define POOL_BINARY(Name, expression) POOL_FUNCTION(Name, float, (float x, float y), expression)
#define POOL_TEST(Name, expression) POOL_FUNCTION(Name, bool, (float x, float y), expression)

POOL_UNARY(Abs, pool_abs(x))
POOL_UNARY(Ceil, pool_ceil(x))
POOL_UNARY(Cos, pool_cos(x))
POOL_UNARY(Erf, QUICK ? pool_quick_erf(x) : pool_erf(x))
POOL_UNARY(Exp, QUICK ? pool_quick_exp(x) : pool_exp(x))
POOL_UNARY(Expm1, pool_expm1(x))
POOL_UNARY(Floor, pool_floor(x))
POOL_UNARY(Log, QUICK ? pool_quick_log2(x) * 0.69314718f : pool_log(x))
POOL_UNARY(Log1p, pool_log1p(x))
POOL_UNARY(Log2, pool_log(x) * 1.44269504f)
POOL_UNARY(Log10, pool_log(x) * 0.43429448f)
POOL_UNARY(Negative, -x)
POOL_UNARY(Round, pool_rint(x))
POOL_UNARY(Rsqrt, pool_rsqrt(x))
POOL_UNARY(Sigmoid, QUICK ? pool_quick_divide(1.0f, 1.0f + pool_quick_exp(-x))
                          : pool_stepwise_sigmoid<typename PoolSigmoidSteps<E>::Type>(x))
POOL_UNARY(Sign, float(int(x > 0.0f) - int(x < 0.0f)))
POOL_UNARY(Sin, pool_sin(x))
POOL_UNARY(Sqrt, pool_sqrt(x))
POOL_UNARY(Tanh, QUICK ? pool_quick_tanh(x) : pool_tanh(x))
POOL_BINARY(Divide, QUICK ? pool_quick_divide(x, y) : x / y)
POOL_BINARY(LogAddExp, pool_log_add_exp(x, y, QUICK))
POOL_BINARY(Power, pool_signed_power(QUICK ? pool_quick_exp2(y * pool_quick_log2(pool_abs(x)))
                                           : pool_pow(pool_abs(x), y), x, y))
POOL_TEST(Equal, x == y)
POOL_TEST(Greater, x > y)
POOL_TEST(GreaterEqual, x >= y)
POOL_TEST(Less, x < y)
POOL_TEST(LessEqual, x <= y)
POOL_TEST(LogicalAnd, (x != 0.0f) & (y != 0.0f))
POOL_TEST(LogicalOr, (x != 0.0f) | (y != 0.0f))
POOL_TEST(NotEqual, x != y)
POOL_FUNCTION(LogicalNot, bool, (float x), x == 0.0f)

// For a float32 formula that need not round as MLX does. A product may join the sum after it.
POOL_BINARY(LooseAdd, x + y)
POOL_BINARY(LooseSubtract, x - y)
POOL_BINARY(LooseMultiply, x * y)
POOL_BINARY(LooseMaximum, x > y || pool_is_nan(x) ? x : y)
POOL_BINARY(LooseMinimum, x < y || pool_is_nan(x) ? x : y)
POOL_UNARY(LooseSigmoid, 1.0f / (1.0f + pool_exp(-x)))

template <int POWER>
struct PoolWholePower {
  static POOL_FN float of(float x) {
    float product = 1.0f;
    POOL_UNROLL
    for (int i = 0; i < POWER; i++) product *= x;
    return product;
  }
};
