// One thread per output. Every stride is explicit, so it serves both layouts and any view.
#pragma once
#include "common/forward.metal"

template <typename K>
POOL_FN void pool_element(PoolForward, thread const PoolParams& p, PoolBuffers<K> b, PoolPlace at) {
  pool_index outer = at.sample;
  const int inner = pool_take_digit(outer, p.by_inner);
  const pool_long plane =
      outer * p.stride_outer + inner * p.stride_inner + at.channel * p.stride_channel;
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h),
                  columns = pool_taps(p.w, at.w);
  const PoolPlace corner = pool_corner(p, at);
  PoolStates<K, 1> s = pool_start<1>(b.reducer);
  for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
    for (int h = rows.begin; h < rows.end; h += p.h.dilation) {
      const pool_long row = plane + d * p.stride_d + h * p.stride_h;
      // Row by row, so that a long sum loses less to rounding.
      PoolStates<K, 1> line = pool_start<1>(b.reducer);
      for (int w = columns.begin; w < columns.end; w += p.w.dilation) {
        const auto cell = pool_load<1>(b.source + (row + w * p.stride_w));
        const pool_index tap = pool_tap(p, d - corner.d, h - corner.h, w - corner.w);
        line = pool_combine(b.reducer, line,
                            pool_lift(p, b, pool_moved(at, d, h, w), cell, tap, true));
      }
      s = pool_combine(b.reducer, s, line);
    }
  }
  pool_store_window(p, b, at, s);
}

template <typename K>
POOL_FN void pool_direct(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  const PoolPlace at = pool_place<1>(p, pool_thread_item(t));
  if (at.sample < p.samples) pool_element(PoolForward(), p, b, at);
}
