// Whole-vector helpers over the dialect's pool_vec.

template <int N, typename E>
POOL_FN pool_vec<E, N> pool_splat(E value) {
  pool_vec<E, N> v;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(v, i, value);
  return v;
}

template <int N, typename E>
POOL_FN pool_vec<E, N> pool_load(const device E* from) {
  return *(const device pool_vec<E, N>*)from;
}

template <typename E, int N>
POOL_FN void pool_store(device E* to, pool_vec<E, N> v) {
  *(device pool_vec<E, N>*)to = v;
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

// A result that is rounded to 16 bits cannot tell a reciprocal from a division.
POOL_FN float pool_divide(float x, float y) {
  return sizeof(POOL_TARGET) == 2 ? pool_quick_divide(x, y) : x / y;
}
