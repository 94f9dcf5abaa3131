// Runs gather.metal over the grid. A thread takes POOL_RUN neighbouring items of POOL_LANES
// channels each, so that it stores a whole vector in either layout.

POOL_FN void pool_gather_run(thread const PoolParams& p, PoolBuffers b, POOL_ITEM first) {
  constexpr int WIDTH = POOL_RUN * POOL_LANES;
  pool_vec<float, WIDTH> run;
  POOL_UNROLL
  for (int i = 0; i < POOL_RUN; i++) {
    PoolPlace at = pool_place(p, first + i);
    at.sample = pool_lesser(at.sample, POOL_ITEM(p.samples - 1));
    pool_set_part(run, i * POOL_LANES, pool_gather_cell<true>(p, b, at, pool_cell(p, b, at)));
  }
  const pool_vec<POOL_TARGET, WIDTH> result = pool_round<POOL_TARGET>(run);
  const POOL_OFFSET offset = POOL_OFFSET(first) * POOL_LANES;
  const POOL_OFFSET left = pool_target_elements(p) - offset;
  if (left >= WIDTH) {
    pool_store(b.target + offset, result);
  } else {
    POOL_UNROLL
    for (int i = 0; i < WIDTH; i++) {
      if (i < left) b.target[offset + i] = pool_get(result, i);
    }
  }
}

POOL_FN void pool_gather_runs(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  if (pool_handled_misaligned<POOL_LANES>(p, b, t)) return;
  // A single store is too little work to pay for starting a thread.
  POOL_ROLLED
  for (int turn = 0; turn < POOL_TURNS; turn++) {
    pool_gather_run(p, b, ((t.group * POOL_TURNS + turn) * t.group_size + t.index) * POOL_RUN);
  }
}
