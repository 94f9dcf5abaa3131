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

// N lanes from any element of any array.
template <int N, typename E>
POOL_FN pool_vec<E, N> pool_load_anywhere(const device E* from) {
  if (N == 1 || pool_misalignment<N>(from) == 0) return pool_load_aligned<N>(from);
  pool_vec<E, N> v;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(v, i, from[i]);
  return v;
}

// N lanes from a multiple of N elements into an array, which may be a slice that starts anywhere.
// The address is tested unless the entry found every input aligned for so many lanes. If it found
// one that is not, the kernel is wary. A schedule may then take a smaller form, but need not.
template <int N, typename E>
POOL_FN pool_vec<E, N> pool_load(const device E* from) {
  const bool trusted = POOL_TRUSTED_LANES % N == 0 && !pool_is_wary();
  return trusted ? pool_load_aligned<N>(from) : pool_load_anywhere<N>(from);
}
