// Pools a tile axis by axis, in registers: along each row of the patch, then down the rows.
#pragma once
#include "schedules/windows/direct.metal"
#include "schedules/windows/tile.metal"

// Dilated windows share cells but no runs of them. A cell that no window holds is never read.
template <typename Axis, typename R, typename Items, typename States>
POOL_FN void pool_slide_dilated(R reducer, thread const Items& items, thread States* out) {
  constexpr int SPAN = Axis::tile > 1 && Axis::dilation > 1 ? Axis::span : 1;
  POOL_UNROLL
  for (int j = 0; j < SPAN; j++) {
    const States cell = pool_item(items, j);
    POOL_UNROLL
    for (int i = 0; i < Axis::tile; i++) {
      const int distance = j - i * Axis::stride;
      if (distance < 0 || distance % Axis::dilation || distance / Axis::dilation >= Axis::taps) continue;
      if (distance == 0) out[i] = cell;
      if (distance > 0) out[i] = pool_combine(reducer, out[i], cell);
    }
  }
}

// Reduces Axis::tile windows of Axis::taps cells; `pool_item(items, j)` is cell j.
//
// Windows that overlap share a pivot cell. Each is then a suffix of the run before the pivot and a
// prefix of the run after it (van Herk, Gil and Werman), so an output costs about three combines
// whatever the window's length, and nothing is ever subtracted.
template <typename Axis, typename R, typename Items, typename States>
POOL_FN void pool_slide(R reducer, thread const Items& items, thread States* out) {
  if (Axis::tile > 1 && Axis::dilation > 1) return pool_slide_dilated<Axis>(reducer, items, out);
  constexpr int STRIDE = Axis::stride, DILATION = Axis::dilation, UNROLL = Axis::unroll;
  // The cells that every window holds count as one, which leaves windows of LENGTH.
  constexpr int LAST_START = (Axis::tile - 1) * STRIDE;
  constexpr int CORE = Axis::taps > LAST_START ? Axis::taps - LAST_START : 1;
  constexpr int LENGTH = Axis::taps - CORE + 1;
  constexpr int SHARING = (LENGTH - 1) / STRIDE + 1;

  States cell[LAST_START + LENGTH];
  POOL_UNROLL
  for (int j = 0; j <= LAST_START; j++) cell[j] = pool_item(items, j);
  constexpr int LOOPED = CORE > UNROLL ? (CORE - 1) / UNROLL * UNROLL : 0;
  States core = cell[LAST_START];
  POOL_ROLLED
  for (int done = 0; done < LOOPED; done += UNROLL) {
    POOL_UNROLL
    for (int j = 1; j <= UNROLL; j++) {
      core = pool_combine(reducer, core, pool_item(items, LAST_START + (done + j) * DILATION));
    }
  }
  POOL_UNROLL
  for (int j = LOOPED + 1; j < CORE; j++) {
    core = pool_combine(reducer, core, pool_item(items, LAST_START + j * DILATION));
  }
  cell[LAST_START] = core;
  POOL_UNROLL
  for (int j = 1; j < LENGTH; j++) cell[LAST_START + j] = pool_item(items, LAST_START + CORE - 1 + j);

  POOL_UNROLL
  for (int first = 0; first < Axis::tile; first += SHARING) {
    const int last = pool_lesser(first + SHARING, int(Axis::tile)) - 1, pivot = last * STRIDE;
    States run = cell[pivot];
    out[last] = run;
    POOL_UNROLL
    for (int back = 1; back < LENGTH; back++) {
      const int j = pivot - back;
      if (j < first * STRIDE) continue;
      run = pool_combine(reducer, cell[j], run);
      if (back % STRIDE == 0) out[j / STRIDE] = run;
    }
    POOL_UNROLL
    for (int ahead = 1; ahead < LENGTH; ahead++) {
      if (ahead == 1) run = cell[pivot + 1];
      if (ahead > 1) run = pool_combine(reducer, run, cell[pivot + ahead]);
      const int start = pivot + ahead - (LENGTH - 1);
      if (start >= first * STRIDE && start % STRIDE == 0) {
        out[start / STRIDE] = pool_combine(reducer, out[start / STRIDE], run);
      }
    }
  }
}

// One slice of a tile's patch. Taps are numbered from the corner of the tile's first window.
template <typename K, typename Rows>
struct PoolSourcePatch {
  thread const PoolParams* p;
  PoolBuffers<K> b;
  Rows source;
  PoolPlace tile;
  int d, tap_d;
};

template <typename K, typename Rows>
struct PoolPatchRow {
  thread const PoolSourcePatch<K, Rows>* patch;
  PoolLine<K, Rows, typename K::Source> line;
  pool_index first_tap;
};

template <typename K, typename Rows>
POOL_FN PoolStates<K, K::lanes> pool_item(thread const PoolPatchRow<K, Rows>& row, int j) {
  return pool_lift(*row.patch->p, row.patch->b, pool_line_place(row.line, j),
                   pool_line_cell(row.line, j), row.first_tap + j * K::Across::spacing,
                   pool_is_real(row.line, j));
}

// Row `r` of the patch, pooled along its length.
template <typename K, typename Rows>
POOL_FN PoolTileRow<K, typename K::Reducer::State> pool_item(
    thread const PoolSourcePatch<K, Rows>& patch, int r) {
  thread const PoolParams& p = *patch.p;
  if (pool_skips_row<K>(p, patch.tile, r)) {
    return pool_start<K::Across::tile * K::lanes>(patch.b.reducer);
  }
  const PoolPatchRow<K, Rows> row = {
      &patch, pool_line<K>(p, patch.source, patch.tile, patch.d, r, pool_padding(patch.b)),
      pool_tap(p, patch.tap_d, r * K::Down::spacing, 0)};
  PoolStates<K, K::lanes> windows[K::Across::tile];
  pool_slide<typename K::Across>(patch.b.reducer, row, windows);
  PoolTileRow<K, typename K::Reducer::State> joined;
  POOL_UNROLL
  for (int j = 0; j < K::Across::tile; j++) pool_set_part(joined, j * K::lanes, windows[j]);
  return joined;
}

template <typename K, typename Views>
POOL_FN void pool_finish_row(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace tile,
                             int tap_d, int i, PoolTileRow<K, typename K::Reducer::State> states) {
  const PoolTileRow<K, typename K::Twin> twin = pool_twin_row<K>(p, v.twin, tile, i);
  PoolTileRow<K, typename K::Store::Value> values;
  PoolTileRow<K, typename K::Tag> tags;
  POOL_UNROLL
  for (int j = 0; j < K::Across::tile; j++) {
    const int lane = j * K::lanes;
    const PoolPlace window = pool_tile_cell<K>(tile, i, j);
    const PoolStates<K, K::lanes> s = pool_part<K::lanes>(states, lane);
    pool_set_part(values, lane, pool_finish(p, b, window, s, pool_part<K::lanes>(twin, lane)));
    const pool_index corner = pool_tap(p, tap_d, i * K::Down::stride * K::Down::spacing,
                                       j * K::Across::stride * K::Across::spacing);
    pool_set_part(tags, lane, pool_tags(p, b, window, s, corner));
  }
  pool_write_row<K>(p, v.target, tile, i, pool_convert(values, typename K::Target()));
  if (K::has_tags) pool_write_row<K>(p, v.tags, tile, i, tags);
}

// Takes p.tile_depth tiles, one behind another, whose windows are K::marching slices deep and one
// slice apart. Each slice is pooled once, and goes into all the windows that are still open.
// Dilated windows take a march for each `phase` below the dilation.
template <typename K, typename Views>
POOL_FN void pool_march(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace tile, int phase) {
  typedef PoolTileRow<K, typename K::Reducer::State> Row;
  constexpr int OPEN = K::marching > 1 ? K::marching - 1 : 1;
  const int first = tile.d * p.tile_depth + phase, lag = OPEN * p.d.dilation;
  const int slices = pool_lesser(p.tile_depth - phase, p.d.out - first) + lag;
  const Row nothing = pool_start<K::Across::tile * K::lanes>(b.reducer);
  Row open[OPEN][K::Down::tile];
  POOL_UNROLL
  for (int i = 0; i < OPEN * K::Down::tile; i++) open[i / K::Down::tile][i % K::Down::tile] = nothing;
  PoolSourcePatch<K, decltype(v.source)> patch = {&p, b, v.source, tile, first - p.d.before, 0};
  POOL_ROLLED
  for (; patch.tap_d < slices; patch.tap_d += p.d.dilation, patch.d += p.d.dilation) {
    Row slice[K::Down::tile];
    POOL_UNROLL
    for (int i = 0; i < K::Down::tile; i++) slice[i] = nothing;
    if (pool_within(patch.d, p.d.size)) pool_slide<typename K::Down>(b.reducer, patch, slice);
    const int closing = patch.tap_d - lag;
    tile.d = first + closing;
    POOL_UNROLL
    for (int i = 0; i < K::Down::tile; i++) {
      const Row closed = pool_combine(b.reducer, open[0][i], slice[i]);
      POOL_UNROLL
      for (int j = 1; j < OPEN; j++) open[j - 1][i] = pool_combine(b.reducer, open[j][i], slice[i]);
      open[OPEN - 1][i] = slice[i];
      if (closing >= 0) pool_finish_row(p, b, v, tile, closing, i, closed);
    }
  }
}

template <typename K, typename Views>
POOL_FN void pool_tile(PoolForward, thread const PoolParams& p, PoolBuffers<K> b, Views v,
                       PoolPlace tile) {
  if (K::marching > 1) {
    POOL_ROLLED
    for (int phase = 0; phase < p.d.dilation; phase++) pool_march(p, b, v, tile, phase);
    return;
  }
  PoolSourcePatch<K, decltype(v.source)> patch = {&p, b, v.source, tile, 0, 0};
  PoolTileRow<K, typename K::Reducer::State> states[K::Down::tile];
  if (!K::deep) {
    pool_slide<typename K::Down>(b.reducer, patch, states);
  } else {
    POOL_UNROLL
    for (int i = 0; i < K::Down::tile; i++) {
      states[i] = pool_start<K::Across::tile * K::lanes>(b.reducer);
    }
    const PoolRange depth = pool_taps(p.d, tile.d);
    POOL_ROLLED
    for (patch.d = depth.begin; patch.d < depth.end; patch.d += p.d.dilation) {
      patch.tap_d = patch.d - pool_first_tap(p.d, tile.d);
      PoolTileRow<K, typename K::Reducer::State> slice[K::Down::tile];
      pool_slide<typename K::Down>(b.reducer, patch, slice);
      POOL_UNROLL
      for (int i = 0; i < K::Down::tile; i++) states[i] = pool_combine(b.reducer, states[i], slice[i]);
    }
  }
  POOL_UNROLL
  for (int i = 0; i < K::Down::tile; i++) pool_finish_row(p, b, v, tile, 0, i, states[i]);
}
