// Lets NVRTC compile the Metal kernels: Metal's types and address spaces, and the names that
// metal/dialect.metal defines, but for pool_is_wary(), which is the launcher's. It includes
// nothing, so no CUDA toolkit is needed.
#pragma once

#define device
#define thread
#define threadgroup
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

#define POOL_FN inline __attribute__((always_inline))
#define POOL_UNROLL _Pragma("unroll")
#define POOL_ROLLED _Pragma("unroll 1")
#define POOL_LEAVE_UNROLLED break
#define POOL_CONSTANT static constexpr

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t, uint;
typedef long long int64_t, pool_long;
typedef unsigned long long uint64_t;

struct float16_t {
  uint16_t bits;
  float16_t() = default;
  POOL_FN explicit float16_t(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  POOL_FN operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  POOL_FN explicit bfloat16_t(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const uint word = __float_as_uint(x);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  POOL_FN operator float() const { return __uint_as_float(uint(bits) << 16); }
};

constexpr int pool_alignment(int bytes) { return bytes % 16 ? bytes & -bytes : 16; }

// Pairs of 16-bit lanes stay in one register, so that one instruction serves both.
template <typename E, int N, bool PAIRED = sizeof(E) == 2 && N % 2 == 0>
struct alignas(pool_alignment(sizeof(E) * N)) pool_lanes {
  E lane[N];
  POOL_FN E get(int i) const { return lane[i]; }
  POOL_FN void set(int i, E value) { lane[i] = value; }
};

template <typename E, int N>
struct alignas(pool_alignment(2 * N)) pool_lanes<E, N, true> {
  uint pair[N / 2];
  POOL_FN E get(int i) const {
    uint16_t low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair[i / 2]));
    return __builtin_bit_cast(E, i % 2 ? high : low);
  }
  // Kernels fill lanes in order, so an even lane has no neighbour to preserve.
  POOL_FN void set(int i, E value) {
    const uint16_t bits = __builtin_bit_cast(uint16_t, value);
    const uint16_t low = i % 2 ? __builtin_bit_cast(uint16_t, get(i - 1)) : bits;
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair[i / 2]) : "h"(low), "h"(bits));
  }
};

// Bytes stay in their words until they are used. Otherwise they are taken apart behind the test that
// guards their load, which waits for it.
template <int N>
struct alignas(pool_alignment(N)) pool_bytes {
  uint word[N / 4];
  POOL_FN uint8_t get(int i) const { return word[i / 4] >> i % 4 * 8; }
  POOL_FN void set(int i, uint8_t value) {
    word[i / 4] = (i % 4 ? word[i / 4] : 0) | uint(value) << i % 4 * 8;
  }
};

template <>
struct alignas(2) pool_bytes<2> {
  uint16_t word;
  POOL_FN uint8_t get(int i) const { return word >> i * 8; }
  POOL_FN void set(int i, uint8_t value) { word = i ? word | value << 8 : value; }
};

template <>
struct pool_lanes<uint8_t, 2, false> : pool_bytes<2> {};
template <>
struct pool_lanes<uint8_t, 4, false> : pool_bytes<4> {};
template <>
struct pool_lanes<uint8_t, 8, false> : pool_bytes<8> {};

template <typename E, int N>
struct pool_vec : pool_lanes<E, N> {};

template <typename E, int N>
POOL_FN E pool_get(pool_vec<E, N> v, int i) {
  return v.get(i);
}

template <typename E, int N>
POOL_FN void pool_set(pool_vec<E, N>& v, int i, E value) {
  v.set(i, value);
}

template <int N, typename E>
POOL_FN pool_vec<E, N> pool_load_aligned(const E* from) {
  return *(const pool_vec<E, N>*)from;
}

template <typename E, int N>
POOL_FN void pool_store(E* to, pool_vec<E, N> v) {
  *(pool_vec<E, N>*)to = v;
}

template <int N, typename E>
POOL_FN int pool_misalignment(const E* data) {
  return int(uint64_t(data) % alignof(pool_vec<E, N>) / sizeof(E));
}

template <typename E>
POOL_FN void pool_copy_chunk(E* to, const E* from) {
#if __CUDA_ARCH__ >= 800
  const uint address = uint(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
#else
  *(uint4*)to = *(const uint4*)from;
#endif
}

POOL_FN void pool_barrier() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

POOL_FN void pool_device_barrier() { __syncthreads(); }

POOL_FN uint pool_shuffle_word(uint word, int delta) {
  return __shfl_down_sync(0xffffffff, word, delta);
}

template <bool MAX>
struct pool_order {};

template <bool MAX, typename E>
POOL_FN E pool_extreme(pool_order<MAX>, E a, E b) {
  return (MAX ? b > a : b < a) || b != b ? b : a;
}

template <bool MAX, typename E>
POOL_FN uint pool_extreme_pair(pool_order<MAX> order, uint a, uint b, E) {
  pool_lanes<E, 2> x = {{a}}, y = {{b}}, extreme;
  extreme.set(0, pool_extreme(order, x.get(0), y.get(0)));
  extreme.set(1, pool_extreme(order, x.get(1), y.get(1)));
  return extreme.pair[0];
}

template <typename E>
POOL_FN uint pool_round_pair(float low, float high, E) {
  pool_lanes<E, 2> rounded;
  rounded.set(0, E(low));
  rounded.set(1, E(high));
  return rounded.pair[0];
}

#if __CUDA_ARCH__ >= 800
template <bool MAX>
POOL_FN float pool_extreme(pool_order<MAX>, float a, float b) {
  if (MAX) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  if (!MAX) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

#define POOL_NATIVE_16_BIT(E, ptx)                                              \
  template <bool MAX>                                                           \
  POOL_FN E pool_extreme(pool_order<MAX>, E a, E b) {                           \
    if (MAX) asm("max.NaN." ptx " %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));   \
    if (!MAX) asm("min.NaN." ptx " %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));  \
    return a;                                                                   \
  }                                                                             \
  template <bool MAX>                                                           \
  POOL_FN uint pool_extreme_pair(pool_order<MAX>, uint a, uint b, E) {          \
    if (MAX) asm("max.NaN." ptx "x2 %0, %0, %1;" : "+r"(a) : "r"(b));           \
    if (!MAX) asm("min.NaN." ptx "x2 %0, %0, %1;" : "+r"(a) : "r"(b));          \
    return a;                                                                   \
  }                                                                             \
  POOL_FN uint pool_round_pair(float low, float high, E) {                      \
    uint pair;                                                                  \
    asm("cvt.rn." ptx "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); \
    return pair;                                                                \
  }
POOL_NATIVE_16_BIT(float16_t, "f16")
POOL_NATIVE_16_BIT(bfloat16_t, "bf16")
#endif

template <bool MAX, typename E, int N>
POOL_FN pool_vec<E, N> pool_extremes(pool_order<MAX> order, pool_vec<E, N> a, pool_vec<E, N> b) {
  if constexpr (sizeof(E) == 2 && N % 2 == 0) {
    POOL_UNROLL
    for (int i = 0; i < N / 2; i++) a.pair[i] = pool_extreme_pair(order, a.pair[i], b.pair[i], E());
    return a;
  } else {
    pool_vec<E, N> best;
    POOL_UNROLL
    for (int i = 0; i < N; i++) best.set(i, pool_extreme(order, a.get(i), b.get(i)));
    return best;
  }
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_max(pool_vec<E, N> a, pool_vec<E, N> b) {
  return pool_extremes(pool_order<true>(), a, b);
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_min(pool_vec<E, N> a, pool_vec<E, N> b) {
  return pool_extremes(pool_order<false>(), a, b);
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_round(pool_vec<float, N> exact) {
  pool_vec<E, N> rounded;
  if constexpr (sizeof(E) == 2 && N % 2 == 0) {
    POOL_UNROLL
    for (int i = 0; i < N / 2; i++) {
      rounded.pair[i] = pool_round_pair(exact.lane[2 * i], exact.lane[2 * i + 1], E());
    }
  } else {
    POOL_UNROLL
    for (int i = 0; i < N; i++) rounded.set(i, E(exact.lane[i]));
  }
  return rounded;
}

POOL_FN bool pool_is_nan(float x) { return x != x; }
POOL_FN uint pool_mulhi(uint a, uint b) { return __umulhi(a, b); }
POOL_FN float pool_from_bits(int bits) { return __int_as_float(bits); }
POOL_FN int pool_bits(float x) { return __float_as_int(x); }
POOL_FN int pool_canonical_bits(float x) {
  asm("add.rn.f32 %0, %0, 0f00000000;" : "+f"(x));
  return __float_as_int(x);
}
POOL_FN float pool_sqrt(float x) { return sqrtf(x); }
POOL_FN float pool_pow(float x, float y) { return powf(x, y); }

POOL_FN float pool_quick_divide(float x, float y) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(y));
  return x * reciprocal;
}

POOL_FN float pool_quick_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A division branches, which stalls the loads around it. Lanes share the reciprocal.
POOL_FN float pool_share_of(float x, float cells) { return x * pool_quick_divide(1.0f, cells); }
