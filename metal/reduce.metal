// The reduce variant: a team of threads shares each window, and adds up in threadgroup memory.
//
// A thread's index is (item, lane in the team, adjacent item), the last running fastest: adjacent
// items are neighbouring channels, so their loads coalesce. When there are too few windows to fill
// the GPU, each is also cut into parts. Those are stored unfinished (POOL_PARTIAL), and a second
// launch (POOL_MERGING) puts them together.

typedef PoolState<POOL_LANES> PoolTotal;

template <int N>
POOL_FN pool_vec<POOL_SOURCE, N> pool_read_any(const POOL_SPACE POOL_SOURCE* data, pool_index index,
                                               bool aligned) {
  if (aligned) return pool_read<N>(data, index, true, pool_padding());
  pool_vec<POOL_SOURCE, N> cells;
  POOL_UNROLL
  for (int i = 0; i < N; i++) pool_set(cells, i, data[index + i]);
  return cells;
}

// Adds the cells, or runs of N cells along the row, that lie `step` columns apart. Loads go in
// batches so that several are in flight, and so that a long sum loses less to rounding.
template <int N, bool ALIGNED>
POOL_FN void pool_accumulate(thread const PoolParams& p, PoolViews v, pool_index index,
                             POOL_POSITION position, PoolRange columns, int step,
                             thread PoolState<N>& s) {
  POOL_ROLLED
  for (int w = columns.begin; w < columns.end; w += POOL_BATCH * step) {
    pool_vec<POOL_SOURCE, N> cells[POOL_BATCH];
    POOL_UNROLL
    for (int i = 0; i < POOL_BATCH; i++) {
      const int column = w + i * step;
      cells[i] = pool_splat<N>(pool_padding());
      if (column < columns.end) {
        cells[i] = pool_read_any<N>(v.source, index + pool_index(column) * p.channels, ALIGNED);
      }
    }
    PoolState<N> batch = pool_lift(cells[0], position + w, POOL_CHUNKED, true);
    POOL_UNROLL
    for (int i = 1; i < POOL_BATCH; i++) {
      const int column = w + i * step;
      batch = pool_combine(batch,
                           pool_lift(cells[i], position + column, POOL_CHUNKED, column < columns.end));
    }
    s = pool_combine(s, batch);
  }
}

#if POOL_MERGING
POOL_FN PoolTotal pool_lane_total(thread const PoolParams& p, PoolBuffers b, PoolViews v,
                                  PoolPlace at, int lane) {
  PoolTotal total = pool_start<POOL_LANES>();
  for (int part = lane; part < p.row_lanes; part += p.by_team.value) {
    const POOL_OFFSET offset = part * pool_target_elements(p) + pool_target_offset(p, at);
    PoolTotal partial;
    partial.value = pool_load<POOL_LANES>(b.source + offset);
#if POOL_TAGGED
    partial.tag = pool_load<POOL_LANES>(b.key + offset);
#endif
    total = pool_merge(total, partial);
  }
  return total;
}
#else
// One lane's share of a window. The lanes of all its parts form row_lanes rows of by_columns.
POOL_FN PoolTotal pool_lane_total(thread const PoolParams& p, PoolBuffers b, PoolViews v,
                                  PoolPlace at, int lane) {
  const int column_lane = pool_take_digit(lane, p.by_columns), lanes = p.by_columns.value;
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h),
                  columns = pool_taps(p.w, at.w);
  PoolTotal total = pool_start<POOL_LANES>();
#if POOL_CHUNKED
  PoolState<POOL_READ_WIDTH> chunks = pool_start<POOL_READ_WIDTH>();
#endif
  for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
    POOL_ROLLED
    for (int h = rows.begin + lane * p.h.dilation; h < rows.end; h += p.row_lanes * p.h.dilation) {
      const pool_index index =
          pool_row_index(v.source_rows, pool_source_row(p, at.sample, d, h), at.channel);
      const POOL_POSITION position = pool_position(p, d, h, 0);
#if POOL_CHUNKED
      // Whole chunks by address, and the cells before and after them one by one.
      constexpr int WIDTH = POOL_READ_WIDTH;
      const int skew = int(-(index + columns.begin + pool_misalignment<WIDTH>(b.source)) & (WIDTH - 1));
      const int head = pool_lesser(columns.begin + skew, columns.end);
      const int tail = columns.end - ((columns.end - head) & (WIDTH - 1));
      const PoolRange body = {head + column_lane * WIDTH, tail};
      pool_accumulate<WIDTH, true>(p, v, index, position, body, lanes * WIDTH, chunks);
      POOL_ROLLED
      for (int w = columns.begin + column_lane; w < columns.end - (tail - head); w += lanes) {
        const int column = w < head ? w : w + (tail - head);
        const pool_vec<POOL_SOURCE, 1> cell = pool_load<1>(b.source + (index + column));
        total = pool_combine(total, pool_lift(cell, position + column, 0, true));
      }
#else
      const PoolRange mine = {columns.begin + column_lane * p.w.dilation, columns.end};
      if (POOL_STAGED || pool_misalignment<POOL_LANES>(b.source) == 0) {
        pool_accumulate<POOL_LANES, true>(p, v, index, position, mine, lanes * p.w.dilation, total);
      } else {
        pool_accumulate<POOL_LANES, false>(p, v, index, position, mine, lanes * p.w.dilation, total);
      }
#endif
    }
  }
#if POOL_CHUNKED
  POOL_UNROLL
  for (int i = 0; i < POOL_READ_WIDTH; i++) total = pool_merge(total, pool_state_part<1>(chunks, i));
#endif
  return total;
}
#endif

// Halves the team until its first lane holds the total. Every thread of the group must call this.
POOL_FN PoolTotal pool_team_total(thread const PoolParams& p, PoolThread t, PoolTotal total,
                                  int lane) {
  threadgroup PoolTotal* totals = (threadgroup PoolTotal*)(t.memory + p.target_offset);
  for (int lanes = p.by_team.value; lanes > 1;) {
    const int kept = (lanes + 1) / 2;
    if (lane >= kept && lane < lanes) totals[t.index] = total;
    pool_barrier();
    if (lane + kept < lanes) total = pool_merge(total, PoolTotal(totals[t.index + kept * p.by_adjacent.value]));
    lanes = kept;
  }
  return total;
}

POOL_FN void pool_reduce(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  int rest = t.index;
  const int adjacent = pool_take_digit(rest, p.by_adjacent);
  int lane = pool_take_digit(rest, p.by_team);
  const int item = rest * p.by_adjacent.value + adjacent;
#if POOL_STAGED
  const PoolBox outputs = pool_group_box(p, t.group);
  if (outputs.samples.begin == p.samples) return;
  const PoolViews v = pool_stage_windows(p, b, t, outputs);
  const PoolPlace at = pool_place_in_box(p, outputs, item);
  const int part = 0;
  const bool busy = at.sample < outputs.samples.end && at.d < p.d.out && at.h < p.h.out && at.w < p.w.out;
#else
  const PoolViews v = pool_device_views(p, b);
  POOL_ITEM group = t.group;
  const int part = pool_take_digit(group, p.by_parts);
  const PoolPlace at = pool_place(p, group * p.items_per_group + item);
  const bool busy = item < p.items_per_group && at.sample < p.samples;
#endif
  PoolTotal total = pool_start<POOL_LANES>();
  if (busy) total = pool_lane_total(p, b, v, at, part * p.by_team.value + lane);
  // A lane past the team's end neither gives nor takes.
  if (!busy) lane = p.by_team.value;
  total = pool_team_total(p, t, total, lane);
  if (lane == 0) {
    pool_store_window(p, b, part * pool_target_elements(p) + pool_target_offset(p, at), total, at);
  }
}
