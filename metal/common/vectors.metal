// Whole-vector helpers over the dialect's pool_vec.
#pragma once
#include "dialect.metal"

template <int N, typename E>
POOL_FN pool_vec<E, N> pool_splat(E value) {
  pool_vec<E, N> v;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(v, i, value);
  return v;
}

// N lanes of `v`, from lane `first`.
template <int N, typename E, int M>
POOL_FN pool_vec<E, N> pool_part(pool_vec<E, M> v, int first) {
  pool_vec<E, N> part;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(part, i, pool_get(v, first + i));
  return part;
}

template <typename E, int M, int N>
POOL_FN void pool_set_part(thread pool_vec<E, M>& v, int first, pool_vec<E, N> part) {
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(v, first + i, pool_get(part, i));
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_sum(pool_vec<E, N> a, pool_vec<E, N> b) {
  pool_vec<E, N> sum;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(sum, i, E(pool_get(a, i) + pool_get(b, i)));
  return sum;
}

// Each lane in the type of the second argument.
template <typename E, typename F, int N>
POOL_FN pool_vec<E, N> pool_convert(pool_vec<F, N> v, E) {
  pool_vec<E, N> converted;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(converted, i, E(pool_get(v, i)));
  return converted;
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_convert(pool_vec<E, N> v, E) {
  return v;
}

template <int N>
POOL_FN pool_vec<float16_t, N> pool_convert(pool_vec<float, N> v, float16_t) {
  return pool_round<float16_t>(v);
}

template <int N>
POOL_FN pool_vec<bfloat16_t, N> pool_convert(pool_vec<float, N> v, bfloat16_t) {
  return pool_round<bfloat16_t>(v);
}

// pool_load for an array that may start between vector boundaries.
template <int N, typename E>
POOL_FN pool_vec<E, N> pool_load_any(const device E* array, pool_long offset) {
  if (pool_misalignment<N>(array) == 0) return pool_load<N>(array + offset);
  pool_vec<E, N> v;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(v, i, array[offset + i]);
  return v;
}
