// A team of threads shares each window, and adds up in threadgroup memory.
//
// When there are too few windows to fill the GPU, each is also cut into parts. Those are stored
// unfinished (K::partial), and a second launch puts them together.
#pragma once
#include "common/forward.metal"
#include "common/teams.metal"
#include "common/staging.metal"

// One row of a window. `first` and `tap` are those of column 0.
template <typename Rows>
struct PoolWindowRow {
  Rows rows;
  typename Rows::Index index;
  PoolPlace first;
  pool_index tap;
};

// The states of N channels of one cell or, if K::chunked, of N cells along the row.
template <typename K, typename Rows, int N>
POOL_FN PoolStates<K, N> pool_lift_read(thread const PoolParams& p, PoolBuffers<K> b,
                                       PoolWindowRow<Rows> row, int column,
                                       pool_vec<typename K::Source, N> cells, bool real) {
  PoolPlace at = pool_moved(row.first, row.first.d, row.first.h, column);
  if (!K::chunked) return pool_lift(p, b, at, cells, row.tap + column, real);
  PoolStates<K, N> s;
  POOL_UNROLL
  for (int i = 0; i < N; i++, at.w++) {
    pool_set_part(s, i, pool_lift(p, b, at, pool_part<1>(cells, i), row.tap + at.w, real));
  }
  return s;
}

// Adds the reads that lie `step` columns apart. Loads go in batches so that several are in flight,
// and so that a long sum loses less to rounding.
template <int BATCH, typename K, typename Rows, int N>
POOL_FN void pool_add_batches(thread const PoolParams& p, PoolBuffers<K> b, PoolWindowRow<Rows> row,
                              PoolRange columns, int step, thread PoolStates<K, N>& s) {
  typedef typename Rows::Index Index;
  POOL_ROLLED
  for (int w = columns.begin; w < columns.end; w += BATCH * step) {
    pool_vec<typename K::Source, N> cells[BATCH];
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      const int column = w + i * step;
      const Index index = row.index + Index(column) * p.channels;
      cells[i] = pool_splat<N>(pool_padding(b));
      if (column < columns.end) cells[i] = pool_read<N>(row.rows, index);
    }
    PoolStates<K, N> batch = pool_lift_read(p, b, row, w, cells[0], true);
    POOL_UNROLL
    for (int i = 1; i < BATCH; i++) {
      const int column = w + i * step;
      batch = pool_combine(b.reducer, batch,
                           pool_lift_read(p, b, row, column, cells[i], column < columns.end));
    }
    s = pool_combine(b.reducer, s, batch);
  }
}

template <typename K, typename Rows, int N>
POOL_FN void pool_accumulate(thread const PoolParams& p, PoolBuffers<K> b, PoolWindowRow<Rows> row,
                             PoolRange columns, int step, thread PoolStates<K, N>& s) {
  if (pool_is_wary()) return pool_add_batches<1>(p, b, row, columns, step, s);
  pool_add_batches<K::batch>(p, b, row, columns, step, s);
}

// Whole chunks by address, and the cells before and after them one by one.
template <typename K, typename Rows>
POOL_FN void pool_accumulate_chunks(thread const PoolParams& p, PoolBuffers<K> b,
                                    PoolWindowRow<Rows> row, PoolRange columns, int lane,
                                    thread PoolStates<K, K::read_width>& chunks,
                                    thread PoolStates<K, K::lanes>& total) {
  constexpr int WIDTH = K::read_width;
  const int lanes = p.by_columns.value;
  const int skew = int(-(row.index + columns.begin + pool_misalignment<WIDTH>(b.source)) & (WIDTH - 1));
  const int head = pool_lesser(columns.begin + skew, columns.end);
  const int tail = columns.end - ((columns.end - head) & (WIDTH - 1));
  const PoolRange body = {head + lane * WIDTH, tail};
  pool_accumulate(p, b, row, body, lanes * WIDTH, chunks);
  POOL_ROLLED
  for (int w = columns.begin + lane; w < columns.end - (tail - head); w += lanes) {
    const int column = w < head ? w : w + (tail - head);
    const auto cell = pool_read<K::lanes>(row.rows, row.index + column);
    total = pool_combine(b.reducer, total, pool_lift_read(p, b, row, column, cell, true));
  }
}

// One lane's share of a window. The lanes of all its parts form row_lanes rows of by_columns.
template <typename K, typename Rows>
POOL_FN PoolStates<K, K::lanes> pool_lane_total(thread const PoolParams& p, PoolBuffers<K> b,
                                                Rows source, PoolPlace at, int lane) {
  const int column_lane = pool_take_digit(lane, p.by_columns);
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h),
                  columns = pool_taps(p.w, at.w);
  const PoolRange mine = {columns.begin + column_lane * p.w.dilation, columns.end};
  const int step = p.by_columns.value * p.w.dilation;
  const PoolPlace corner = pool_corner(p, at);
  PoolStates<K, K::lanes> total = pool_start<K::lanes>(b.reducer);
  PoolStates<K, K::read_width> chunks = pool_start<K::read_width>(b.reducer);
  for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
    POOL_ROLLED
    for (int h = rows.begin + lane * p.h.dilation; h < rows.end; h += p.row_lanes * p.h.dilation) {
      const PoolWindowRow<Rows> row = {
          source, pool_row_index(source, pool_source_row(p, at.sample, d, h), at.channel),
          pool_moved(at, d, h, 0), pool_tap(p, d - corner.d, h - corner.h, -corner.w)};
      if (K::chunked) {
        pool_accumulate_chunks(p, b, row, columns, column_lane, chunks, total);
      } else {
        pool_accumulate(p, b, row, mine, step, total);
      }
    }
  }
  POOL_UNROLL
  for (int i = 0; i < (K::chunked ? K::read_width : 0); i++) {
    total = pool_merge(b.reducer, total, pool_part<K::lanes>(chunks, i));
  }
  return total;
}

// Every thread of the group must call this.
template <typename K>
POOL_FN void pool_store_team(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t, bool busy,
                             PoolPlace at, int part, int lane, PoolStates<K, K::lanes> total) {
  typedef PoolStates<K, K::lanes> Total;
  typedef typename K::Reducer::State State;
  static_assert(sizeof(State) == K::state_bytes, "the planner has the wrong size for a state");
  threadgroup Total* totals = (threadgroup Total*)(t.memory + p.scratch_slot);
  if (!busy) lane = p.by_team.value;
  const int threads = p.by_team.value * p.by_adjacent.value;
  const bool aligned = (threads & (pool_simd_width - 1)) == 0 || (threads & (threads - 1)) == 0;
  const bool shuffles = aligned && (t.group_size & (pool_simd_width - 1)) == 0;
  const PoolTeam team = {lane, p.by_team.value, p.by_adjacent.value, shuffles};
  total = pool_merge_team<false>(b.reducer, team, totals + t.index, 0, total);
  if (lane != 0) return;
  if (K::partial) {
    const pool_index offset = part * pool_target_elements(p) + pool_target_offset(p, at);
    pool_store((device State*)b.partial + offset, total);
  } else {
    pool_store_window(p, b, at, total);
  }
}

template <typename K>
POOL_FN void pool_reduce(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  const PoolTeamMember me = pool_team_member(p, t);
  pool_index group = t.group;
  const int part = pool_take_digit(group, p.by_parts);
  const PoolPlace at = pool_place<K::lanes>(p, group * p.items_per_group + me.item);
  const bool busy = me.item < p.items_per_group && at.sample < p.samples;
  PoolStates<K, K::lanes> total = pool_start<K::lanes>(b.reducer);
  if (busy) {
    const auto source = pool_device_rows(b.source, p.w.size, p.channels);
    total = pool_lane_total(p, b, source, at, part * p.by_team.value + me.lane);
  }
  pool_store_team(p, b, t, busy, at, part, me.lane, total);
}

// The second launch: a team merges the parts of each window.
template <typename K>
POOL_FN void pool_merge_parts(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  typedef typename K::Reducer::State State;
  const PoolTeamMember me = pool_team_member(p, t);
  const PoolPlace at = pool_place<K::lanes>(p, t.group * p.items_per_group + me.item);
  const bool busy = me.item < p.items_per_group && at.sample < p.samples;
  PoolStates<K, K::lanes> total = pool_start<K::lanes>(b.reducer);
  for (int part = me.lane; busy && part < p.by_parts.value; part += p.by_team.value) {
    const pool_index offset = part * pool_target_elements(p) + pool_target_offset(p, at);
    total = pool_merge(b.reducer, total, pool_load<K::lanes>((const device State*)b.parts + offset));
  }
  pool_store_team(p, b, t, busy, at, 0, me.lane, total);
}

// Short rows that wide loads do not divide are copied to threadgroup memory first.
template <typename K>
POOL_FN void pool_staged_reduce(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  const PoolTeamMember me = pool_team_member(p, t);
  const PoolZone windows = pool_group_zone(p, t.group);
  if (windows.samples.begin == p.samples) return;
  const auto source = pool_stage_windows(p, t, b.source, windows);
  const PoolPlace at = pool_place_in_zone(p, windows, me.item);
  const bool busy =
      at.sample < windows.samples.end && at.d < p.d.out && at.h < p.h.out && at.w < p.w.out;
  PoolStates<K, 1> total = pool_start<1>(b.reducer);
  if (busy) total = pool_lane_total(p, b, source, at, me.lane);
  pool_store_team(p, b, t, busy, at, 0, me.lane, total);
}
