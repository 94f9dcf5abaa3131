// A backward pass in which each window's key names one cell. A group zeroes a zone of the full array
// in threadgroup memory, and each window adds to its one cell there, so a large window costs no
// more than a small one.
//
// Windows take turns by colour. Those of one colour share no cell, so nothing races, and the order
// of every sum is fixed.
#pragma once
#include "common/backward.metal"
#include "common/staging.metal"

template <typename K>
struct PoolScattering {
  PoolZone cells, windows;
  PoolStagedRows<typename K::Source> source;
  PoolStagedRows<typename K::Key> key;
  PoolStagedRows<typename K::Total> totals;
};

template <typename K>
POOL_FN void pool_scatter_window(thread const PoolParams& p, PoolBuffers<K> b,
                                 thread const PoolScattering<K>& s, PoolPlace window) {
  typedef typename K::Reducer R;
  const pool_index row = pool_source_row(p, window.sample, window.d, window.h);
  const pool_index element = pool_index(window.w) * p.channels + window.channel;
  const auto keys = pool_read<1>(s.key, pool_row_index(s.key, row, element));
  const auto values = pool_read<1>(s.source, pool_row_index(s.source, row, element));
  const pool_index key = pool_index(pool_get(keys, 0));
  const pool_index keys_in_all =
      R::by_position ? pool_position(p, p.d.size, 0, 0) : pool_tap(p, p.d.by_span.value, 0, 0);
  if (key < 0 || key >= keys_in_all) return;
  const PoolPlace cell = pool_named_cell<R>(p, window, key);
  if (!(pool_holds(s.cells.d, cell.d) & pool_holds(s.cells.h, cell.h) &
        pool_holds(s.cells.w, cell.w))) {
    return;
  }
  const int index = pool_row_index(s.totals, pool_target_row(p, cell.sample, cell.d, cell.h),
                                   pool_index(cell.w) * p.channels + cell.channel);
  PoolTotals<K, 1> total = pool_no_totals<1>(b);
  if (K::overlapping) total = pool_convert(pool_read<1>(s.totals, index), typename R::Result());
  const PoolCell named = {key, key};
  total = pool_receive(b, total, pool_shares(p, b, window, values, keys, true), named, pool_twin<1>(b, 0));
  pool_write(s.totals, index, pool_convert(total, typename K::Total()));
}

// `first` is the colour's first window in the zone.
template <typename K>
POOL_FN void pool_scatter_colour(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t,
                                 thread const PoolScattering<K>& s, PoolPlace first) {
  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    int rest = item;
    PoolPlace window;
    window.channel = pool_take_digit(rest, p.by_vectors);
    window.w = first.w + pool_take_digit(rest, p.w.by_windows) * p.w.colours;
    window.h = first.h + pool_take_digit(rest, p.h.by_windows) * p.h.colours;
    window.d = first.d + pool_take_digit(rest, p.d.by_windows) * p.d.colours;
    window.sample = first.sample + rest;
    if (window.sample >= s.windows.samples.end) break;
    if ((window.d < s.windows.d.end) & (window.h < s.windows.h.end) & (window.w < s.windows.w.end)) {
      pool_scatter_window(p, b, s, window);
    }
  }
}

template <typename K>
POOL_FN void pool_scatter(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  typedef typename K::Target Target;
  const PoolZone zone = pool_group_zone(p, t.group);
  if (zone.samples.begin == p.samples) return;
  const PoolZone cells = {zone.samples, pool_clipped(zone.d.begin, zone.d.end, p.d.size),
                         pool_clipped(zone.h.begin, zone.h.end, p.h.size),
                         pool_clipped(zone.w.begin, zone.w.end, p.w.size)};
  const PoolZone windows = pool_zone_reach(PoolBackward(), p, cells);
  const PoolCopy copy = pool_target_copy<Target>(p, b.target, cells);
  const PoolScattering<K> s = {
      cells, windows, pool_stage_in(t, 0, b.source, pool_source_copy(p, b.source, windows)),
      pool_stage_in(t, p.key_slot, b.key, pool_source_copy(p, b.key, windows)),
      pool_stage<typename K::Total>(t, p.target_slot, copy)};
  POOL_ROLLED
  for (int slot = p.target_slot + t.index; slot < p.scratch_slot; slot += t.group_size) {
    *(threadgroup pool_vec<int, 4>*)(t.memory + slot) = pool_splat<4>(0);
  }
  POOL_ROLLED
  for (int d = 0; d < p.d.colours; d++) {
    POOL_ROLLED
    for (int h = 0; h < p.h.colours; h++) {
      POOL_ROLLED
      for (int w = 0; w < p.w.colours; w++) {
        pool_barrier();
        const PoolPlace first = {zone.samples.begin, windows.d.begin + d, windows.h.begin + h,
                                 windows.w.begin + w, 0};
        pool_scatter_colour(p, b, t, s, first);
      }
    }
  }
  pool_barrier();
  pool_stage_out<Target>(t, b.target, s.totals.data, copy);
}
