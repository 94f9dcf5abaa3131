// The orders under which a cell is the best, and the rule for equal cells and NaN.
#pragma once
#include "common/limits.metal"
#include "common/vectors.metal"

template <bool GREATEST>
struct PoolOrder {
  template <typename E>
  static POOL_FN E worst(E like) { return GREATEST ? pool_lowest(like) : pool_highest(like); }
  template <typename E>
  static POOL_FN bool beats(E a, E b) { return GREATEST ? a > b : a < b; }
  template <typename E, int N>
  static POOL_FN pool_vec<E, N> best(pool_vec<E, N> a, pool_vec<E, N> b) {
    return GREATEST ? pool_max(a, b) : pool_min(a, b);
  }
  static POOL_FN float best(float a, float b) {
    return pool_get(best(pool_splat<1>(a), pool_splat<1>(b)), 0);
  }

  // The first of equal cells wins, and the last NaN.
  template <typename E>
  static POOL_FN bool displaces(E later, E earlier) {
    return beats(later, earlier) | pool_is_nan(float(later));
  }
};

typedef PoolOrder<true> PoolGreatest;
typedef PoolOrder<false> PoolLeast;
