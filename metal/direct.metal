// The direct variant: one thread per output. Every stride is explicit, so it serves both layouts
// and any view.

POOL_FN PoolState<1> pool_direct_window(thread const PoolParams& p, PoolBuffers b, PoolPlace at) {
  POOL_ITEM outer = at.sample;
  const int inner = pool_take_digit(outer, p.by_inner);
  const pool_long plane =
      outer * p.stride_outer + inner * p.stride_inner + at.channel * p.stride_channel;
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h),
                  columns = pool_taps(p.w, at.w);
  PoolState<1> s = pool_start<1>();
  for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
    for (int h = rows.begin; h < rows.end; h += p.h.dilation) {
      const pool_long row = plane + d * p.stride_d + h * p.stride_h;
      // Row by row, so that a long sum loses less to rounding.
      PoolState<1> line = pool_start<1>();
      for (int w = columns.begin; w < columns.end; w += p.w.dilation) {
        const pool_vec<POOL_SOURCE, 1> cell = pool_load<1>(b.source + (row + w * p.stride_w));
        line = pool_combine(line, pool_lift(cell, pool_position(p, d, h, w), 0, true));
      }
      s = pool_combine(s, line);
    }
  }
  return s;
}

// One element of the target. Wider variants fall back on this when their source is misaligned.
POOL_FN void pool_element(thread const PoolParams& p, PoolBuffers b, PoolPlace at) {
  pool_store_window(p, b, pool_target_offset(p, at), pool_direct_window(p, b, at), at);
}

POOL_FN void pool_direct(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  const PoolPlace at = pool_place(p, pool_thread_item(t));
  if (at.sample < p.samples) pool_element(p, b, at);
}
