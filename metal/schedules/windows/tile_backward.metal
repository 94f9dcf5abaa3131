// Gathers the gradient of a tile of input cells from the patch of windows over it. A tile is a
// whole number of strides, so which window holds which cell is known at compile time.
#pragma once
#include "schedules/windows/gather.metal"
#include "schedules/windows/tile.metal"

// How far cell `i` of the tile is from the start of window `o` of the patch.
template <typename Axis>
POOL_FN int pool_distance(int o, int i) {
  return (Axis::first + i - o * Axis::stride) * Axis::spacing;
}

template <typename Axis>
POOL_FN bool pool_holds(int o, int i) {
  const int distance = pool_distance<Axis>(o, i) / Axis::spacing;
  return pool_within(distance, (Axis::taps - 1) * Axis::dilation + 1) &&
         distance % Axis::dilation == 0;
}

template <typename K>
struct PoolTile {
  // A march hands out each slice of windows to all the slices of cells that it holds. A uniform
  // reducer gives them the same.
  POOL_CONSTANT int slices = K::Reducer::uniform ? 1 : K::marching;
  PoolTotals<K, K::lanes> totals[slices][K::Down::tile][K::Across::tile];
  pool_vec<typename K::Twin, K::lanes> twin[K::Down::tile][K::Across::tile];
};

// One row of a patch, as it was read.
template <typename K>
struct PoolRowOfWindows {
  pool_vec<typename K::Source, K::lanes> values[K::Across::span];
  pool_vec<typename K::Key, K::lanes> keys[K::Across::span];
};

template <typename K, typename Rows, typename Keys>
POOL_FN PoolRowOfWindows<K> pool_read_windows(thread const PoolParams& p, PoolBuffers<K> b, Rows source,
                                              Keys key, PoolPlace at, int d, int r) {
  const typename K::Key no_key = K::Reducer::no_key();
  PoolRowOfWindows<K> row;
  const auto values = pool_line<K>(p, source, at, d, r, pool_padding(b));
  auto keys = PoolLine<K, Keys, typename K::Key>();
  if (K::has_key) keys = pool_line<K>(p, key, at, d, r, no_key);
  POOL_UNROLL
  for (int c = 0; c < K::Across::span; c++) {
    row.values[c] = pool_line_cell(values, c);
    row.keys[c] = K::has_key ? pool_line_cell(keys, c) : pool_splat<K::lanes>(no_key);
  }
  return row;
}

// Window `c` of row `r` of the patch, at depth `d`.
template <typename K>
POOL_FN PoolPlace pool_patch_window(thread const PoolParams& p, PoolPlace at, int d, int r, int c) {
  return pool_moved(at, d, pool_patch_cell<typename K::Down>(at.h, p.shift_h, r),
                    pool_patch_cell<typename K::Across>(at.w, p.shift_w, c));
}

template <typename K>
POOL_FN PoolShares<K, K::lanes> pool_row_shares(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace window,
                                                thread const PoolRowOfWindows<K>& row, int c) {
  const bool real = pool_within(window.h, p.h.source) & pool_within(window.w, p.w.source);
  return pool_shares(p, b, window, row.values[c], row.keys[c], real);
}

// Adds what row `r` of the patch, at depth `d`, hands to the tile.
template <typename K>
POOL_FN void pool_hand_out(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace at, int d, int r,
                           thread const PoolRowOfWindows<K>& row, thread PoolTile<K>& tile) {
  typedef typename K::Down Down;
  typedef typename K::Across Across;
  typedef typename K::Reducer::Result Total;
  const int tap_d = K::marching > 1 ? 0 : at.d - pool_first_tap(p.d, d);

  // A uniform reducer gives every row of the tile the same, so it is summed along the row once.
  PoolTotals<K, K::lanes> along[Across::tile];
  POOL_UNROLL
  for (int j = 0; j < Across::tile; j++) along[j] = pool_splat<K::lanes>(Total(-0.0f));
  POOL_UNROLL
  for (int c = 0; c < Across::span; c++) {
    const PoolShares<K, K::lanes> shares = pool_row_shares(p, b, pool_patch_window<K>(p, at, d, r, c), row, c);
    POOL_UNROLL
    for (int j = 0; j < Across::tile; j++) {
      if (!pool_holds<Across>(c, j)) continue;
      if (K::Reducer::uniform) along[j] = pool_receive(b, along[j], shares, PoolCell(), tile.twin[0][j]);
      POOL_UNROLL
      for (int each = 0; each < PoolTile<K>::slices * Down::tile; each++) {
        const int slice = each / Down::tile, i = each % Down::tile, deeper = slice * p.d.dilation;
        if (K::Reducer::uniform || !pool_holds<Down>(r, i)) continue;
        const PoolPlace place = pool_tile_cell<K>(at, i, j);
        const PoolCell cell = {
            pool_tap(p, tap_d + deeper, pool_distance<Down>(r, i), pool_distance<Across>(c, j)),
            pool_position(p, place.d + deeper, place.h, place.w)};
        tile.totals[slice][i][j] = pool_receive(b, tile.totals[slice][i][j], shares, cell, tile.twin[i][j]);
      }
    }
  }
  POOL_UNROLL
  for (int i = 0; i < Down::tile; i++) {
    if (!K::Reducer::uniform || !pool_holds<Down>(r, i)) continue;
    POOL_UNROLL
    for (int j = 0; j < Across::tile; j++) tile.totals[0][i][j] = pool_sum(tile.totals[0][i][j], along[j]);
  }
}

// If K::reads_ahead, a whole slice of the patch is read before any of it is used. Otherwise the
// compiler saves registers by waiting for each load in turn.
template <typename K>
struct PoolSliceOfWindows {
  PoolRowOfWindows<K> rows[K::reads_ahead ? K::Down::span : 1];
};

template <typename K, typename Views>
POOL_FN void pool_read_ahead(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at, int d,
                             thread PoolSliceOfWindows<K>& slice) {
  POOL_UNROLL
  for (int r = 0; r < (K::reads_ahead ? K::Down::span : 0); r++) {
    slice.rows[r] = pool_read_windows(p, b, v.source, v.key, at, d, r);
  }
}

template <typename K, typename Views>
POOL_FN void pool_gather_row(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at, int d,
                             int r, thread const PoolSliceOfWindows<K>& slice, thread PoolTile<K>& tile) {
  if (K::reads_ahead) return pool_hand_out(p, b, at, d, r, slice.rows[r], tile);
  if (pool_skips_row<K>(p, at, r)) return;
  const PoolRowOfWindows<K> row = pool_read_windows(p, b, v.source, v.key, at, d, r);
  pool_hand_out(p, b, at, d, r, row, tile);
}

// The first rows of the patch. A compiler declines to unroll a loop whose body is so large before
// the tests in it are folded away.
template <int ROWS>
struct PoolRowCount {};

template <typename K, typename Views>
POOL_FN void pool_gather_rows(thread const PoolParams&, PoolBuffers<K>, Views, PoolPlace, int,
                              PoolRowCount<0>, thread const PoolSliceOfWindows<K>&, thread PoolTile<K>&) {}

template <typename K, typename Views, int ROWS>
POOL_FN void pool_gather_rows(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at, int d,
                              PoolRowCount<ROWS>, thread const PoolSliceOfWindows<K>& slice, thread PoolTile<K>& tile) {
  pool_gather_rows(p, b, v, at, d, PoolRowCount<ROWS - 1>(), slice, tile);
  pool_gather_row(p, b, v, at, d, ROWS - 1, slice, tile);
}

template <typename K, typename Views>
POOL_FN void pool_gather_slice(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at,
                               int d, thread const PoolSliceOfWindows<K>& slice, thread PoolTile<K>& tile) {
  constexpr int UNROLLED = K::Down::unroll > 1 || K::reads_ahead ? K::Down::span : 0;
  pool_gather_rows(p, b, v, at, d, PoolRowCount<UNROLLED>(), slice, tile);
  POOL_ROLLED
  for (int r = UNROLLED; r < K::Down::span; r++) pool_gather_row(p, b, v, at, d, r, slice, tile);
}

template <typename K, typename Views>
POOL_FN void pool_start_tile(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at,
                             thread PoolTile<K>& tile) {
  POOL_UNROLL
  for (int i = 0; i < K::Down::tile; i++) {
    const PoolTileRow<K, typename K::Twin> twin = pool_twin_row<K>(p, v.twin, at, i);
    POOL_UNROLL
    for (int j = 0; j < K::Across::tile; j++) {
      tile.totals[PoolTile<K>::slices - 1][i][j] = pool_no_totals<K::lanes>(b);
      tile.twin[i][j] = pool_part<K::lanes>(twin, j * K::lanes);
    }
  }
}

template <typename K, typename Views>
POOL_FN void pool_settle_tile(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at,
                              thread const PoolTile<K>& tile) {
  POOL_UNROLL
  for (int i = 0; i < K::Down::tile; i++) {
    PoolTileRow<K, typename K::Store::Value> row;
    POOL_UNROLL
    for (int j = 0; j < K::Across::tile; j++) {
      const PoolPlace place = pool_tile_cell<K>(at, i, j);
      pool_set_part(row, j * K::lanes, pool_settle(p, b, place, tile.totals[0][i][j], tile.twin[i][j]));
    }
    pool_write_row<K>(p, v.target, at, i, pool_convert(row, typename K::Target()));
  }
}

// The reverse of pool_march, for a reducer that receives without its twin. Each slice of windows is
// read once, and goes into all the slices of cells that are still open.
template <typename K, typename Views>
POOL_FN void pool_march_back(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at,
                             int phase) {
  constexpr int OPEN = K::marching > 1 ? K::marching - 1 : 1, ACROSS = K::Across::tile;
  constexpr int CELLS = K::Down::tile * ACROSS, SLICES = PoolTile<K>::slices;
  const int first = at.d * p.tile_depth, end = pool_lesser(first + p.tile_depth, p.d.size);
  PoolTotals<K, K::lanes> open[OPEN][CELLS];
  POOL_UNROLL
  for (int i = 0; i < OPEN * CELLS; i++) open[i / CELLS][i % CELLS] = pool_no_totals<K::lanes>(b);
  // Each turn reads ahead for the next, so the first does nothing else.
  PoolSliceOfWindows<K> windows = {};
  bool real = false;
  POOL_ROLLED
  for (at.d = first + phase - (OPEN + K::reads_ahead) * p.d.dilation; at.d < end; at.d += p.d.dilation) {
    const int d = at.d + p.d.before;
    if (!K::reads_ahead) real = pool_within(d, p.d.out);
    PoolTile<K> tile;
    pool_start_tile(p, b, v, pool_moved(at, at.d < first ? first : at.d, at.h, at.w), tile);
    POOL_UNROLL
    for (int i = 0; i < (SLICES - 1) * CELLS; i++) {
      tile.totals[i / CELLS][i % CELLS / ACROSS][i % ACROSS] = open[i / CELLS][i % CELLS];
    }
    if (real) pool_gather_slice(p, b, v, at, d, windows, tile);
    real = at.d + p.d.dilation < end && pool_within(d + p.d.dilation, p.d.out);
    if (real) pool_read_ahead(p, b, v, at, d + p.d.dilation, windows);
    POOL_UNROLL
    for (int i = 0; i < CELLS; i++) {
      const PoolTotals<K, K::lanes> slice = tile.totals[SLICES - 1][i / ACROSS][i % ACROSS];
      if (SLICES == 1) tile.totals[0][i / ACROSS][i % ACROSS] = pool_sum(open[0][i], slice);
      POOL_UNROLL
      for (int j = 1; j < OPEN; j++) {
        if (SLICES == 1) open[j - 1][i] = pool_sum(open[j][i], slice);
        if (SLICES > 1) open[j - 1][i] = tile.totals[j % SLICES][i / ACROSS][i % ACROSS];
      }
      open[OPEN - 1][i] = slice;
    }
    if (at.d >= first) pool_settle_tile(p, b, v, at, tile);
  }
}

template <typename K, typename Views>
POOL_FN void pool_tile(PoolBackward, thread const PoolParams& p, PoolBuffers<K> b, Views v,
                       PoolPlace at) {
  if (K::marching > 1) {
    POOL_ROLLED
    for (int phase = 0; phase < p.d.dilation; phase++) pool_march_back(p, b, v, at, phase);
    return;
  }
  PoolTile<K> tile;
  pool_start_tile(p, b, v, at, tile);
  const PoolRange depth = pool_windows(p.d, at.d);
  POOL_ROLLED
  for (int d = depth.begin; d < depth.end; d++) {
    if (pool_steps_over(p.d, d, at.d)) continue;
    PoolSliceOfWindows<K> windows;
    pool_read_ahead(p, b, v, at, d, windows);
    pool_gather_slice(p, b, v, at, d, windows, tile);
  }
  pool_settle_tile(p, b, v, at, tile);
}
