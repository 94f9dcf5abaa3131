// Pools a tile axis by axis, in registers: along each row of the patch, then down the rows.

// Reduces COUNT windows of TAPS cells that start STRIDE apart; `pool_item(items, j)` is cell j.
//
// Windows that overlap share a pivot cell. Each is then a suffix of the run before the pivot and a
// prefix of the run after it (van Herk, Gil and Werman), so an output costs about three combines
// whatever the window's length, and nothing is ever subtracted. Dilation needs COUNT to be 1.
template <int TAPS, int STRIDE, int DILATION, int COUNT, int UNROLL, typename Items, int N>
POOL_FN void pool_slide(thread const Items& items, thread PoolState<N>* out) {
  // The cells that every window holds count as one, which leaves windows of LENGTH.
  constexpr int LAST_START = (COUNT - 1) * STRIDE;
  constexpr int CORE = TAPS > LAST_START ? TAPS - LAST_START : 1;
  constexpr int LENGTH = TAPS - CORE + 1;
  constexpr int SHARING = (LENGTH - 1) / STRIDE + 1;

  PoolState<N> cell[LAST_START + LENGTH];
  POOL_UNROLL
  for (int j = 0; j <= LAST_START; j++) cell[j] = pool_item(items, j);
  constexpr int LOOPED = CORE > UNROLL ? (CORE - 1) / UNROLL * UNROLL : 0;
  PoolState<N> core = cell[LAST_START];
  POOL_ROLLED
  for (int done = 0; done < LOOPED; done += UNROLL) {
    POOL_UNROLL
    for (int j = 1; j <= UNROLL; j++) {
      core = pool_combine(core, pool_item(items, LAST_START + (done + j) * DILATION));
    }
  }
  POOL_UNROLL
  for (int j = LOOPED + 1; j < CORE; j++) {
    core = pool_combine(core, pool_item(items, LAST_START + j * DILATION));
  }
  cell[LAST_START] = core;
  POOL_UNROLL
  for (int j = 1; j < LENGTH; j++) cell[LAST_START + j] = pool_item(items, LAST_START + CORE - 1 + j);

  POOL_UNROLL
  for (int first = 0; first < COUNT; first += SHARING) {
    const int last = pool_lesser(first + SHARING, COUNT) - 1, pivot = last * STRIDE;
    PoolState<N> run = cell[pivot];
    out[last] = run;
    POOL_UNROLL
    for (int back = 1; back < LENGTH; back++) {
      const int j = pivot - back;
      if (j < first * STRIDE) continue;
      run = pool_combine(cell[j], run);
      if (back % STRIDE == 0) out[j / STRIDE] = run;
    }
    POOL_UNROLL
    for (int ahead = 1; ahead < LENGTH; ahead++) {
      if (ahead == 1) run = cell[pivot + 1];
      if (ahead > 1) run = pool_combine(run, cell[pivot + ahead]);
      const int start = pivot + ahead - (LENGTH - 1);
      if (start >= first * STRIDE && start % STRIDE == 0) {
        out[start / STRIDE] = pool_combine(out[start / STRIDE], run);
      }
    }
  }
}

struct PoolRowCells {
  PoolLine<POOL_SOURCE> line;
  POOL_POSITION position;
};

POOL_FN PoolState<POOL_LANES> pool_item(thread const PoolRowCells& row, int j) {
  return pool_lift(pool_line_cell(row.line, j), row.position + j, 0, pool_is_real(row.line, j));
}

struct PoolPatchRows {
  thread const PoolParams* p;
  const POOL_SPACE POOL_SOURCE* source;
  PoolRows rows;
  PoolPlace at;
  int d;
};

// Row `i` of the patch, pooled along its length.
POOL_FN PoolState<POOL_ROW_LANES> pool_item(thread const PoolPatchRows& patch, int i) {
  thread const PoolParams& p = *patch.p;
  const int h = patch.at.h * POOL_STEP_H - p.shift_h + i;
  if (POOL_SKIPS_ROWS && !pool_within(h, p.h.size)) return pool_start<POOL_ROW_LANES>();
  PoolRowCells row;
  row.line = pool_line(p, patch.source, patch.rows, patch.at, patch.d, h, pool_padding());
  row.position = pool_position(p, patch.d, h, row.line.column);
  PoolState<POOL_LANES> windows[POOL_TILE_W];
  pool_slide<POOL_TAPS_W, POOL_STRIDE_W, POOL_DILATION_W, POOL_TILE_W, POOL_UNROLL_W>(row, windows);
  PoolState<POOL_ROW_LANES> joined;
  POOL_UNROLL
  for (int j = 0; j < POOL_TILE_W; j++) pool_set_state_part(joined, j * POOL_LANES, windows[j]);
  return joined;
}

POOL_FN void pool_slide_down(thread const PoolPatchRows& patch,
                             thread PoolState<POOL_ROW_LANES>* out) {
  pool_slide<POOL_TAPS_H, POOL_STRIDE_H, POOL_DILATION_H, POOL_TILE_H, POOL_UNROLL_H>(patch, out);
}

POOL_FN void pool_tile(thread const PoolParams& p, PoolBuffers b, PoolViews v, PoolPlace at) {
  PoolPatchRows patch = {&p, v.source, v.source_rows, at, 0};
  PoolState<POOL_ROW_LANES> tile[POOL_TILE_H];
#if POOL_RANK < 3
  pool_slide_down(patch, tile);
#else
  POOL_UNROLL
  for (int i = 0; i < POOL_TILE_H; i++) tile[i] = pool_start<POOL_ROW_LANES>();
  const PoolRange depth = pool_taps(p.d, at.d);
  POOL_ROLLED
  for (patch.d = depth.begin; patch.d < depth.end; patch.d += p.d.dilation) {
    PoolState<POOL_ROW_LANES> slice[POOL_TILE_H];
    pool_slide_down(patch, slice);
    POOL_UNROLL
    for (int i = 0; i < POOL_TILE_H; i++) tile[i] = pool_combine(tile[i], slice[i]);
  }
#endif
  POOL_UNROLL
  for (int i = 0; i < POOL_TILE_H; i++) {
#if POOL_HAS_TARGET
    pool_write_row(p, v.target, v.target_rows, at, i,
                   pool_finish(p, tile[i], at.d, at.h * POOL_TILE_H + i, at.w * POOL_TILE_W));
#endif
#if POOL_HAS_TAGS
    pool_write_row(p, v.tags, v.tags_rows, at, i, pool_finish_tags(tile[i]));
#endif
  }
}
