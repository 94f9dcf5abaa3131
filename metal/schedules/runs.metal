// Reduces runs of tokens. K::Reducer finishes with a PoolOutcome.
//
// A thread's index is (item, lane in the team, adjacent channels). An item that is too long for its
// team waits until the whole group can take it. Runs too long for a group take two launches: the
// first (K::partial) reduces blocks of tokens, each for the run that holds its first token, and the
// second (K::merging) puts those together, and reduces the runs that are no longer than a block.
#pragma once
#include "common/teams.metal"
#include "geometry/runs.metal"

template <typename K>
using PoolRunTotals = PoolStates<K, K::lanes>;

template <int BATCH, typename K>
POOL_FN void pool_add_tokens(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolRun run,
                             int channel, int lane, int team, thread PoolRunTotals<K>& totals) {
  typename K::Reducer reducers[K::lanes];
  POOL_UNROLL
  for (int c = 0; c < K::lanes; c++) reducers[c] = pool_channel_reducer(p, b, run, channel + c);
  POOL_ROLLED
  for (int first = run.tokens.begin + lane; first < run.tokens.end; first += BATCH * team) {
    PoolTokens<K, K::lanes> read[BATCH];
    int positions[BATCH];
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) positions[i] = pool_token_position(p, b, run, first + i * team);
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      read[i] = pool_read_token<K::lanes>(p, b, run, first + i * team, positions[i], channel);
    }
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      if (read[i].weight == pool_no_weight<K>()) continue;
      const auto values = pool_token_values(p, b, run, positions[i], channel, read[i].values);
      POOL_UNROLL
      for (int c = 0; c < K::lanes; c++) {
        const PoolToken token = pool_token_lane(read[i], values, c, positions[i]);
        if (K::weights == POOL_CELL_WEIGHTS && token.weight == pool_no_weight<K>()) continue;
        totals.lane[c] = pool_include(reducers[c], totals.lane[c], token);
      }
      if (K::weights != POOL_CELL_WEIGHTS) pool_share_weights(b.reducer, totals);
    }
  }
}

// With one channel, wide loads run along the tokens. The tokens before the first whole chunk and
// after the last go one by one.
template <typename K>
POOL_FN void pool_add_chunks(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolRun run,
                             int lane, int team, thread PoolRunTotals<K>& totals) {
  constexpr int WIDTH = K::chunk;
  const PoolRange all = run.tokens;
  const device typename K::Source* row = b.source + run.row * p.length;
  const pool_index start = run.row * p.length + all.begin + pool_misalignment<WIDTH>(b.source);
  const int head = pool_lesser(all.begin + int(-start & (WIDTH - 1)), all.end);
  const int tail = all.end - ((all.end - head) & (WIDTH - 1)), step = team * WIDTH;
  const auto reducer = pool_channel_reducer(p, b, run, 0);
  run.tokens = PoolRange{all.begin, head};
  pool_add_tokens<1>(p, b, run, 0, lane, team, totals);
  POOL_ROLLED
  for (int first = head + lane * WIDTH; first < tail; first += K::batch * step) {
    pool_vec<typename K::Source, WIDTH> values[K::batch] = {};
    pool_vec<typename K::Weight, WIDTH> weights[K::batch];
    bool wanted[K::batch];
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      weights[i] =
          pool_chunk_weights<WIDTH>(p, b, run, pool_lesser(first + i * step, tail - WIDTH));
    }
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      bool any = K::weights != POOL_MASK;
      POOL_UNROLL
      for (int c = 0; c < WIDTH; c++) any |= float(pool_get(weights[i], c)) != 0.0f;
      wanted[i] = any && first + i * step < tail;
      if (wanted[i]) values[i] = pool_load_aligned<WIDTH>(row + first + i * step);
    }
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      if (!wanted[i]) continue;
      POOL_UNROLL
      for (int c = 0; c < WIDTH; c++) {
        const int position = first + i * step + c;
        const auto value = pool_token_values(p, b, run, position, 0, pool_part<1>(values[i], c));
        const PoolToken token =
            pool_token<K>(float(pool_get(value, 0)), float(pool_get(weights[i], c)), position);
        if (K::weights == POOL_UNWEIGHTED || token.weight != pool_no_weight<K>()) {
          totals.lane[0] = pool_include(reducer, totals.lane[0], token);
        }
      }
    }
  }
  run.tokens = PoolRange{tail, all.end};
  pool_add_tokens<1>(p, b, run, 0, lane, team, totals);
}

// An item's run, narrowed to the tokens that this launch reads, and the blocks that it merges.
struct PoolRunItem {
  PoolRun run;
  PoolRange blocks;
};

template <typename K>
POOL_FN PoolRunItem pool_run_item(thread const PoolRunParams& p, PoolRunBuffers<K> b,
                                  pool_index number) {
  const int block = p.by_block.value;
  PoolRunItem item = {};
  if (K::partial) {
    const int first = pool_take_digit(number, p.by_blocks) * block;
    const int next = K::packed    ? pool_next_offset(p, pool_offsets(p, b, number), first, 0)
                     : K::windows ? pool_quotient(first, p.by_stride) + 1
                                  : 0;
    item.run = pool_run_before(p, b, number, next);
    const PoolRange all = item.run.tokens;
    item.run.tokens = PoolRange{0, 0};
    if (!pool_holds(all, first) || all.end - all.begin <= block) return item;
    // A run's first block also takes the tokens before it.
    item.run.tokens = PoolRange{first - all.begin < block ? all.begin : first,
                                first + pool_lesser(all.end - first, block)};
    return item;
  }
  const int segment = pool_take_digit(number, p.by_segments);
  item.run = pool_run(p, b, number, segment);
  const PoolRange all = item.run.tokens;
  if (K::merging && all.end - all.begin > block) {
    item.blocks = PoolRange{pool_quotient(all.begin + block - 1, p.by_block),
                            pool_quotient(all.end + block - 1, p.by_block)};
    item.run.tokens.end = all.begin;
  }
  return item;
}

template <typename K>
POOL_FN void pool_add_blocks(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolRunItem item,
                             int channel, int lane, int team, thread PoolRunTotals<K>& totals) {
  typedef typename K::Reducer::State State;
  constexpr int BATCH = K::lanes * K::state_words > 16 ? 1 : 2;
  const device State* row =
      (const device State*)b.parts + item.run.row * p.by_blocks.value * p.channels;
  POOL_ROLLED
  for (int first = item.blocks.begin + lane; first < item.blocks.end; first += BATCH * team) {
    pool_vec<State, K::lanes> parts[BATCH];
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      const pool_index block = pool_lesser(first + i * team, item.blocks.end - 1);
      parts[i] = pool_load<K::lanes>(row + (block * p.channels + channel));
    }
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      if (first + i * team < item.blocks.end) totals = pool_merge(b.reducer, totals, parts[i]);
    }
  }
}

template <typename K>
POOL_FN PoolRunTotals<K> pool_lane_totals(thread const PoolRunParams& p, PoolRunBuffers<K> b,
                                          PoolRunItem item, int channel, int lane, int team) {
  PoolRunTotals<K> totals = pool_start<K::lanes>(b.reducer);
  if (K::chunk > 1) {
    pool_add_chunks(p, b, item.run, lane, team, totals);
  } else if (pool_is_wary()) {
    pool_add_tokens<1>(p, b, item.run, channel, lane, team, totals);
  } else {
    pool_add_tokens<K::batch>(p, b, item.run, channel, lane, team, totals);
  }
  if (K::merging) pool_add_blocks(p, b, item, channel, lane, team, totals);
  return totals;
}

template <typename K>
POOL_FN void pool_store_run(thread const PoolRunParams& p, PoolRunBuffers<K> b, pool_index number,
                            PoolRun run, int channel, PoolRunTotals<K> totals) {
  typedef typename K::Reducer::State State;
  static_assert(sizeof(State) == 4 * K::state_words, "the planner has the wrong size for a state");
  pool_vec<float, K::lanes> results[2], notes[4];
  pool_vec<int, K::lanes> tags;
  POOL_UNROLL
  for (int c = 0; c < K::lanes; c++) {
    const PoolOutcome outcome =
        pool_outcome(pool_channel_reducer(p, b, run, channel + c), totals.lane[c]);
    POOL_UNROLL
    for (int i = 0; i < K::results; i++) pool_set(results[i], c, outcome.result[i]);
    POOL_UNROLL
    for (int i = 0; i < K::notes; i++) pool_set(notes[i], c, outcome.note[i]);
    pool_set(tags, c, outcome.tag);
  }
  if (K::partial) {
    pool_store((device State*)b.partial + (number * p.channels + channel), totals);
    return;
  }
  POOL_UNROLL
  for (int i = 0; i < K::results; i++) {
    const pool_index skipped = pool_skipped_rows<K>(p, run, i);
    const int segments = p.by_segments.value, segment = int(run.number - run.row * segments);
    const PoolSite site = {{run.row + skipped, 0, 0, segment, channel}, 1, 1, segments, p.channels};
    pool_store_through<false>(
        b.store, site, b.target + ((run.number + skipped) * p.channels + channel), results[i]);
  }
  POOL_UNROLL
  for (int i = 0; i < K::notes; i++)
    pool_store(b.notes + pool_note_offset(p, run, i, channel), notes[i]);
  if (K::has_tags) pool_store(b.tags + pool_note_offset(p, run, 0, channel), tags);
}

template <typename K>
POOL_FN void pool_runs(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolThread t) {
  constexpr bool UNEVEN = K::packed && !K::partial;
  threadgroup int* waiting = (threadgroup int*)t.memory + t.group_size * K::lanes * K::state_words;
  pool_index group = t.group;
  int slot = t.index;
  const int adjacent = pool_take_digit(slot, p.by_adjacent);
  const int channel =
      (pool_take_digit(group, p.by_tiles) * p.by_adjacent.value + adjacent) * K::lanes;
  const int slots = p.items_per_group * p.by_team.value;
  const pool_index items = pool_index(p.rows) * (K::partial ? p.by_blocks : p.by_segments).value;
  int own = slot, lane = pool_take_digit(own, p.by_team), team = p.by_team.value;

  // First each team takes its own item. Then, turn by turn, the group takes those left waiting.
  for (int turn = 0; turn <= p.items_per_group;) {
    const pool_index number = group * p.items_per_group + own;
    bool busy = slot < slots && number < items && channel < p.channels;
    PoolRunItem item = {};
    if (K::partial ? group < items : busy)
      item = pool_run_item(p, b, K::partial ? group : number);
    // The group has one block. If that is empty, as most are, there is nothing to merge.
    if (K::partial && item.run.tokens.begin == item.run.tokens.end) team = 1;
    if (UNEVEN && turn == 0) {
      const int steps =
          item.run.tokens.end - item.run.tokens.begin + 4 * (item.blocks.end - item.blocks.begin);
      if (slot < slots && adjacent == 0 && lane == 0)
        waiting[own] = int(steps > p.longest_for_team);
      busy = busy && steps <= p.longest_for_team;
    }
    PoolRunTotals<K> totals = {};
    if (busy) totals = pool_lane_totals(p, b, item, channel, lane, team);
    const auto mailbox = (threadgroup PoolStates<K, 1>*)t.memory + t.index;
    const PoolTeam merging = {busy ? lane : team, team, p.by_adjacent.value, false};
    totals = pool_merge_team<false>(b.reducer, merging, mailbox, t.group_size, totals);
    if (busy && lane == 0) pool_store_run(p, b, number, item.run, channel, totals);
    if (!UNEVEN) return;
    pool_barrier();
    while (turn < p.items_per_group && !waiting[turn]) turn++;
    own = turn++, lane = slot, team = slots;
  }
}
