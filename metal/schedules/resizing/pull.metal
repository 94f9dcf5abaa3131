// Each target cell pulls from its few taps: a resize, or the gradient of a stretched one.
//
// A thread owns a few columns of the target's flat rows, whose taps across it keeps in registers,
// and marches down a band. It blends each source row once, and keeps the last few for its taps.
// All threads of a group are at the same row, in one plane or several.
//
// If a thread's lanes are too narrow for a store, it takes runs of adjacent columns that divide the
// row. Or rows collect in threadgroup memory, which keeps each element's place within its 16-byte
// chunk, and leave in whole chunks.
#pragma once
#include "schedules/resizing/ends.metal"

template <typename K>
struct PoolPullMemory {
  pool_vec<float, K::H::taps> weights[K::most_rows];  // for each target row
  int ready[K::most_rows + 4];                        // the steps after which it can be made
  int rows[K::most_rows * K::H::taps];                // the source row of each step
};

template <typename K>
struct PoolPullColumn {
  POOL_CONSTANT int taps = K::D::taps * K::W::taps;
  PoolPlace at, cell[taps];  // in the first row
  pool_index to, from[taps];
  float weight[taps];
  bool live;
  pool_vec<typename K::Value, K::lanes> above[K::H::taps];
};

// A plane is a slice of a sample. by_columns counts a row's vectors, padded to whole pieces.
template <typename K>
POOL_FN PoolPullColumn<K> pool_pull_column(thread const PoolResizeParams& p, PoolResizeBuffers<K> b,
                                           pool_index block, int slot) {
  PoolPullColumn<K> c;
  const pool_index planes = pool_index(p.samples) * p.target.d;
  const int vectors = p.target.w * p.by_vectors.value;
  pool_index plane = block * p.slots + slot;
  int column = pool_take_digit(plane, p.by_columns);
  c.live = slot < p.slots && column < vectors && plane < planes;
  column = c.live ? column : 0, plane = c.live ? plane : 0;
  const int channel = pool_take_digit(column, p.by_vectors) * K::lanes;
  const int d = pool_take_digit(plane, p.by_depth);
  c.at = PoolPlace{plane, d, 0, column, channel};
  c.to = pool_write_offset(p, c.at);
  if (K::stage) {
    const int planes_before = pool_quotient(slot, p.by_columns);
    c.to = planes_before * p.plane_pitch + (slot - planes_before * p.by_columns.value) * K::lanes;
  }
  const PoolTaps<K::D::taps> deep = pool_point_taps<typename K::D>(p.d, b.totals, d);
  const PoolTaps<K::W::taps> across = pool_point_taps<typename K::W>(p.w, b.totals, column);
  POOL_UNROLL
  for (int k = 0; k < PoolPullColumn<K>::taps; k++) {
    const int i = k / K::W::taps, j = k % K::W::taps;
    c.cell[k] = pool_moved(c.at, pool_clamp(deep.first + i, 0, p.source.d - 1), 0,
                           pool_clamp(across.first + j, 0, p.source.w - 1));
    c.from[k] = pool_read_offset(p, c.cell[k]);
    c.weight[k] = deep.weight[i] * across.weight[j];
  }
  POOL_UNROLL
  for (int k = 0; k < K::H::taps; k++) c.above[k] = pool_empty_sum<K::lanes>(typename K::Value());
  return c;
}

// The steps visit every source row under the band or, if that is fewer, each target row's own taps.
template <typename K>
POOL_FN void pool_plan_steps(thread const PoolResizeParams& p, PoolResizeBuffers<K> b, PoolThread t,
                             threadgroup PoolPullMemory<K>* memory, int top, int count) {
  typedef typename K::H H;
  if (t.index == 0) memory->ready[count] = -1;
  if (t.index >= count * H::taps) return;
  const int first = pool_first_knot<H>(p.h, top);
  const bool skips = pool_first_knot<H>(p.h, top + count - 1) - first > (count - 1) * H::taps;
  POOL_ROLLED
  for (int i = t.index; i < count * H::taps; i += t.group_size) {
    const int row = skips ? pool_first_knot<H>(p.h, top + i / H::taps) + i % H::taps : first + i;
    memory->rows[i] = pool_clamp(row, 0, p.source.h - 1);
  }
  POOL_ROLLED
  for (int i = t.index; i < count; i += t.group_size) {
    const PoolTaps<H::taps> taps = pool_point_taps<H>(p.h, b.totals, top + i);
    pool_vec<float, H::taps> weights;
    POOL_UNROLL
    for (int k = 0; k < H::taps; k++) pool_set(weights, k, taps.weight[k]);
    memory->weights[i] = weights;
    memory->ready[i] = (skips ? i * H::taps : taps.first - first) + H::taps;
  }
}

// Where a group's march stands.
template <typename K>
struct PoolPullMarch {
  int top, row, stop;  // the band's first row; within it, the next and the stage's end
  int done, due;       // steps taken, and those that the next row needs
  threadgroup typename K::Target* staged;  // the next row
};

// A store sees one cell at a time. Without one, neighbours round together.
template <typename K>
POOL_FN pool_vec<typename K::Target, K::run * K::lanes> pool_blend_run(
    thread const PoolResizeParams& p, PoolResizeBuffers<K> b, thread const PoolPullColumn<K>* run,
    pool_vec<float, K::H::taps> weights, int h) {
  pool_vec<typename K::Value, K::run * K::lanes> sums;
  pool_vec<typename K::Target, K::run * K::lanes> results;
  POOL_UNROLL
  for (int i = 0; i < K::run; i++) {
    pool_vec<typename K::Value, K::lanes> sum = pool_empty_sum<K::lanes>(typename K::Value());
    POOL_UNROLL
    for (int k = 0; k < K::H::taps; k++) {
      const float weight = K::H::taps > 1 ? pool_get(weights, k) : 1.0f;
      sum = pool_with_term<K::H::sparing>(sum, weight, run[i].above[k]);
    }
    const PoolPlace at = pool_moved(run[i].at, run[i].at.d, h, run[i].at.w);
    pool_set_part(sums, i * K::lanes, sum);
    pool_set_part(results, i * K::lanes, pool_resize_stored(p, b, at, sum));
  }
  if (K::Store::identity && !K::saturates) return pool_convert(sums, typename K::Target());
  return results;
}

template <typename K>
POOL_FN void pool_make_rows(thread const PoolResizeParams& p, PoolResizeBuffers<K> b,
                            const threadgroup PoolPullMemory<K>* memory, thread PoolPullMarch<K>& m,
                            thread const PoolPullColumn<K>* columns) {
  typedef pool_vec<typename K::Target, K::run * K::lanes> Results;
  POOL_ROLLED
  while (m.due == m.done) {
    const pool_vec<float, K::H::taps> weights = memory->weights[m.row];
    const int h = m.top + m.row++;
    m.due = !K::stage || m.row < m.stop ? memory->ready[m.row] : -1;
    const pool_index row = pool_index(h) * (p.target.w * p.cell_pitch);
    POOL_UNROLL
    for (int i = 0; i < K::columns; i += K::run) {
      thread const PoolPullColumn<K>& c = columns[i];
      const Results results = pool_blend_run(p, b, columns + i, weights, h);
      if (c.live && K::stage) *(threadgroup Results*)(m.staged + c.to) = results;
      if (c.live && !K::stage) pool_store(b.target + pool_joined(row, c.to), results);
    }
    if (K::stage) m.staged += p.row_pitch;
  }
}

// Takes the next few steps, with all their loads in flight together.
template <typename K>
POOL_FN void pool_pull_batch(thread const PoolResizeParams& p, PoolResizeBuffers<K> b,
                             const threadgroup PoolPullMemory<K>* memory,
                             thread PoolPullMarch<K>& m, thread PoolPullColumn<K>* columns,
                             int steps) {
  constexpr int TAPS = PoolPullColumn<K>::taps;
  constexpr bool SPARING = K::D::sparing || K::W::sparing;
  pool_vec<typename K::Source, K::lanes> cells[K::batch][K::columns * TAPS];
  int rows[K::batch];
  POOL_UNROLL
  for (int u = 0; u < K::batch; u++) {
    rows[u] = memory->rows[pool_lesser(m.done + u, steps - 1)];
    const pool_index row = pool_index(rows[u]) * (p.source.w * p.channels);
    POOL_UNROLL
    for (int i = 0; i < K::columns * TAPS; i++) {
      cells[u][i] =
          pool_load<K::lanes>(b.source + pool_joined(row, columns[i / TAPS].from[i % TAPS]));
    }
  }
  POOL_UNROLL
  for (int u = 0; u < K::batch; u++) {
    if (u > 0 && m.done == steps) return;
    POOL_UNROLL
    for (int i = 0; i < K::columns; i++) {
      thread PoolPullColumn<K>& c = columns[i];
      pool_vec<typename K::Value, K::lanes> sum = pool_empty_sum<K::lanes>(typename K::Value());
      POOL_UNROLL
      for (int k = 0; k < TAPS; k++) {
        const PoolPlace at = pool_moved(c.at, c.cell[k].d, rows[u], c.cell[k].w);
        const auto term = pool_resize_loaded(p, b, at, cells[u][i * TAPS + k]);
        sum = pool_with_term<SPARING>(sum, c.weight[k], term);
      }
      POOL_UNROLL
      for (int k = 1; k < K::H::taps; k++) c.above[k - 1] = c.above[k];
      c.above[K::H::taps - 1] = sum;
    }
    m.done++;
    pool_make_rows(p, b, memory, m, columns);
  }
}

// `count` runs of the target, `stride` apart from `start` on, and `pitch` apart in the stage.
struct PoolStagedRuns {
  pool_index start, stride;
  int count, length, pitch;
};

// A group holds a piece of each row of one plane, or whole rows of several.
template <typename K>
POOL_FN PoolStagedRuns pool_staged_runs(thread const PoolResizeParams& p, pool_index block, int top,
                                        int rows) {
  const int row = p.target.w * p.channels;
  pool_index plane = block * p.slots;
  const int column = pool_take_digit(plane, p.by_columns) * K::lanes;
  PoolPlace corner = {plane, 0, top, 0, column};
  corner.d = pool_take_digit(corner.sample, p.by_depth);
  const pool_index start = pool_write_offset(p, corner);
  const int piece = pool_lesser(p.slots * K::lanes, row - column);
  if (p.slots < p.by_columns.value) return PoolStagedRuns{start, row, rows, piece, p.row_pitch};
  const int planes =
      int(pool_lesser(pool_index(p.planes), pool_index(p.samples) * p.target.d - plane));
  if (rows == p.target.h) return PoolStagedRuns{start, 0, 1, planes * rows * row, 0};
  return PoolStagedRuns{start, pool_index(p.target.h) * row, planes, rows * row, p.plane_pitch};
}

// A team of threads to a run. The chunks at its ends are shared, so they go element by element.
template <typename E>
POOL_FN void pool_unstage(thread const PoolResizeParams& p, PoolThread t, device E* target,
                          const threadgroup E* stage, PoolStagedRuns runs) {
  constexpr int CHUNK = 16 / sizeof(E);
  const int team = p.by_team.value, teams = pool_quotient(t.group_size, p.by_team);
  int run = t.index;
  const int lane = pool_take_digit(run, p.by_team);
  if (run >= teams) return;
  POOL_ROLLED
  for (; run < runs.count; run += teams) {
    const pool_index start = runs.start + run * runs.stride;
    device E* to = target + start;
    const threadgroup E* from = stage + run * runs.pitch;
    const int head = pool_lesser(int(-start & (CHUNK - 1)), runs.length);
    const int tail = runs.length - ((runs.length - head) & (CHUNK - 1));
    // Each eight threads fill one cache line.
    const int first = lane * CHUNK - int(start & (8 * CHUNK - 1));
    POOL_ROLLED
    for (int i = first < 0 ? first + team * CHUNK : first; i < tail; i += team * CHUNK) {
      pool_store(to + i, *(const threadgroup pool_vec<E, CHUNK>*)(from + i));
    }
    POOL_ROLLED
    for (int i = lane; i < head + runs.length - tail; i += team) {
      const int edge = i < head ? i : tail + i - head;
      to[edge] = from[edge];
    }
  }
}

template <typename K>
POOL_FN void pool_pull(thread const PoolResizeParams& p, PoolResizeBuffers<K> b, PoolThread t) {
  typedef typename K::Target Target;
  threadgroup PoolPullMemory<K>* memory =
      (threadgroup PoolPullMemory<K>*)(t.memory + K::stage / 16);
  pool_index block = t.group;
  PoolPullMarch<K> m = {};
  m.top = pool_take_digit(block, p.by_bands) * p.band;
  const int count = pool_lesser(p.band, p.target.h - m.top);
  if (block * p.slots >= pool_index(p.samples) * p.target.d * p.by_columns.value) return;
  pool_plan_steps(p, b, t, memory, m.top, count);
  PoolPullColumn<K> columns[K::columns];
  POOL_UNROLL
  for (int i = 0; i < K::columns; i++) {
    columns[i] = pool_pull_column(p, b, block, pool_slot<K, K::run>(t, i));
  }
  POOL_ROLLED
  while (m.row < count) {
    pool_barrier();
    const int rows = K::stage ? pool_lesser(p.stage_rows, count - m.row) : count;
    const PoolStagedRuns runs = pool_staged_runs<K>(p, block, m.top + m.row, rows);
    threadgroup Target* stage =
        (threadgroup Target*)t.memory + (runs.start & (16 / sizeof(Target) - 1));
    m.staged = stage, m.stop = m.row + rows, m.due = memory->ready[m.row];
    const int steps = memory->ready[m.stop - 1];
    if (K::stage) pool_make_rows(p, b, memory, m, columns);
    POOL_ROLLED
    while (m.done < steps) pool_pull_batch(p, b, memory, m, columns, steps);
    if (!K::stage) return;
    pool_barrier();
    pool_unstage(p, t, b.target, stage, runs);
  }
}
