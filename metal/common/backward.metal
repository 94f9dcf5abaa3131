// Runs a backward reducer over N lanes at once. It adds up, for one cell of the full array, what
// the windows that hold the cell hand to it:
//
//   struct Reducer {
//     typedef ... Share;   // what one window has to hand out
//     typedef ... Result;  // a cell's running total
//     POOL_CONSTANT bool uniform;  // every cell of a window gets the same, and totals simply add
//     static Value neutral();      // a source value that, with no_key(), hands out nothing
//     static Key no_key();
//     static Share share(Reducer self, thread const PoolParams& p, PoolPlace window, Value, Key);
//     static Result receive(Result total, Share share, PoolCell cell, Twin twin);
//     static Result finish(Result total, Twin twin);
//   };
//
// If a window's key names the only cell that gets anything, `by_position` says how it names it.
#pragma once
#include "common/kernel.metal"

// A cell as one window sees it.
struct PoolCell {
  pool_index tap, position;
};

POOL_FN PoolCell pool_cell_of(thread const PoolParams& p, PoolPlace window, PoolPlace at) {
  const PoolPlace corner = pool_corner(p, window);
  return PoolCell{pool_tap(p, at.d - corner.d, at.h - corner.h, at.w - corner.w),
                  pool_position(p, at.d, at.h, at.w)};
}

// The cell that a window's key names, if the reducer R has such keys.
template <typename R>
POOL_FN PoolPlace pool_named_cell(thread const PoolParams& p, PoolPlace window, pool_index key) {
  return R::by_position ? pool_positioned(p, window, key) : pool_tapped(p, window, key);
}

template <typename K, int N>
using PoolShares = pool_vec<typename K::Reducer::Share, N>;

template <typename K, int N>
using PoolTotals = pool_vec<typename K::Reducer::Result, N>;

template <int N, typename K>
POOL_FN PoolTotals<K, N> pool_no_totals(PoolBuffers<K>) {
  return pool_splat<N>(typename K::Reducer::Result(0.0f));
}

template <typename K, int N>
POOL_FN PoolShares<K, N> pool_shares(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace window,
                                     pool_vec<typename K::Source, N> cells,
                                     pool_vec<typename K::Key, N> keys, bool real) {
  const pool_vec<typename K::Load::Value, N> values = pool_loaded(p, b, window, cells, real);
  PoolShares<K, N> shares;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    pool_set(shares, i,
             K::Reducer::share(b.reducer, p, window, pool_get(values, i), pool_get(keys, i)));
  }
  return shares;
}

template <int N, typename K>
POOL_FN PoolShares<K, N> pool_read_shares(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace window,
                                          const device typename K::Source* source,
                                          const device typename K::Key* key, pool_index offset) {
  pool_vec<typename K::Key, N> keys = pool_splat<N>(typename K::Key(K::Reducer::no_key()));
  if (K::has_key) keys = pool_load<N>(key + offset);
  return pool_shares(p, b, window, pool_load<N>(source + offset), keys, true);
}

template <typename K, int N>
POOL_FN PoolTotals<K, N> pool_receive(PoolBuffers<K>, PoolTotals<K, N> totals,
                                      PoolShares<K, N> shares, PoolCell cell,
                                      pool_vec<typename K::Twin, N> twin) {
  PoolTotals<K, N> more;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    pool_set(more, i,
             K::Reducer::receive(pool_get(totals, i), pool_get(shares, i), cell, pool_get(twin, i)));
  }
  return more;
}

template <typename K, int N>
POOL_FN pool_vec<typename K::Store::Value, N> pool_settle(thread const PoolParams& p,
                                                          PoolBuffers<K> b, PoolPlace at,
                                                          PoolTotals<K, N> totals,
                                                          pool_vec<typename K::Twin, N> twin) {
  PoolTotals<K, N> results;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    pool_set(results, i, K::Reducer::finish(pool_get(totals, i), pool_get(twin, i)));
  }
  return pool_stored(p, b, at, results, twin);
}
