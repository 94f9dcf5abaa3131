// Runs pool_tile over the grid, forward or backward.

#if POOL_STAGED
// A threadgroup copies in the source under its box of tiles, computes them, and copies them out.
POOL_FN void pool_tiles(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  const PoolBox tiles = pool_group_box(p, t.group);
  if (tiles.samples.begin == p.samples) return;
  const int depth = pool_target_size(p.d), height = pool_target_size(p.h),
            width = pool_target_size(p.w);
  const PoolBox target = {
      tiles.samples, pool_clipped(tiles.d.begin, tiles.d.end, depth),
      pool_clipped(tiles.h.begin * POOL_TILE_H, tiles.h.end * POOL_TILE_H, height),
      pool_clipped(tiles.w.begin * POOL_TILE_W, tiles.w.end * POOL_TILE_W, width)};
  const PoolBox source = {
      tiles.samples, pool_reach(p.d, target.d),
      pool_clipped(tiles.h.begin * POOL_STEP_H - p.shift_h,
                   (tiles.h.end - 1) * POOL_STEP_H - p.shift_h + POOL_SPAN_H, pool_source_size(p.h)),
      pool_clipped(tiles.w.begin * POOL_STEP_W - p.shift_w,
                   (tiles.w.end - 1) * POOL_STEP_W - p.shift_w + POOL_SPAN_W, pool_source_size(p.w))};

  PoolViews v;
  threadgroup POOL_SOURCE* staged_source = (threadgroup POOL_SOURCE*)t.memory;
  v.source = staged_source;
  v.source_rows = pool_stage_in(staged_source, b.source, pool_source_runs(p, b.source, source), t);
#if POOL_HAS_KEY
  threadgroup POOL_KEY* staged_key = (threadgroup POOL_KEY*)(t.memory + p.key_offset);
  v.key = staged_key;
  v.key_rows = pool_stage_in(staged_key, b.key, pool_source_runs(p, b.key, source), t);
#endif
#if POOL_HAS_TARGET
  const PoolRuns target_runs =
      pool_runs<POOL_TARGET>(p, b.target, target, depth, height, width, p.target_pitch);
  v.target = (threadgroup POOL_TARGET*)(t.memory + p.target_offset);
  v.target_rows = target_runs.rows;
#endif
#if POOL_HAS_TAGS
  const PoolRuns tags_runs =
      pool_runs<POOL_TAG>(p, b.tags, target, depth, height, width, p.target_pitch);
  v.tags = (threadgroup POOL_TAG*)(t.memory + p.tags_offset);
  v.tags_rows = tags_runs.rows;
#endif
  pool_barrier();

  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    const PoolPlace at = pool_place_in_box(p, tiles, item);
    if (at.sample >= tiles.samples.end) break;
    if (at.d < depth && at.h * POOL_TILE_H < height && at.w * POOL_TILE_W < width) {
      pool_tile(p, b, v, at);
    }
  }

  pool_barrier();
#if POOL_HAS_TARGET
  pool_stage_out<POOL_TARGET>(b.target, v.target, target_runs, t);
#endif
#if POOL_HAS_TAGS
  pool_stage_out<POOL_TAG>(b.tags, v.tags, tags_runs, t);
#endif
}
#else
POOL_FN void pool_tiles(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  if (pool_handled_misaligned<POOL_READ_WIDTH>(p, b, t)) return;
  const PoolPlace at = pool_place(p, pool_thread_item(t));
  if (at.sample < p.samples) pool_tile(p, b, pool_device_views(p, b), at);
}
#endif
