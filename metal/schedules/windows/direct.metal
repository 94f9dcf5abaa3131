// One thread per output. Every stride is explicit, so it serves both layouts and any view.
#pragma once
#include "common/forward.metal"

template <typename Offset, typename K>
POOL_FN void pool_strided_window(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace at) {
  pool_index outer = at.sample;
  const int inner = pool_take_digit(outer, p.by_inner);
  const Offset plane = outer * Offset(p.stride_outer) + inner * Offset(p.stride_inner) +
                       at.channel * Offset(p.stride_channel);
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h),
                  columns = pool_taps(p.w, at.w);
  const PoolPlace corner = pool_corner(p, at);
  PoolStates<K, 1> s = pool_start<1>(b.reducer);
  for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
    for (int h = rows.begin; h < rows.end; h += p.h.dilation) {
      const Offset row = plane + d * Offset(p.stride_d) + h * Offset(p.stride_h);
      // Row by row, so that a long sum loses less to rounding.
      PoolStates<K, 1> line = pool_start<1>(b.reducer);
      for (int w = columns.begin; w < columns.end; w += p.w.dilation) {
        const auto cell = pool_load<1>(b.source + (row + w * Offset(p.stride_w)));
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
POOL_FN void pool_element(PoolForward, thread const PoolParams& p, PoolBuffers<K> b, PoolPlace at) {
  pool_strided_window<pool_index>(p, b, at);
}

POOL_FN pool_long pool_extent(int size, pool_long stride) {
  return (size - 1) * (stride < 0 ? -stride : stride);
}

// A small view of a huge array needs 64-bit offsets, and only the kernel sees its strides.
POOL_FN bool pool_is_far_view(thread const PoolParams& p) {
#if defined(POOL_VIEW_STRIDES) && !defined(POOL_WIDE_INDEX)
  return pool_extent(pool_quotient(p.samples, p.by_inner), p.stride_outer) +
             pool_extent(p.by_inner.value, p.stride_inner) + pool_extent(p.d.size, p.stride_d) +
             pool_extent(p.h.size, p.stride_h) + pool_extent(p.w.size, p.stride_w) +
             pool_extent(p.channels, p.stride_channel) > 0x7fffffff;
#else
  return false;
#endif
}

template <typename K>
POOL_FN void pool_direct(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  const PoolPlace at = pool_place<1>(p, pool_thread_item(t));
  if (at.sample >= p.samples) return;
  if (pool_is_far_view(p)) {
    pool_strided_window<pool_long>(p, b, at);
  } else {
    pool_strided_window<pool_index>(p, b, at);
  }
}
