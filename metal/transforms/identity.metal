// The load and the store that change nothing, and the shape of all others.
//
// A transform sees N adjacent channels of one cell, always at a site inside the array. Its data
// members are its operands, which the launcher assigns.
#pragma once
#include "common/places.metal"
#include "common/vectors.metal"

template <typename E>
struct PoolIdentity {
  typedef E Value;  // what `apply` returns
  POOL_CONSTANT bool identity = true;

  // As a load: from the source's cells to the reducer's values.
  template <int N>
  static POOL_FN pool_vec<E, N> apply(PoolIdentity, PoolSite, pool_vec<E, N> cells) { return cells; }

  // As a store: from the reducer's results to values that are then rounded to the target's type.
  template <typename Result, typename Twin, int N>
  static POOL_FN pool_vec<Result, N> apply(PoolIdentity, PoolSite, pool_vec<Result, N> results,
                                           pool_vec<Twin, N>) {
    return results;
  }
};

// Writes results through a store that has no twin. If ALONG, their lanes are cells of a row.
template <bool ALONG, typename Store, typename Target, typename Result, int N>
POOL_FN void pool_store_through(Store store, PoolSite site, device Target* to,
                                pool_vec<Result, N> results) {
  constexpr int LANES = ALONG && !Store::identity ? 1 : N;
  pool_vec<Target, N> values;
  POOL_UNROLL
  for (int i = 0; i < N; i += LANES, site.at.w++) {
    const pool_vec<Result, LANES> part = pool_part<LANES>(results, i);
    const auto rounded = pool_convert(Store::apply(store, site, part, part), Target());
    pool_set_part(values, i, rounded);
  }
  pool_store(to, values);
}
