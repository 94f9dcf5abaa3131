// The order in which the greatest cell wins.
#pragma once
#include "reducers/extreme.metal"

struct PoolGreatest {
  template <typename E>
  static POOL_FN E worst(E like) { return pool_lowest(like); }
  template <typename E>
  static POOL_FN bool beats(E a, E b) { return a > b; }
  template <typename E, int N>
  static POOL_FN pool_vec<E, N> best(pool_vec<E, N> a, pool_vec<E, N> b) { return pool_max(a, b); }
};
