// The reducer protocol, which windows, runs of tokens and the fused schedules all share:
//
//   struct Reducer {
//     typedef ... State;
//     static Value neutral();  // a cell that changes nothing
//     static State lift(Value value, pool_index position, Weight weight);  // one cell
//     static State combine(State earlier, State later);                    // associative
//     static Result finish(Reducer self, ..., State s);
//   };
//
// A window's cells weigh true, and its padding false. `finish` is also told which window it has.
// Schedules call the functions below, which a reducer may overload. One that cannot combine states
// is holistic: see schedules/windows/tile_holistic.metal.
#pragma once
#include "common/vectors.metal"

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

struct PoolToken {
  float value, weight;
  int position;
};

// Takes in one more cell, which comes after all that `s` holds.
template <typename R>
POOL_FN typename R::State pool_include(R, typename R::State s, PoolToken token) {
  return R::combine(s, R::lift(token.value, token.position, token.weight));
}

// The same for a cell in every lane, which has been lifted.
template <typename R, typename State, int N>
POOL_FN pool_vec<State, N> pool_include(R reducer, pool_vec<State, N> s, pool_vec<State, N> cells) {
  return pool_combine(reducer, s, cells);
}
