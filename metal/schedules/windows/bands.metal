// A uniform gradient over adaptive windows. A thread takes one column of the band of rows that
// starts with a window and stops before the next. Only the first row can be shared with another
// window, so every other row gets the same value, which is gathered once.
#pragma once
#include "schedules/windows/gather.metal"

template <typename K>
POOL_FN void pool_bands(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  if (pool_is_wary()) return pool_elements(p, b, t);
  PoolPlace at = pool_place<K::lanes>(p, pool_thread_item(t));
  if (at.sample >= p.samples) return;
  const int first = pool_taps(p.h, at.h).begin;
  const int end = at.h + 1 < p.h.out ? pool_taps(p.h, at.h + 1).begin : p.h.size;
  const pool_index pitch = pool_index(p.w.size) * p.channels;
  POOL_ROLLED
  for (at.h = first; at.h < pool_lesser(first + 2, end); at.h++) {
    const auto value = pool_convert(pool_gather_cell<K::lanes>(p, b, at), typename K::Target());
    const pool_index offset = pool_target_offset(p, at);
    const int rows = at.h == first ? 1 : end - at.h;
    for (int row = 0; row < rows; row++) pool_store(b.target + (offset + row * pitch), value);
  }
}
