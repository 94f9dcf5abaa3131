// Runs a reducer over sliding or adaptive windows. It may overload pool_tag for a second result.
#pragma once
#include "common/kernel.metal"
#include "common/reducer.metal"

// `corner` is the number that the window's first corner has among the taps given to `lift`.
template <typename R, typename State>
POOL_FN int pool_tag(R, thread const PoolParams&, PoolPlace, State, pool_index corner) {
  return 0;
}

// The states of N channels of the cell at `at`.
template <typename K, int N>
POOL_FN PoolStates<K, N> pool_lift(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace at,
                                   pool_vec<typename K::Source, N> cells, pool_index tap,
                                   bool real) {
  const pool_vec<typename K::Load::Value, N> values = pool_loaded(p, b, at, cells, real);
  PoolStates<K, N> s;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(s, i, K::Reducer::lift(pool_get(values, i), tap, real));
  return s;
}

template <typename K, int N>
POOL_FN pool_vec<typename K::Store::Value, N> pool_finish(thread const PoolParams& p,
                                                          PoolBuffers<K> b, PoolPlace window,
                                                          PoolStates<K, N> s,
                                                          pool_vec<typename K::Twin, N> twin) {
  pool_vec<typename K::Reducer::Result, N> results;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    pool_set(results, i, K::Reducer::finish(b.reducer, p, window, pool_get(s, i)));
  }
  return pool_stored(p, b, window, results, twin);
}

template <typename K, int N>
POOL_FN pool_vec<typename K::Tag, N> pool_tags(thread const PoolParams& p, PoolBuffers<K> b,
                                               PoolPlace window, PoolStates<K, N> s,
                                               pool_index corner) {
  pool_vec<typename K::Tag, N> tags;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    pool_set(tags, i, typename K::Tag(pool_tag(b.reducer, p, window, pool_get(s, i), corner)));
  }
  return tags;
}

// Finishes a window, and writes it to the target.
template <typename K, int N>
POOL_FN void pool_store_window_at(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace window,
                                  pool_index offset, PoolStates<K, N> s, pool_index corner) {
  const auto values = pool_finish(p, b, window, s, pool_twin<N>(b, offset));
  pool_store(b.target + offset, pool_convert(values, typename K::Target()));
  if (K::has_tags) pool_store(b.tags + offset, pool_tags(p, b, window, s, corner));
}

// For taps that were numbered from the window's own corner.
template <typename K, int N>
POOL_FN void pool_store_window(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace window,
                               PoolStates<K, N> s) {
  pool_store_window_at(p, b, window, pool_target_offset(p, window), s, 0);
}
