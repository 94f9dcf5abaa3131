// Axis by axis: first down every column under each row of windows, which keeps neighbouring threads on
// neighbouring cells, then across those strips, in threadgroup memory. The columns are read from a
// staged zone, or K::read_width elements of a row at a time, whatever channels those are.
#pragma once
#include "common/forward.metal"
#include "common/staging.metal"

// `at` has the d and h of a row of windows. Taps count w from column 0.
template <typename K, typename Rows>
POOL_FN PoolStates<K, K::read_width> pool_strip(thread const PoolParams& p, PoolBuffers<K> b, Rows source,
                                                PoolPlace at, int element) {
  constexpr int N = K::read_width;
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h);
  const int first_d = pool_first_tap(p.d, at.d), first_h = pool_first_tap(p.h, at.h);
  const typename Rows::Index step = source.pitch * p.h.dilation;
  PoolStates<K, N> strip = pool_start<N>(b.reducer);
  // With the slices innermost, a batch's offsets and tests are worked out once.
  POOL_ROLLED
  for (int first = rows.begin; first < rows.end; first += K::batch * p.h.dilation) {
    POOL_ROLLED
    for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
      const auto index = pool_row_index(source, pool_source_row(p, at.sample, d, first), element);
      pool_vec<typename K::Source, N> cells[K::batch];
      POOL_UNROLL
      for (int j = 0; j < K::batch; j++) {
        // A row past the end reads the first again: a load behind a test would wait for the others.
        cells[j] = pool_read<N>(source, index + (first + j * p.h.dilation < rows.end ? j * step : 0));
      }
      POOL_UNROLL
      for (int j = 0; j < K::batch; j++) {
        const int h = first + j * p.h.dilation;
        if (j > 0 && h >= rows.end) continue;
        PoolStates<K, N> more;
        POOL_UNROLL
        for (int i = 0; i < N; i++) {
          const PoolPlace cell = {at.sample, d, h, (element + i) / p.channels, (element + i) % p.channels};
          const pool_index tap = pool_tap(p, d - first_d, h - first_h, cell.w);
          pool_set_part(more, i, pool_lift(p, b, cell, pool_part<1>(cells[j], i), tap, true));
        }
        strip = p.rank > 2 ? pool_merge(b.reducer, strip, more) : pool_combine(b.reducer, strip, more);
      }
    }
  }
  return strip;
}

template <typename K, typename Rows>
POOL_FN void pool_strips_of(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t, Rows source,
                            PoolZone outputs) {
  typedef PoolStates<K, 1> Strip;
  constexpr int N = K::read_width;
  const PoolRange columns = pool_reach(PoolForward(), p.w, outputs.w);
  const int start = columns.begin * p.channels / N * N;
  threadgroup Strip* strips = (threadgroup Strip*)(t.memory + p.scratch_slot);

  // A row of windows has by_columns vectors of strips.
  POOL_ROLLED
  for (int slot = t.index;; slot += t.group_size) {
    int row = slot;
    const int element = start + pool_take_digit(row, p.by_columns) * N;
    PoolPlace at = {};
    at.h = outputs.h.begin + pool_take_digit(row, p.h.by_items);
    at.d = outputs.d.begin + pool_take_digit(row, p.d.by_items);
    at.sample = outputs.samples.begin + row;
    if (at.sample >= outputs.samples.end) break;
    if (at.d < p.d.out && at.h < p.h.out && element < columns.end * p.channels) {
      ((threadgroup PoolStates<K, N>*)strips)[slot] = pool_strip(p, b, source, at, element);
    }
  }
  pool_barrier();

  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    const PoolPlace at = pool_place_in_zone(p, outputs, item);
    if (at.sample >= outputs.samples.end) break;
    if (at.d >= p.d.out || at.h >= p.h.out || at.w >= p.w.out) continue;
    const int row = pool_quotient(pool_quotient(item, p.by_vectors), p.w.by_items);
    const int origin = row * p.by_columns.value * N + at.channel - start;
    const PoolRange taps = pool_taps(p.w, at.w);
    Strip total = pool_start<1>(b.reducer);
    for (int w = taps.begin; w < taps.end; w += p.w.dilation) {
      total = pool_merge(b.reducer, total, Strip(strips[origin + w * p.channels]));
    }
    pool_store_window_at(p, b, at, pool_target_offset(p, at), total, pool_first_tap(p.w, at.w));
  }
}

template <typename K>
POOL_FN void pool_strips(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  const PoolZone outputs = pool_group_zone(p, t.group);
  if (outputs.samples.begin == p.samples) return;
  pool_strips_of(p, b, t, pool_stage_windows(p, t, b.source, outputs), outputs);
}

template <typename K>
POOL_FN void pool_wide_strips(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  pool_strips_of(p, b, t, pool_device_rows(b.source, p.w.size, p.channels), pool_group_zone(p, t.group));
}
