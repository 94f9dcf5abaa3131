// Pools a tile for a holistic reducer, which cannot combine states and takes each window whole:
//
//   static pool_vec<State, N> whole(thread pool_vec<Result, N>* cells);
//
// The cells are in row-major order, and it may move them. A vector holds one tap of a whole row of
// the tile. So 16-bit lanes pair up in any layout, and the compiler does once what neighbouring
// windows do alike.
#pragma once
#include "schedules/windows/tile_forward.metal"

struct PoolHolistic {};

template <typename K, typename Views>
POOL_FN void pool_tile(PoolHolistic, thread const PoolParams& p, PoolBuffers<K> b, Views v,
                       PoolPlace tile) {
  typedef typename K::Down Down;
  typedef typename K::Across Across;
  typedef typename K::Reducer::Result Cell;
  pool_vec<Cell, K::lanes> patch[Down::span][Across::span];
  POOL_UNROLL
  for (int r = 0; r < Down::span; r++) {
    const auto line = pool_line<K>(p, v.source, tile, 0, r, pool_padding(b));
    POOL_UNROLL
    for (int j = 0; j < Across::span; j++) {
      const auto cell = pool_line_cell(line, j);
      const auto loaded = pool_loaded(p, b, pool_line_place(line, j), cell, pool_is_real(line, j));
      patch[r][j] = pool_convert(loaded, Cell());
    }
  }
  POOL_UNROLL
  for (int i = 0; i < Down::tile; i++) {
    PoolTileRow<K, Cell> cells[Down::taps * Across::taps];
    POOL_UNROLL
    for (int each = 0; each < Down::taps * Across::taps * Across::tile; each++) {
      const int tap = each / Across::tile, j = each % Across::tile;
      const int row = i * Down::stride + tap / Across::taps;
      pool_set_part(cells[tap], j * K::lanes, patch[row][j * Across::stride + tap % Across::taps]);
    }
    pool_finish_row(p, b, v, tile, 0, i, K::Reducer::whole(cells));
  }
}

template <typename K>
POOL_FN void pool_element(PoolHolistic, thread const PoolParams& p, PoolBuffers<K> b,
                          PoolPlace window) {
  pool_vec<typename K::Reducer::Result, 1> cells[K::Down::taps * K::Across::taps];
  POOL_UNROLL
  for (int tap = 0; tap < K::Down::taps * K::Across::taps; tap++) {
    const PoolPlace place = pool_tapped(p, window, tap);
    const PoolPlace at = pool_standing_cell<K::pad_mode>(p, place);
    const bool real = K::clamped || (at.h == place.h && at.w == place.w);
    auto cell = pool_splat<1>(pool_padding(b));
    if (real) cell = pool_load<1>(b.source + pool_source_offset(p, at));
    cells[tap] = pool_convert(pool_loaded(p, b, at, cell, real), typename K::Reducer::Result());
  }
  pool_store_window(p, b, window, K::Reducer::whole(cells));
}
