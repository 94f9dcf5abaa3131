// One tile for each thread, straight from and to device memory.
#pragma once
#include "common/elements.metal"
#include "schedules/windows/tile.metal"

template <typename K>
struct PoolDeviceViews {
  PoolDeviceRows<const typename K::Source> source;
  PoolDeviceRows<const typename K::Key> key;
  PoolDeviceRows<const typename K::Twin> twin;
  PoolDeviceRows<typename K::Target> target;
  PoolDeviceRows<typename K::Tag> tags;
};

// pool_tile comes from tile_forward.metal or tile_backward.metal.
template <typename K>
POOL_FN void pool_tiles(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  if (pool_is_wary()) return pool_elements(p, b, t);
  const PoolPlace tile = pool_place<K::lanes>(p, pool_thread_item(t));
  if (tile.sample >= p.samples) return;
  const PoolDeviceViews<K> views = {pool_device_rows(b.source, p.w.source, p.channels),
                                    pool_device_rows(b.key, p.w.source, p.channels),
                                    pool_device_rows(b.twin, p.w.target, p.channels),
                                    pool_device_rows(b.target, p.w.target, p.channels),
                                    pool_device_rows(b.tags, p.w.target, p.channels)};
  pool_tile(typename K::Direction(), p, b, views, tile);
}
