// Max unpooling, and its gradient.
//
// An index nearly always lies in its value's own window. It is then turned into a tap, and every
// cell gathers from the windows that hold it, so each is written once. One index that strays
// further sends the whole job down a slower path that scatters.
#pragma once
#include "common/limits.metal"
#include "reducers/routing.metal"

// Indices count through one plane or, if WHOLE, through all the planes of a channels-first array.
template <bool WHOLE>
struct PoolIndexing {
  static POOL_FN pool_index plane(thread const PoolParams& p) { return pool_position(p, p.d.size, 0, 0); }
  static POOL_FN pool_index range(thread const PoolParams& p) { return plane(p) * (WHOLE ? p.samples : 1); }
  template <typename Key>
  static POOL_FN bool valid(thread const PoolParams& p, Key index) { return index >= 0 && index < range(p); }
  template <typename Key>
  static POOL_FN pool_index offset(thread const PoolParams& p, PoolPlace at, Key index) {
    return ((WHOLE ? 0 : at.sample * plane(p)) + pool_index(index)) * p.channels + at.channel;
  }
};

// From an index to a tap. The highest tap marks a stray, and the next an index that is dropped.
template <typename Tap, bool WHOLE>
struct PoolLocate {
  template <typename Key>
  static POOL_FN Tap at(PoolLocate, thread const PoolParams& p, PoolPlace window, Key index) {
    typedef PoolIndexing<WHOLE> Indexing;
    const Tap stray = pool_highest(Tap());
    if (!Indexing::valid(p, index)) return Tap(stray - 1);
    const pool_index position = pool_index(index) - (WHOLE ? window.sample * Indexing::plane(p) : 0);
    if (WHOLE && (position < 0 || position >= Indexing::plane(p))) return stray;
    const PoolPlace corner = pool_corner(p, window), cell = pool_positioned(p, window, position);
    const int d = cell.d - corner.d, h = cell.h - corner.h, w = cell.w - corner.w;
    const bool inside = pool_within(d, p.d.by_span.value) & pool_within(h, p.h.by_span.value) &
                        pool_within(w, p.w.by_span.value);
    return inside ? Tap(pool_tap(p, d, h, w)) : stray;
  }
};

// Windows are gathered in row-major order, so of repeated indices the last wins.
template <typename E, typename Tap, typename Index, bool WHOLE>
struct PoolPlaceValues {
  struct Share {
    E value;
    Tap tap;
  };
  typedef E Result;
  POOL_CONSTANT bool uniform = false;
  POOL_CONSTANT bool by_position = false;
  const device Index* indices;
  const device Tap* highest_tap;
  static POOL_FN E neutral() { return E(0.0f); }
  static POOL_FN Tap no_key() { return pool_highest(Tap()); }
  static POOL_FN Share share(PoolPlaceValues, thread const PoolParams&, PoolPlace, E value, Tap tap) {
    return Share{value, tap};
  }
  template <typename Twin>
  static POOL_FN E receive(E before, Share share, PoolCell cell, Twin) {
    return pool_is_named<Tap, false>(share.tap, cell) ? share.value : before;
  }
  template <typename Twin>
  static POOL_FN E finish(E value, Twin) { return value; }
};

// Runs in place of the schedule if any index strays. A group takes a whole range of indices, and
// writes its values in order, a groupful at a time.
template <bool WHOLE, typename K>
POOL_FN bool pool_scattered_strays(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  typedef PoolIndexing<WHOLE> Indexing;
  if (*b.reducer.highest_tap != K::Reducer::no_key()) return false;
  const pool_index cells = Indexing::range(p) * p.channels;
  const pool_index values = pool_source_row(p, WHOLE ? p.samples : 1, 0, 0) * p.w.out * p.channels;
  POOL_ROLLED
  for (pool_index sample = t.group; sample < (WHOLE ? 1 : p.samples); sample += t.groups) {
    for (pool_index i = t.index; i < cells; i += t.group_size) {
      b.target[sample * cells + i] = K::Reducer::neutral();
    }
    const auto indices = b.reducer.indices + sample * values;
    POOL_ROLLED
    for (pool_index first = 0; first < values; first += t.group_size) {
      pool_device_barrier();
      const pool_index mine = first + t.index, end = pool_lesser(first + t.group_size, values);
      bool last = mine < end && Indexing::valid(p, indices[mine]);
      POOL_ROLLED
      for (pool_index later = mine + p.channels; last && later < end; later += p.channels) {
        last = indices[later] != indices[mine];
      }
      const PoolPlace at = {sample, 0, 0, 0, int(mine % p.channels)};
      if (last) b.target[Indexing::offset(p, at, indices[mine])] = b.source[sample * values + mine];
    }
  }
  return true;
}
