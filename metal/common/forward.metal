// Runs a forward reducer over N lanes at once. A reducer is a struct like this one:
//
//   struct Reducer {
//     typedef ... State;
//     typedef ... Result;
//     static Value neutral();                                    // a cell that changes nothing
//     static State lift(Value value, pool_index tap, bool real);  // one cell
//     static State combine(State earlier, State later);          // associative
//     static Result finish(Reducer self, thread const PoolParams& p, PoolPlace window, State s);
//   };
//
// It may overload pool_combine to take all lanes at once, pool_merge if the order of cells matters
// to it, and pool_tag if it has a second result.
#pragma once
#include "common/kernel.metal"

template <typename K, int N>
using PoolStates = pool_vec<typename K::Reducer::State, N>;

template <int N, typename R>
POOL_FN pool_vec<typename R::State, N> pool_start(R) {
  return pool_splat<N>(R::lift(R::neutral(), 0, false));
}

// `earlier` holds cells that come first in row-major order.
template <typename R, typename State, int N>
POOL_FN pool_vec<State, N> pool_combine(R, pool_vec<State, N> earlier, pool_vec<State, N> later) {
  pool_vec<State, N> s;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(s, i, R::combine(pool_get(earlier, i), pool_get(later, i)));
  return s;
}

// pool_combine for states whose cells are in no known order.
template <typename R, typename State, int N>
POOL_FN pool_vec<State, N> pool_merge(R reducer, pool_vec<State, N> a, pool_vec<State, N> b) {
  return pool_combine(reducer, a, b);
}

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
