// The order in which the least cell wins.
#pragma once
#include "reducers/extreme.metal"

struct PoolLeast {
  template <typename E>
  static POOL_FN E worst(E like) { return pool_highest(like); }
  template <typename E>
  static POOL_FN bool beats(E a, E b) { return a < b; }
  template <typename E, int N>
  static POOL_FN pool_vec<E, N> best(pool_vec<E, N> a, pool_vec<E, N> b) { return pool_min(a, b); }
};
