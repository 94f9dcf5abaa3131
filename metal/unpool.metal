// Max unpooling: one thread per value, which it writes at its index in a zeroed plane.

// Only overlapping windows can name the same cell. The last of them writes it, so that the result
// does not depend on the order of threads.
POOL_FN bool pool_repeated_later(thread const PoolParams& p, PoolBuffers b, PoolPlace at,
                                 POOL_KEY index) {
  const int near_d = (p.d.taps - 1) / p.d.stride, near_h = (p.h.taps - 1) / p.h.stride,
            near_w = (p.w.taps - 1) / p.w.stride;
  const PoolRange rows = {pool_clamp(at.h - near_h, 0, at.h), pool_lesser(at.h + near_h + 1, p.h.out)};
  const PoolRange columns = {pool_clamp(at.w - near_w, 0, at.w),
                             pool_lesser(at.w + near_w + 1, p.w.out)};
  PoolPlace o = at;
  for (; o.d < pool_lesser(at.d + near_d + 1, p.d.out); o.d++) {
    for (o.h = o.d == at.d ? at.h : rows.begin; o.h < rows.end; o.h++) {
      const bool own_row = o.d == at.d && o.h == at.h;
      for (o.w = own_row ? at.w + 1 : columns.begin; o.w < columns.end; o.w++) {
        if (b.key[pool_source_offset(p, o)] == index) return true;
      }
    }
  }
  return false;
}

POOL_FN void pool_unpool(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  const POOL_ITEM item = pool_thread_item(t);
  const PoolPlace at = pool_place(p, item);
  if (at.sample >= p.samples) return;
  const POOL_KEY index = b.key[item];
  const POOL_POSITION plane = pool_position(p, p.d.size, 0, 0);
  if (index < 0 || index >= plane || pool_repeated_later(p, b, at, index)) return;
  b.target[(POOL_OFFSET(at.sample) * plane + index) * p.channels + at.channel] = b.source[item];
}
