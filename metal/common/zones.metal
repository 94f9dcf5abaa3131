// Stages all of a job's arrays for one zone: inputs are copied in, and results are copied out.
#pragma once
#include "common/kernel.metal"
#include "common/staging.metal"

template <typename K>
struct PoolStagedViews {
  PoolStagedRows<typename K::Source> source;
  PoolStagedRows<typename K::Key> key;
  PoolStagedRows<typename K::Twin> twin;
  PoolStagedRows<typename K::Target> target;
  PoolStagedRows<typename K::Tag> tags;
};

// The copies are complete after the next pool_barrier().
template <typename K>
POOL_FN PoolStagedViews<K> pool_stage_zone(thread const PoolParams& p, PoolBuffers<K> b,
                                           PoolThread t, PoolZone source, PoolZone target) {
  typedef typename K::Target Target;
  typedef typename K::Tag Tag;
  PoolStagedViews<K> v = {};
  v.source = pool_stage_in(t, 0, b.source, pool_source_copy(p, b.source, source));
  if (K::has_key) v.key = pool_stage_in(t, p.key_slot, b.key, pool_source_copy(p, b.key, source));
  if (K::has_twin) {
    v.twin = pool_stage_in(t, p.twin_slot, b.twin, pool_target_copy(p, b.twin, target));
  }
  v.target = pool_stage<Target>(t, p.target_slot, pool_target_copy<Target>(p, b.target, target));
  if (K::has_tags)
    v.tags = pool_stage<Tag>(t, p.tags_slot, pool_target_copy<Tag>(p, b.tags, target));
  return v;
}

// Waits for the whole group's results.
template <typename K>
POOL_FN void pool_unstage_zone(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t,
                              PoolStagedViews<K> v, PoolZone target) {
  typedef typename K::Target Target;
  typedef typename K::Tag Tag;
  pool_barrier();
  pool_stage_out<Target>(t, b.target, v.target.data, pool_target_copy<Target>(p, b.target, target));
  if (K::has_tags)
    pool_stage_out<Tag>(t, b.tags, v.tags.data, pool_target_copy<Tag>(p, b.tags, target));
}
