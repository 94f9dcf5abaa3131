// The plain backward pass: each cell of the input gathers from the windows that hold it. With no
// atomics and a fixed order, the result repeats bit for bit.

template <bool WIDE, typename E>
POOL_FN pool_vec<E, POOL_LANES> pool_lanes_at(const device E* from) {
  return WIDE ? pool_load<POOL_LANES>(from) : pool_splat<POOL_LANES>(*from);
}

// Unless WIDE, only the first lane means anything.
template <bool WIDE>
POOL_FN PoolSums pool_gather_cell(thread const PoolParams& p, PoolBuffers b, PoolPlace at,
                                  PoolCell cell) {
  const PoolRange depth = pool_windows(p.d, at.d), rows = pool_windows(p.h, at.h),
                  columns = pool_windows(p.w, at.w);
  PoolSums sums = pool_splat<POOL_LANES>(0.0f);
  PoolPlace o = at;
  for (o.d = depth.begin; o.d < depth.end; o.d++) {
    if (pool_steps_over(p.d, o.d, at.d)) continue;
    POOL_ROLLED
    for (o.h = rows.begin; o.h < rows.end; o.h++) {
      if (pool_steps_over(p.h, o.h, at.h)) continue;
      POOL_ROLLED
      for (o.w = columns.begin; o.w < columns.end; o.w++) {
        if (pool_steps_over(p.w, o.w, at.w)) continue;
        const POOL_OFFSET offset = pool_source_offset(p, o);
        PoolWindow window;
        window.gradient =
            pool_window_gradient(p, pool_lanes_at<WIDE>(b.source + offset), o.d, o.h, o.w);
#if POOL_KEYED
        window.key = pool_lanes_at<WIDE>(b.key + offset);
#endif
        pool_receive(sums, window, cell);
      }
    }
  }
  return sums;
}

// One element of the target. Wider variants fall back on this when their source is misaligned.
POOL_FN void pool_element(thread const PoolParams& p, PoolBuffers b, PoolPlace at) {
  const POOL_OFFSET offset = pool_target_offset(p, at);
#if POOL_OP == POOL_SPLIT_GRAD
  const PoolCell cell = {pool_splat<POOL_LANES>(b.cells[offset])};
#else
  const PoolCell cell = pool_cell(p, b, at);
#endif
  b.target[offset] = POOL_TARGET(pool_get(pool_gather_cell<false>(p, b, at, cell), 0));
}
