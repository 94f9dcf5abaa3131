// Covers the whole target one element at a time, with whatever grid was launched. It runs when a
// slice starts between vector boundaries on a GPU that cannot load from there.
#pragma once
#include "common/kernel.metal"

// pool_element comes from schedules/direct.metal or schedules/gather.metal.
template <int READ, int WRITE, typename K>
POOL_FN bool pool_handled_misaligned(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  const int skew = pool_misalignment<READ>(b.source) |
                   (K::has_key ? pool_misalignment<READ>(b.key) : 0) |
                   (K::has_twin ? pool_misalignment<WRITE>(b.twin) : 0);
  if (skew == 0 && K::Load::aligned(b.load) && K::Store::aligned(b.store)) return false;
  const pool_index elements = pool_target_elements(p), threads = t.groups * t.group_size;
  POOL_ROLLED
  for (pool_long element = pool_thread_item(t); element < elements; element += threads) {
    pool_index rest = pool_index(element);
    PoolPlace at;
    at.channel = int(rest % p.channels), rest /= p.channels;
    at.w = int(rest % p.w.target), rest /= p.w.target;
    at.h = int(rest % p.h.target), rest /= p.h.target;
    at.d = int(rest % p.d.target), rest /= p.d.target;
    at.sample = rest;
    pool_element(typename K::Direction(), p, b, at);
  }
  return true;
}
