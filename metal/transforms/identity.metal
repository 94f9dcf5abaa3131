// The load and the store that change nothing, and the shape of all others.
//
// A transform sees N adjacent channels of one cell, always at a place inside the array. Its data
// members are its operands, which the launcher assigns.
#pragma once
#include "common/geometry.metal"

template <typename E>
struct PoolIdentity {
  typedef E Value;  // what `apply` returns
  POOL_CONSTANT bool identity = true;

  // As a load: from the source's cells to the reducer's values.
  template <int N>
  static POOL_FN pool_vec<E, N> apply(PoolIdentity, thread const PoolParams&, PoolPlace,
                                      pool_vec<E, N> cells) {
    return cells;
  }

  // As a store: from the reducer's results to values that are then rounded to the target's type.
  template <typename Twin, int N>
  static POOL_FN pool_vec<E, N> apply(PoolIdentity, thread const PoolParams&, PoolPlace,
                                      pool_vec<E, N> results, pool_vec<Twin, N>) {
    return results;
  }
};
