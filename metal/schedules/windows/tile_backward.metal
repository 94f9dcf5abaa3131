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
  PoolTotals<K, K::lanes> totals[K::Down::tile][K::Across::tile];
  pool_vec<typename K::Twin, K::lanes> twin[K::Down::tile][K::Across::tile];
};

// Adds what row `r` of the patch, at depth `d`, hands to the tile.
template <typename K, typename Views>
POOL_FN void pool_gather_row(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at,
                             int d, int r, thread PoolTile<K>& tile) {
  typedef typename K::Down Down;
  typedef typename K::Across Across;
  typedef typename K::Reducer::Result Total;
  if (pool_skips_row<K>(p, at, r)) return;
  const auto sources = pool_line<K>(p, v.source, at, d, r, pool_padding(b));
  const typename K::Key no_key = K::Reducer::no_key();
  auto keys = PoolLine<K, decltype(v.key), typename K::Key>();
  if (K::has_key) keys = pool_line<K>(p, v.key, at, d, r, no_key);
  const int tap_d = at.d - pool_first_tap(p.d, d);

  // A uniform reducer gives every row of the tile the same, so it is summed along the row once.
  PoolTotals<K, K::lanes> along[Across::tile];
  POOL_UNROLL
  for (int j = 0; j < Across::tile; j++) along[j] = pool_splat<K::lanes>(Total(-0.0f));
  POOL_UNROLL
  for (int c = 0; c < Across::span; c++) {
    const PoolShares<K, K::lanes> shares =
        pool_shares(p, b, pool_line_place(sources, c), pool_line_cell(sources, c),
                    K::has_key ? pool_line_cell(keys, c) : pool_splat<K::lanes>(no_key),
                    pool_is_real(sources, c));
    POOL_UNROLL
    for (int j = 0; j < Across::tile; j++) {
      if (!pool_holds<Across>(c, j)) continue;
      if (K::Reducer::uniform) along[j] = pool_receive(b, along[j], shares, PoolCell(), tile.twin[0][j]);
      POOL_UNROLL
      for (int i = 0; i < Down::tile; i++) {
        if (K::Reducer::uniform || !pool_holds<Down>(r, i)) continue;
        const PoolPlace place = pool_tile_cell<K>(at, i, j);
        const PoolCell cell = {
            pool_tap(p, tap_d, pool_distance<Down>(r, i), pool_distance<Across>(c, j)),
            pool_position(p, place.d, place.h, place.w)};
        tile.totals[i][j] = pool_receive(b, tile.totals[i][j], shares, cell, tile.twin[i][j]);
      }
    }
  }
  POOL_UNROLL
  for (int i = 0; i < Down::tile; i++) {
    if (!K::Reducer::uniform || !pool_holds<Down>(r, i)) continue;
    POOL_UNROLL
    for (int j = 0; j < Across::tile; j++) tile.totals[i][j] = pool_sum(tile.totals[i][j], along[j]);
  }
}

// The first rows of the patch. A compiler declines to unroll a loop whose body is so large before
// the tests in it are folded away.
template <int ROWS>
struct PoolRowCount {};

template <typename K, typename Views>
POOL_FN void pool_gather_rows(thread const PoolParams&, PoolBuffers<K>, Views, PoolPlace, int,
                              PoolRowCount<0>, thread PoolTile<K>&) {}

template <typename K, typename Views, int ROWS>
POOL_FN void pool_gather_rows(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at,
                              int d, PoolRowCount<ROWS>, thread PoolTile<K>& tile) {
  pool_gather_rows(p, b, v, at, d, PoolRowCount<ROWS - 1>(), tile);
  pool_gather_row(p, b, v, at, d, ROWS - 1, tile);
}

template <typename K, typename Views>
POOL_FN void pool_gather_slice(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at,
                               int d, thread PoolTile<K>& tile) {
  constexpr int UNROLLED = K::Down::unroll > 1 ? K::Down::span : 0;
  pool_gather_rows(p, b, v, at, d, PoolRowCount<UNROLLED>(), tile);
  POOL_ROLLED
  for (int r = UNROLLED; r < K::Down::span; r++) pool_gather_row(p, b, v, at, d, r, tile);
}

template <typename K, typename Views>
POOL_FN void pool_start_tile(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at,
                             thread PoolTile<K>& tile) {
  POOL_UNROLL
  for (int i = 0; i < K::Down::tile; i++) {
    const PoolTileRow<K, typename K::Twin> twin = pool_twin_row<K>(p, v.twin, at, i);
    POOL_UNROLL
    for (int j = 0; j < K::Across::tile; j++) {
      tile.totals[i][j] = pool_no_totals<K::lanes>(b);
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
      pool_set_part(row, j * K::lanes, pool_settle(p, b, place, tile.totals[i][j], tile.twin[i][j]));
    }
    pool_write_row<K>(p, v.target, at, i, pool_convert(row, typename K::Target()));
  }
}

// The reverse of pool_march, for a uniform reducer. Each slice of windows is gathered once, and goes
// into all the slices of cells that are still open.
template <typename K, typename Views>
POOL_FN void pool_march_back(thread const PoolParams& p, PoolBuffers<K> b, Views v, PoolPlace at) {
  constexpr int OPEN = K::marching > 1 ? K::marching - 1 : 1, ACROSS = K::Across::tile;
  constexpr int CELLS = K::Down::tile * ACROSS;
  const int first = at.d * p.tile_depth, end = pool_lesser(first + p.tile_depth, p.d.size);
  PoolTotals<K, K::lanes> open[OPEN][CELLS];
  POOL_UNROLL
  for (int i = 0; i < OPEN * CELLS; i++) open[i / CELLS][i % CELLS] = pool_no_totals<K::lanes>(b);
  POOL_ROLLED
  for (int closing = first - OPEN; closing < end; closing++) {
    const int d = closing + p.d.before;
    at.d = closing < first ? first : closing;
    PoolTile<K> tile;
    pool_start_tile(p, b, v, at, tile);
    if (pool_within(d, p.d.out)) pool_gather_slice(p, b, v, at, d, tile);
    POOL_UNROLL
    for (int i = 0; i < CELLS; i++) {
      const PoolTotals<K, K::lanes> slice = tile.totals[i / ACROSS][i % ACROSS];
      tile.totals[i / ACROSS][i % ACROSS] = pool_sum(open[0][i], slice);
      POOL_UNROLL
      for (int j = 1; j < OPEN; j++) open[j - 1][i] = pool_sum(open[j][i], slice);
      open[OPEN - 1][i] = slice;
    }
    if (closing >= first) pool_settle_tile(p, b, v, at, tile);
  }
}

template <typename K, typename Views>
POOL_FN void pool_tile(PoolBackward, thread const PoolParams& p, PoolBuffers<K> b, Views v,
                       PoolPlace at) {
  if (K::marching > 1) return pool_march_back(p, b, v, at);
  PoolTile<K> tile;
  pool_start_tile(p, b, v, at, tile);
  const PoolRange depth = pool_windows(p.d, at.d);
  POOL_ROLLED
  for (int d = depth.begin; d < depth.end; d++) {
    if (!pool_steps_over(p.d, d, at.d)) pool_gather_slice(p, b, v, at, d, tile);
  }
  pool_settle_tile(p, b, v, at, tile);
}
