// Two reducers over the same cells. A store makes one value of their two results.
#pragma once
#include "common/forward.metal"

template <typename A, typename B>
struct PoolTwo {
  A first;
  B second;
};

template <typename A, typename B, int N>
POOL_FN pool_vec<A, N> pool_firsts(pool_vec<PoolTwo<A, B>, N> v) {
  pool_vec<A, N> firsts;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(firsts, i, pool_get(v, i).first);
  return firsts;
}

template <typename A, typename B, int N>
POOL_FN pool_vec<B, N> pool_seconds(pool_vec<PoolTwo<A, B>, N> v) {
  pool_vec<B, N> seconds;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(seconds, i, pool_get(v, i).second);
  return seconds;
}

template <typename A, typename B>
struct PoolPair {
  typedef PoolTwo<typename A::State, typename B::State> State;
  typedef PoolTwo<typename A::Result, typename B::Result> Result;
  A first;
  B second;
  // No one value suits both, so the second goes by `real`.
  static POOL_FN typename A::State neutral() { return A::neutral(); }
  template <typename V>
  static POOL_FN State lift(V value, pool_index tap, bool real) {
    V other = value;
    if (!real) other = V(B::neutral());
    return State{A::lift(value, tap, real), B::lift(other, tap, real)};
  }
  static POOL_FN Result finish(PoolPair self, thread const PoolParams& p, PoolPlace window, State s) {
    return Result{A::finish(self.first, p, window, s.first),
                  B::finish(self.second, p, window, s.second)};
  }
};

// Each combines whole vectors, which may take 16-bit lanes in pairs.
template <typename A, typename B, typename State, int N>
POOL_FN pool_vec<State, N> pool_combine(PoolPair<A, B> pair, pool_vec<State, N> earlier,
                                        pool_vec<State, N> later) {
  const auto firsts = pool_combine(pair.first, pool_firsts(earlier), pool_firsts(later));
  const auto seconds = pool_combine(pair.second, pool_seconds(earlier), pool_seconds(later));
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(earlier, i, State{pool_get(firsts, i), pool_get(seconds, i)});
  return earlier;
}
