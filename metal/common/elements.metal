// Covers the whole target one element at a time, with whatever grid was launched. It is the wary
// form of schedules whose own would be slow to compile, and would raise their count of registers.
#pragma once
#include "common/kernel.metal"

// pool_element comes from schedules/windows/direct.metal or schedules/windows/gather.metal.
template <typename K>
POOL_FN void pool_elements(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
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
}
