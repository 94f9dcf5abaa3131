// The reduce variant for planes that fit threadgroup memory, axis by axis: first down every column
// under each row of windows, which keeps neighbouring threads on neighbouring cells, then across
// those strips.

typedef PoolState<1> PoolStrip;

POOL_FN PoolStrip pool_strip(thread const PoolParams& p, PoolViews v, PoolPlace at, int element) {
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h);
  const pool_index step = v.source_rows.pitch * p.h.dilation;
  PoolStrip strip = pool_start<1>();
  for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
    pool_index index =
        pool_row_index(v.source_rows, pool_source_row(p, at.sample, d, rows.begin), element);
    for (int h = rows.begin; h < rows.end; h += p.h.dilation, index += step) {
      const pool_vec<POOL_SOURCE, 1> cell = pool_read<1>(v.source, index, true, pool_padding());
      const POOL_POSITION position = pool_position(p, d, h, element / p.channels);
      strip = pool_combine(strip, pool_lift(cell, position, 0, true));
    }
  }
  return strip;
}

POOL_FN void pool_strips(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  const PoolBox outputs = pool_group_box(p, t.group);
  if (outputs.samples.begin == p.samples) return;
  const PoolViews v = pool_stage_windows(p, b, t, outputs);
  const PoolRange columns = pool_reach(p.w, outputs.w);
  threadgroup PoolStrip* strips = (threadgroup PoolStrip*)(t.memory + p.target_offset);

  // A row of windows has by_columns strips.
  POOL_ROLLED
  for (int slot = t.index;; slot += t.group_size) {
    int row = slot;
    const int element = columns.begin * p.channels + pool_take_digit(row, p.by_columns);
    PoolPlace at;
    at.h = outputs.h.begin + pool_take_digit(row, p.h.by_items);
    at.d = outputs.d.begin + pool_take_digit(row, p.d.by_items);
    at.sample = outputs.samples.begin + row;
    if (at.sample >= outputs.samples.end) break;
    if (at.d < p.d.out && at.h < p.h.out && element < columns.end * p.channels) {
      strips[slot] = pool_strip(p, v, at, element);
    }
  }
  pool_barrier();

  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    const PoolPlace at = pool_place_in_box(p, outputs, item);
    if (at.sample >= outputs.samples.end) break;
    if (at.d >= p.d.out || at.h >= p.h.out || at.w >= p.w.out) continue;
    const int row = pool_quotient(pool_quotient(item, p.by_vectors), p.w.by_items);
    const int origin = row * p.by_columns.value + at.channel;
    const PoolRange taps = pool_taps(p.w, at.w);
    PoolStrip total = pool_start<1>();
    for (int w = taps.begin; w < taps.end; w += p.w.dilation) {
      total = pool_merge(total, PoolStrip(strips[origin + (w - columns.begin) * p.channels]));
    }
    pool_store_window(p, b, pool_target_offset(p, at), total, at);
  }
}
