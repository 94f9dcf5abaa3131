// For planes that fit threadgroup memory, axis by axis: first down every column under each row of
// windows, which keeps neighbouring threads on neighbouring cells, then across those strips.
#pragma once
#include "common/forward.metal"
#include "common/staging.metal"

// `at` has the d and h of a row of windows, and the w of a cell. Taps count w from column 0.
template <typename K>
POOL_FN PoolStates<K, 1> pool_strip(thread const PoolParams& p, PoolBuffers<K> b,
                                    PoolStagedRows<typename K::Source> source, PoolPlace at,
                                    int element) {
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h);
  const int first_d = pool_first_tap(p.d, at.d), first_h = pool_first_tap(p.h, at.h);
  PoolStates<K, 1> strip = pool_start<1>(b.reducer);
  for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
    int index = pool_row_index(source, pool_source_row(p, at.sample, d, rows.begin), element);
    for (int h = rows.begin; h < rows.end; h += p.h.dilation, index += source.pitch * p.h.dilation) {
      const pool_index tap = pool_tap(p, d - first_d, h - first_h, at.w);
      const auto cell = pool_lift(p, b, pool_moved(at, d, h, at.w), pool_read<1>(source, index), tap, true);
      strip = pool_combine(b.reducer, strip, cell);
    }
  }
  return strip;
}

template <typename K>
POOL_FN void pool_strips(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  typedef PoolStates<K, 1> Strip;
  const PoolZone outputs = pool_group_zone(p, t.group);
  if (outputs.samples.begin == p.samples) return;
  const auto source = pool_stage_windows(p, t, b.source, outputs);
  const PoolRange columns = pool_reach(PoolForward(), p.w, outputs.w);
  threadgroup Strip* strips = (threadgroup Strip*)(t.memory + p.scratch_slot);

  // A row of windows has by_columns strips.
  POOL_ROLLED
  for (int slot = t.index;; slot += t.group_size) {
    int row = slot;
    const int element = columns.begin * p.channels + pool_take_digit(row, p.by_columns);
    PoolPlace at;
    at.w = element / p.channels;
    at.channel = element % p.channels;
    at.h = outputs.h.begin + pool_take_digit(row, p.h.by_items);
    at.d = outputs.d.begin + pool_take_digit(row, p.d.by_items);
    at.sample = outputs.samples.begin + row;
    if (at.sample >= outputs.samples.end) break;
    if (at.d < p.d.out && at.h < p.h.out && at.w < columns.end) {
      strips[slot] = pool_strip(p, b, source, at, element);
    }
  }
  pool_barrier();

  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    const PoolPlace at = pool_place_in_zone(p, outputs, item);
    if (at.sample >= outputs.samples.end) break;
    if (at.d >= p.d.out || at.h >= p.h.out || at.w >= p.w.out) continue;
    const int row = pool_quotient(pool_quotient(item, p.by_vectors), p.w.by_items);
    const int origin = row * p.by_columns.value + at.channel;
    const PoolRange taps = pool_taps(p.w, at.w);
    Strip total = pool_start<1>(b.reducer);
    for (int w = taps.begin; w < taps.end; w += p.w.dilation) {
      total = pool_merge(b.reducer, total, Strip(strips[origin + (w - columns.begin) * p.channels]));
    }
    pool_store_window_at(p, b, at, pool_target_offset(p, at), total, pool_first_tap(p.w, at.w));
  }
}
