// Gathers the gradient of a tile of input cells from the patch of windows over it. A tile is a
// whole number of strides, so which window holds which cell is known at compile time.

// Whether window `o` of the patch holds cell `i` of the tile, which is tap `first` of window 0.
template <int TAPS, int STRIDE, int DILATION, int FIRST>
POOL_FN bool pool_holds(int o, int i) {
  const int offset = FIRST + i - o * STRIDE;
  return pool_within(offset, (TAPS - 1) * DILATION + 1) && offset % DILATION == 0;
}

#define POOL_HOLDS_ROW pool_holds<POOL_TAPS_H, POOL_STRIDE_H, POOL_DILATION_H, POOL_FIRST_H>
#define POOL_HOLDS_COLUMN pool_holds<POOL_TAPS_W, POOL_STRIDE_W, POOL_DILATION_W, POOL_FIRST_W>

struct PoolTile {
  PoolSums sums[POOL_TILE_H][POOL_TILE_W];
  PoolCell cells[POOL_TILE_H][POOL_TILE_W];
};

// Adds what row `r` of the patch, at depth `d`, hands to the tile.
POOL_FN void pool_gather_row(thread const PoolParams& p, PoolViews v, PoolPlace at, int d, int r,
                             thread PoolTile& tile) {
  const int h = at.h * POOL_STEP_H - p.shift_h + r;
  if (POOL_SKIPS_ROWS && !pool_within(h, p.h.out)) return;
  const PoolLine<POOL_SOURCE> sources =
      pool_line(p, v.source, v.source_rows, at, d, h, POOL_SOURCE(0.0f));
#if POOL_KEYED
  const PoolLine<POOL_KEY> keys = pool_line(p, v.key, v.key_rows, at, d, h, POOL_KEY(0.0f));
#else
  // Every row of the tile gets the same from an average, so it is summed along the row once.
  PoolWindow across[POOL_TILE_W];
  POOL_UNROLL
  for (int j = 0; j < POOL_TILE_W; j++) across[j].gradient = pool_splat<POOL_LANES>(-0.0f);
#endif
  POOL_UNROLL
  for (int c = 0; c < POOL_SPAN_W; c++) {
    PoolWindow window;
    window.gradient = pool_window_gradient(p, pool_line_cell(sources, c), d, h, sources.column + c);
#if POOL_KEYED
    window.key = pool_line_cell(keys, c);
#endif
    POOL_UNROLL
    for (int j = 0; j < POOL_TILE_W; j++) {
      if (!POOL_HOLDS_COLUMN(c, j)) continue;
#if POOL_KEYED
      POOL_UNROLL
      for (int i = 0; i < POOL_TILE_H; i++) {
        if (POOL_HOLDS_ROW(r, i)) pool_receive(tile.sums[i][j], window, tile.cells[i][j]);
      }
#else
      pool_receive(across[j].gradient, window, tile.cells[0][j]);
#endif
    }
  }
#if !POOL_KEYED
  POOL_UNROLL
  for (int i = 0; i < POOL_TILE_H; i++) {
    if (!POOL_HOLDS_ROW(r, i)) continue;
    POOL_UNROLL
    for (int j = 0; j < POOL_TILE_W; j++) pool_receive(tile.sums[i][j], across[j], tile.cells[i][j]);
  }
#endif
}

POOL_FN void pool_tile(thread const PoolParams& p, PoolBuffers b, PoolViews v, PoolPlace at) {
  PoolTile tile;
  POOL_UNROLL
  for (int i = 0; i < POOL_TILE_H; i++) {
    POOL_UNROLL
    for (int j = 0; j < POOL_TILE_W; j++) {
      const PoolPlace cell = {at.sample, at.d, at.h * POOL_TILE_H + i, at.w * POOL_TILE_W + j,
                              at.channel};
      tile.sums[i][j] = pool_splat<POOL_LANES>(0.0f);
      tile.cells[i][j] = pool_cell(p, b, cell);
    }
  }
  const PoolRange depth = pool_windows(p.d, at.d);
  POOL_ROLLED
  for (int d = depth.begin; d < depth.end; d++) {
    if (pool_steps_over(p.d, d, at.d)) continue;
#if POOL_UNROLL_H > 1
    POOL_UNROLL
#else
    POOL_ROLLED
#endif
    for (int r = 0; r < POOL_SPAN_H; r++) pool_gather_row(p, v, at, d, r, tile);
  }
  POOL_UNROLL
  for (int i = 0; i < POOL_TILE_H; i++) {
    pool_vec<float, POOL_ROW_LANES> row;
    POOL_UNROLL
    for (int j = 0; j < POOL_TILE_W; j++) pool_set_part(row, j * POOL_LANES, tile.sums[i][j]);
    pool_write_row(p, v.target, v.target_rows, at, i, pool_round<POOL_TARGET>(row));
  }
}
