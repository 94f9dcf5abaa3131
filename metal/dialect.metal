// What the kernels need from a GPU, in Metal. cuda_fallback/dialect.cuh defines the same names.
#pragma once

#define POOL_FN inline __attribute__((always_inline))
#define POOL_UNROLL _Pragma("clang loop unroll(full)")
#define POOL_ROLLED _Pragma("clang loop unroll(disable)")
#define POOL_SHARED threadgroup
#define POOL_CONSTANT static constant constexpr

typedef long pool_long;

// Packed: aligned only as E is, because a slice can start at any element.
template <typename E, int N>
struct pool_vec {
  E lane[N];
};

template <typename E, int N>
POOL_FN E pool_get(pool_vec<E, N> v, int i) {
  return v.lane[i];
}

template <typename E, int N>
POOL_FN void pool_set(thread pool_vec<E, N>& v, int i, E value) {
  v.lane[i] = value;
}

// Elements from the last N-element boundary to `data`. Packed loads need no boundary.
template <int N, typename E>
POOL_FN int pool_misalignment(const device E* data) {
  return 0;
}

// Copies 16 bytes, which other threads may read after pool_barrier().
template <typename E>
POOL_FN void pool_copy_chunk(threadgroup E* to, const device E* from) {
  typedef pool_vec<E, 16 / sizeof(E)> Chunk;
  *(threadgroup Chunk*)to = *(const device Chunk*)from;
}

POOL_FN void pool_barrier() {
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Orders a group's stores to device memory.
POOL_FN void pool_device_barrier() {
  threadgroup_barrier(mem_flags::mem_device);
}

// metal::max and metal::min drop NaN.
template <typename E, int N>
POOL_FN pool_vec<E, N> pool_max(pool_vec<E, N> a, pool_vec<E, N> b) {
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    if (b.lane[i] > a.lane[i] || metal::isnan(float(b.lane[i]))) a.lane[i] = b.lane[i];
  }
  return a;
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_min(pool_vec<E, N> a, pool_vec<E, N> b) {
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    if (b.lane[i] < a.lane[i] || metal::isnan(float(b.lane[i]))) a.lane[i] = b.lane[i];
  }
  return a;
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_round(pool_vec<float, N> exact) {
  pool_vec<E, N> rounded;
  POOL_UNROLL
  for (int i = 0; i < N; i++) rounded.lane[i] = E(exact.lane[i]);
  return rounded;
}

POOL_FN bool pool_is_nan(float x) { return metal::isnan(x); }
POOL_FN uint pool_mulhi(uint a, uint b) { return metal::mulhi(a, b); }
POOL_FN float pool_from_bits(int bits) { return as_type<float>(bits); }
POOL_FN int pool_bits(float x) { return as_type<int>(x); }
POOL_FN float pool_sqrt(float x) { return metal::precise::sqrt(x); }
POOL_FN float pool_pow(float x, float y) { return metal::precise::pow(x, y); }
POOL_FN float pool_quick_divide(float x, float y) { return metal::fast::divide(x, y); }
