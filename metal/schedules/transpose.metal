// Turns samples of (rows, columns) into (columns, rows), a square of K::side at a time, through
// threadgroup memory so that both the loads and the stores coalesce.
#pragma once
#include "common/threads.metal"

struct PoolTransposeParams {
  int samples, rows, columns;
  PoolDivisor by_across, by_down;
};

template <typename K>
struct PoolTransposeBuffers {
  const device typename K::Target* source;
  device typename K::Target* target;
};

template <typename K>
POOL_FN void pool_transpose(thread const PoolTransposeParams& p, PoolTransposeBuffers<K> b,
                            PoolThread t) {
  typedef typename K::Target Element;
  constexpr int STEP = K::threads / K::side, TURNS = K::side / STEP;
  pool_index sample = t.group;
  const int left = pool_take_digit(sample, p.by_across) * K::side;
  const int top = pool_take_digit(sample, p.by_down) * K::side;
  if (sample >= p.samples) return;
  const int lane = t.index % K::side, line = t.index / K::side;
  threadgroup Element* square = (threadgroup Element*)t.memory;

  // Past the edge, the nearest cell is read, so that no branch separates the loads.
  const device Element* from =
      b.source + (sample * p.rows * p.columns + pool_lesser(left + lane, p.columns - 1));
  Element cells[TURNS];
  POOL_UNROLL
  for (int i = 0; i < TURNS; i++) {
    cells[i] = from[pool_index(pool_lesser(top + line + i * STEP, p.rows - 1)) * p.columns];
  }
  POOL_UNROLL
  for (int i = 0; i < TURNS; i++) square[(line + i * STEP) * K::pitch + lane] = cells[i];
  pool_barrier();
  if (top + lane >= p.rows) return;
  device Element* to = b.target + (sample * p.rows * p.columns + top + lane);
  POOL_UNROLL
  for (int i = 0; i < TURNS; i++) {
    const int column = line + i * STEP;
    if (left + column < p.columns)
      to[pool_index(left + column) * p.rows] = square[lane * K::pitch + column];
  }
}
