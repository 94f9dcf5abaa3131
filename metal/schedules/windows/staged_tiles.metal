// A threadgroup copies in the source under its zone of tiles, computes them, and copies them out.
#pragma once
#include "common/zones.metal"
#include "schedules/windows/tile.metal"

template <typename Axis>
POOL_FN PoolRange pool_tiled_cells(PoolRange tiles, int size) {
  return pool_clipped(tiles.begin * Axis::tile, tiles.end * Axis::tile, size);
}

// pool_tile comes from tile_forward.metal or tile_backward.metal.
template <typename K>
POOL_FN void pool_staged_tiles(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  typedef typename K::Down Down;
  typedef typename K::Across Across;
  const typename K::Direction direction = {};
  const PoolZone tiles = pool_group_zone(p, t.group);
  if (tiles.samples.begin == p.samples) return;
  const PoolZone target = {tiles.samples,
                          pool_clipped(tiles.d.begin * p.tile_depth, tiles.d.end * p.tile_depth, p.d.target),
                          pool_tiled_cells<Down>(tiles.h, p.h.target),
                          pool_tiled_cells<Across>(tiles.w, p.w.target)};
  const PoolZone source = {tiles.samples, pool_reach(direction, p.d, target.d),
                          pool_patch_cells<Down>(tiles.h, p.shift_h, p.h.source),
                          pool_patch_cells<Across>(tiles.w, p.shift_w, p.w.source)};
  const PoolStagedViews<K> views = pool_stage_zone(p, b, t, source, target);
  pool_barrier();

  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    const PoolPlace tile = pool_place_in_zone(p, tiles, item);
    if (tile.sample >= tiles.samples.end) break;
    const PoolPlace first = pool_tile_cell<K>(tile, 0, 0);
    if (first.d * p.tile_depth < p.d.target && first.h < p.h.target && first.w < p.w.target) {
      pool_tile(direction, p, b, views, tile);
    }
  }
  pool_unstage_zone(p, b, t, views, target);
}
