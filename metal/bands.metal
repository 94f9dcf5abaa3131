// The gradient of an adaptive average. A thread takes one column of the band of rows that starts
// with a window and stops before the next. Only the first row can be shared with another window,
// so every other row gets the same value, which is gathered once.

POOL_FN void pool_bands(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  if (pool_handled_misaligned<POOL_LANES>(p, b, t)) return;
  PoolPlace at = pool_place(p, pool_thread_item(t));
  if (at.sample >= p.samples) return;
  const int first = pool_taps(p.h, at.h).begin;
  const int end = at.h + 1 < p.h.out ? pool_taps(p.h, at.h + 1).begin : p.h.size;
  const POOL_OFFSET pitch = POOL_OFFSET(p.w.size) * p.channels;
  POOL_ROLLED
  for (at.h = first; at.h < pool_lesser(first + 2, end); at.h++) {
    const PoolSums sums = pool_gather_cell<true>(p, b, at, pool_cell(p, b, at));
    const pool_vec<POOL_TARGET, POOL_LANES> value = pool_round<POOL_TARGET>(sums);
    const POOL_OFFSET offset = pool_target_offset(p, at);
    const int rows = at.h == first ? 1 : end - at.h;
    for (int row = 0; row < rows; row++) pool_store(b.target + (offset + row * pitch), value);
  }
}
