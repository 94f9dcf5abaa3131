// What a forward pass does with a window's cells: start, lift, combine, finish.
//
// POOL_OP picks the policy. A state holds N independent lanes. `combine` is associative, so a
// variant may group cells as it likes, but its first argument must come first in row-major order.

#define POOL_MAX 0
#define POOL_ARGMAX 1  // the tag is the winner's position, or -1 before any cell
#define POOL_TIES 2    // the tag counts the cells that equal the maximum
#define POOL_AVG 3
#define POOL_LP 4

#define POOL_TAGGED (POOL_OP == POOL_ARGMAX || POOL_OP == POOL_TIES)
#define POOL_SUMS (POOL_OP == POOL_AVG || POOL_OP == POOL_LP)

template <int N>
struct PoolState {
  pool_vec<POOL_VALUE, N> value;
#if POOL_TAGGED
  pool_vec<POOL_POSITION, N> tag;
#endif
};

// What a cell outside the input reads as.
POOL_FN POOL_SOURCE pool_padding() {
  return POOL_SOURCE(POOL_IDENTITY);
}

#if POOL_OP == POOL_LP
// Metal leaves pow undefined for a negative base.
POOL_FN float pool_power(float x, float power) {
  if (power == 1.0f) return x;
  if (power == 2.0f) return x * x;
  if (power == 0.5f) return pool_sqrt(x);
  const float magnitude = pool_pow(x < 0.0f ? -x : x, power);
  if (!(x < 0.0f)) return magnitude;
  if (float(int(power)) != power) return x == -INFINITY ? magnitude : NAN;
  return int(power) % 2 ? -magnitude : magnitude;
}
#endif

// Lane i is the cell at `position + i * step`. Cells that are not `real` hold pool_padding().
template <int N>
POOL_FN PoolState<N> pool_lift(pool_vec<POOL_SOURCE, N> cells, POOL_POSITION position, int step,
                               bool real) {
  PoolState<N> s;
#if POOL_OP == POOL_MAX
  s.value = cells;
#else
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    POOL_VALUE x = POOL_VALUE(pool_get(cells, i));
#if POOL_OP == POOL_LP
    x = pool_power(POOL_ABSOLUTE && x < 0.0f ? -x : x, POOL_POWER);
#elif POOL_OP == POOL_ARGMAX
    pool_set(s.tag, i, POOL_POSITION(real ? position + i * step : -1));
#elif POOL_OP == POOL_TIES
    pool_set(s.tag, i, POOL_POSITION(real ? 1 : 0));
#endif
    pool_set(s.value, i, x);
  }
#endif
  return s;
}

template <int N>
POOL_FN PoolState<N> pool_start() {
  PoolState<N> s;
  s.value = pool_splat<N>(POOL_VALUE(POOL_IDENTITY));
#if POOL_TAGGED
  s.tag = pool_splat<N>(POOL_POSITION(POOL_OP == POOL_ARGMAX ? -1 : 0));
#endif
  return s;
}

template <int N>
POOL_FN PoolState<N> pool_combine(PoolState<N> earlier, PoolState<N> later) {
  PoolState<N> s;
#if POOL_OP == POOL_MAX || POOL_OP == POOL_TIES
  s.value = pool_max(earlier.value, later.value);
#endif
#if POOL_OP != POOL_MAX
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    const POOL_VALUE a = pool_get(earlier.value, i), b = pool_get(later.value, i);
#if POOL_SUMS
    pool_set(s.value, i, a + b);
#else
    const POOL_POSITION a_tag = pool_get(earlier.tag, i), b_tag = pool_get(later.tag, i);
#if POOL_OP == POOL_ARGMAX
    const bool wins = (b > a) | pool_is_nan(float(b)) | (a_tag < 0);
    pool_set(s.value, i, wins ? b : a);
    pool_set(s.tag, i, wins ? b_tag : a_tag);
#else
    pool_set(s.tag, i, POOL_POSITION((a >= b ? a_tag : 0) + (b >= a ? b_tag : 0)));
#endif
#endif
  }
#endif
  return s;
}

template <int N, int M>
POOL_FN PoolState<N> pool_state_part(PoolState<M> s, int first) {
  PoolState<N> part;
  part.value = pool_part<N>(s.value, first);
#if POOL_TAGGED
  part.tag = pool_part<N>(s.tag, first);
#endif
  return part;
}

template <int M, int N>
POOL_FN void pool_set_state_part(thread PoolState<M>& s, int first, PoolState<N> part) {
  pool_set_part(s.value, first, part.value);
#if POOL_TAGGED
  pool_set_part(s.tag, first, part.tag);
#endif
}

// pool_combine for states whose cells are in no known order.
template <int N>
POOL_FN PoolState<N> pool_merge(PoolState<N> a, PoolState<N> b) {
#if POOL_OP == POOL_ARGMAX
  PoolState<N> s;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    const PoolState<1> x = pool_state_part<1>(a, i), y = pool_state_part<1>(b, i);
    const bool in_order = pool_get(x.tag, 0) < pool_get(y.tag, 0);
    pool_set_state_part(s, i, in_order ? pool_combine(x, y) : pool_combine(y, x));
  }
  return s;
#else
  return pool_combine(a, b);
#endif
}

#if !POOL_PARTIAL
// The results of N / POOL_LANES neighbouring windows in a row, the first of them at (d, h, w).
template <int N>
POOL_FN pool_vec<POOL_TARGET, N> pool_finish(thread const PoolParams& p, PoolState<N> s, int d,
                                             int h, int w) {
#if POOL_SUMS
  pool_vec<float, N> result;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    float x = pool_divide(pool_get(s.value, i), pool_divisor(p, d, h, w + i / POOL_LANES));
#if POOL_OP == POOL_LP
    x = pool_power(x * pool_from_bits(p.gain_bits), POOL_ROOT);
#endif
    pool_set(result, i, x);
  }
  return pool_round<POOL_TARGET>(result);
#elif POOL_WIDENED
  return pool_round<POOL_TARGET>(s.value);
#else
  return s.value;
#endif
}
#endif

#if POOL_TAGGED
template <int N>
POOL_FN pool_vec<POOL_TAG, N> pool_finish_tags(PoolState<N> s) {
  pool_vec<POOL_TAG, N> tags;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(tags, i, POOL_TAG(pool_get(s.tag, i)));
  return tags;
}
#endif

// Stores the result of the window at `at`, or its unfinished state if another pass follows.
template <int N>
POOL_FN void pool_store_window(thread const PoolParams& p, PoolBuffers b, POOL_OFFSET offset,
                               PoolState<N> s, PoolPlace at) {
#if POOL_PARTIAL
  pool_store(b.target + offset, s.value);
#elif POOL_HAS_TARGET
  pool_store(b.target + offset, pool_finish(p, s, at.d, at.h, at.w));
#endif
#if POOL_TAGGED
  pool_store(b.tags + offset, pool_finish_tags(s));
#endif
}
