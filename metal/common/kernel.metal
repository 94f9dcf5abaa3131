// What every window schedule shares: its buffers, and the load and store at the two ends.
//
// A schedule is a template over K, a struct that names the kernel's Load, Reducer and Store, the
// types of its arrays and the sizes that are fixed at compile time.
#pragma once
#include "geometry/windows.metal"
#include "transforms/identity.metal"

// An array that the job lacks stays null, and K::has_key, has_twin or has_tags says so.
template <typename K>
struct PoolBuffers {
  const device typename K::Source* source;
  const device typename K::Key* key;    // an input shaped like the source
  const device typename K::Twin* twin;  // an input shaped like the target
  device typename K::Target* target;
  device typename K::Tag* tags;  // a result shaped like the target
  device uint8_t* partial;       // unfinished states, for a later launch
  const device uint8_t* parts;   // unfinished states, from an earlier one
  typename K::Load load;
  typename K::Reducer reducer;
  typename K::Store store;
};

// The load transform. A cell that is not `real` gives the reducer's neutral value instead.
// The identity needs no test, since such a cell was read as pool_padding().
template <typename K, int N>
POOL_FN pool_vec<typename K::Load::Value, N> pool_loaded(thread const PoolParams& p,
                                                         PoolBuffers<K> b, PoolPlace at,
                                                         pool_vec<typename K::Source, N> cells,
                                                         bool real) {
  if (K::Load::identity) return K::Load::apply(b.load, pool_source_site(p, at), cells);
  // Reading operands at the nearest cell keeps branches, which would stall loads, out of the way.
  const PoolPlace nearest =
      pool_moved(at, at.d, pool_clamp(at.h, 0, p.h.source - 1), pool_clamp(at.w, 0, p.w.source - 1));
  const auto values = K::Load::apply(b.load, pool_source_site(p, nearest), cells);
  if (real) return values;
  return pool_splat<N>(typename K::Load::Value(K::Reducer::neutral()));
}

// What a cell outside the source is read as.
template <typename K>
POOL_FN typename K::Source pool_padding(PoolBuffers<K>) {
  typedef typename K::Source Source;
  return K::Load::identity ? Source(K::Reducer::neutral()) : Source(0.0f);
}

template <int N, typename K>
POOL_FN pool_vec<typename K::Twin, N> pool_twin(PoolBuffers<K> b, pool_index offset) {
  return K::has_twin ? pool_load<N>(b.twin + offset) : pool_splat<N>(typename K::Twin(0.0f));
}

// The store transform, for a place that may hang over the target's edge.
template <typename K, int N>
POOL_FN pool_vec<typename K::Store::Value, N> pool_stored(
    thread const PoolParams& p, PoolBuffers<K> b, PoolPlace at,
    pool_vec<typename K::Reducer::Result, N> results, pool_vec<typename K::Twin, N> twin) {
  if (K::Store::identity || (at.h < p.h.target && at.w < p.w.target)) {
    const PoolSite site = {at, p.d.target, p.h.target, p.w.target, p.channels};
    return K::Store::apply(b.store, site, results, twin);
  }
  return pool_splat<N>(typename K::Store::Value(0.0f));
}
