// The plain backward pass: each cell of the input gathers from the windows that hold it. With no
// atomics and a fixed order, the result repeats bit for bit.
#pragma once
#include "common/backward.metal"
#include "common/elements.metal"

template <int N, typename K>
POOL_FN pool_vec<typename K::Store::Value, N> pool_gather_cell(thread const PoolParams& p,
                                                               PoolBuffers<K> b, PoolPlace at) {
  const PoolRange depth = pool_windows(p.d, at.d), rows = pool_windows(p.h, at.h),
                  columns = pool_windows(p.w, at.w);
  const pool_vec<typename K::Twin, N> twin = pool_twin<N>(b, pool_target_offset(p, at));
  PoolTotals<K, N> totals = pool_no_totals<N>(b);
  PoolPlace o = at;
  for (o.d = depth.begin; o.d < depth.end; o.d++) {
    if (pool_steps_over(p.d, o.d, at.d)) continue;
    POOL_ROLLED
    for (o.h = rows.begin; o.h < rows.end; o.h++) {
      if (pool_steps_over(p.h, o.h, at.h)) continue;
      POOL_ROLLED
      for (o.w = columns.begin; o.w < columns.end; o.w++) {
        if (pool_steps_over(p.w, o.w, at.w)) continue;
        const PoolShares<K, N> shares =
            pool_read_shares<N>(p, b, o, b.source, b.key, pool_source_offset(p, o));
        totals = pool_receive(b, totals, shares, pool_cell_of(p, o, at), twin);
      }
    }
  }
  return pool_settle(p, b, at, totals, twin);
}

template <typename K>
POOL_FN void pool_element(PoolBackward, thread const PoolParams& p, PoolBuffers<K> b,
                          PoolPlace at) {
  pool_store(b.target + pool_target_offset(p, at),
             pool_convert(pool_gather_cell<1>(p, b, at), typename K::Target()));
}

// A thread takes K::items neighbouring items of K::lanes channels each, so that it stores a whole
// vector in either layout.
template <typename K>
POOL_FN void pool_gather_items(thread const PoolParams& p, PoolBuffers<K> b, pool_index first) {
  constexpr int WIDTH = K::items * K::lanes;
  const pool_index offset = first * K::lanes, left = pool_target_elements(p) - offset;
  if (left <= 0) return;
  pool_vec<typename K::Store::Value, WIDTH> values;
  POOL_UNROLL
  for (int i = 0; i < K::items; i++) {
    const PoolPlace at = pool_place<K::lanes>(p, i * K::lanes < left ? first + i : first);
    pool_set_part(values, i * K::lanes, pool_gather_cell<K::lanes>(p, b, at));
  }
  const pool_vec<typename K::Target, WIDTH> result = pool_convert(values, typename K::Target());
  if (left >= WIDTH) {
    pool_store(b.target + offset, result);
  } else {
    POOL_UNROLL
    for (int i = 0; i < WIDTH; i++) {
      if (i < left) b.target[offset + i] = pool_get(result, i);
    }
  }
}

template <typename K>
POOL_FN void pool_gather(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  if (pool_is_wary()) return pool_elements(p, b, t);
  // A single store is too little work to pay for starting a thread.
  POOL_ROLLED
  for (int turn = 0; turn < K::turns; turn++) {
    pool_gather_items(p, b, ((t.group * K::turns + turn) * t.group_size + t.index) * K::items);
  }
}
