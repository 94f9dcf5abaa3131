// The names that metal/dialect_math.metal defines, for NVRTC.
#pragma once
#include "dialect.metal"

// A rounding mode in the instruction keeps ptxas from contracting it into a multiply-add.
#define POOL_ARITHMETIC(name, rounded)                                                    \
  template <typename E>                                                                   \
  POOL_FN E name##_lane(E a, E b) { return E(rounded(float(a), float(b))); }              \
  template <typename E>                                                                   \
  POOL_FN uint name##_pair(uint a, uint b, E) {                                           \
    const pool_lanes<E, 2> x = {{a}}, y = {{b}};                                          \
    return pool_round_pair(rounded(x.get(0), y.get(0)), rounded(x.get(1), y.get(1)), E()); \
  }                                                                                       \
  template <typename E, int N>                                                            \
  POOL_FN pool_vec<E, N> name(pool_vec<E, N> a, pool_vec<E, N> b) {                       \
    if constexpr (sizeof(E) == 2 && N % 2 == 0) {                                         \
      POOL_UNROLL                                                                         \
      for (int i = 0; i < N / 2; i++) a.pair[i] = name##_pair(a.pair[i], b.pair[i], E()); \
    } else {                                                                              \
      POOL_UNROLL                                                                         \
      for (int i = 0; i < N; i++) a.lane[i] = name##_lane(a.lane[i], b.lane[i]);          \
    }                                                                                     \
    return a;                                                                             \
  }
POOL_ARITHMETIC(pool_add, __fadd_rn)
POOL_ARITHMETIC(pool_subtract, __fsub_rn)
POOL_ARITHMETIC(pool_multiply, __fmul_rn)

#define POOL_NATIVE(name, E, ptx)                           \
  POOL_FN E name##_lane(E a, E b) {                         \
    asm(ptx " %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));   \
    return a;                                               \
  }                                                         \
  POOL_FN uint name##_pair(uint a, uint b, E) {             \
    asm(ptx "x2 %0, %0, %1;" : "+r"(a) : "r"(b));           \
    return a;                                               \
  }
#define POOL_NATIVE_ARITHMETIC(E, ptx)        \
  POOL_NATIVE(pool_add, E, "add.rn." ptx)     \
  POOL_NATIVE(pool_subtract, E, "sub.rn." ptx) \
  POOL_NATIVE(pool_multiply, E, "mul.rn." ptx)
POOL_NATIVE_ARITHMETIC(float16_t, "f16")
#if __CUDA_ARCH__ >= 900
POOL_NATIVE_ARITHMETIC(bfloat16_t, "bf16")
#endif

POOL_FN float pool_abs(float x) { return fabsf(x); }
POOL_FN float pool_fma(float x, float y, float z) { return __fmaf_rn(x, y, z); }
POOL_FN float pool_floor(float x) { return floorf(x); }
POOL_FN float pool_ceil(float x) { return ceilf(x); }
POOL_FN float pool_rint(float x) { return rintf(x); }
POOL_FN float pool_rsqrt(float x) { return rsqrtf(x); }
POOL_FN float pool_exp(float x) { return expf(x); }
POOL_FN float pool_log(float x) { return logf(x); }
POOL_FN float pool_sin(float x) { return sinf(x); }
POOL_FN float pool_cos(float x) { return cosf(x); }
POOL_FN float pool_tanh(float x) { return tanhf(x); }
POOL_FN float pool_log1p(float x) { return log1pf(x); }
POOL_FN float pool_expm1(float x) { return expm1f(x); }
POOL_FN float pool_erf(float x) { return erff(x); }

POOL_FN float pool_quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

POOL_FN float pool_quick_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

POOL_FN float pool_quick_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

template <typename E>
struct PoolSigmoidSteps {
  typedef E Type;
};
