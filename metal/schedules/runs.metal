// Reduces runs of tokens with K::Reducer:
//
//   static State start();
//   static State add(State, PoolToken, PoolSettings);  // positions come in rising order
//   static State merge(State, State);
//   static PoolOutcome finish(State, PoolSettings);
//
// A thread's index is (item, lane in the team, adjacent channels). An item that is too long for its
// team waits until the whole group can take it. Runs too long for a group take two launches: the
// first (K::partial) reduces blocks of tokens, each for the run that holds its first token, and the
// second (K::merging) puts those together, and reduces the runs that are no longer than a block.
#pragma once
#include "common/runs.metal"

template <typename K>
struct PoolRunBuffers {
  PoolRunInputs<K> in;
  device typename K::Source* results;
  device float* notes;
  device int* tags;
  device uint8_t* partial;
  const device uint8_t* parts;
};

template <typename K>
struct PoolRunTotals {
  typename K::Reducer::State lane[K::lanes];
};

template <int BATCH, typename K>
POOL_FN void pool_add_tokens(thread const PoolRunParams& p, PoolRunInputs<K> in, PoolRun run,
                             int channel, int lane, int team, thread PoolRunTotals<K>& totals) {
  PoolSettings settings[K::lanes];
  POOL_UNROLL
  for (int c = 0; c < K::lanes; c++) settings[c] = pool_settings(p, in, run, channel + c);
  POOL_ROLLED
  for (int first = run.tokens.begin + lane; first < run.tokens.end; first += BATCH * team) {
    PoolTokens<K, K::lanes> read[BATCH];
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      read[i] = pool_read_token<K::lanes>(p, in, run, first + i * team, channel);
    }
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      if (read[i].weight == 0.0f) continue;
      POOL_UNROLL
      for (int c = 0; c < K::lanes; c++) {
        const PoolToken token = pool_token_lane(read[i], c, first + i * team);
        if (K::weights == POOL_CELL_WEIGHTS && token.weight == 0.0f) continue;
        totals.lane[c] = K::Reducer::add(totals.lane[c], token, settings[c]);
      }
    }
  }
}

// With one channel, wide loads run along the tokens. The tokens before the first whole chunk and
// after the last go one by one.
template <typename K>
POOL_FN void pool_add_chunks(thread const PoolRunParams& p, PoolRunInputs<K> in, PoolRun run,
                             int lane, int team, thread PoolRunTotals<K>& totals) {
  constexpr int WIDTH = K::chunk;
  const PoolRange all = run.tokens;
  const device typename K::Source* row = in.source + run.row * p.length;
  const int head =
      pool_lesser(all.begin + (-pool_misalignment<WIDTH>(row + all.begin) & (WIDTH - 1)), all.end);
  const int tail = all.end - ((all.end - head) & (WIDTH - 1)), step = team * WIDTH;
  const PoolSettings settings = pool_settings(p, in, run, 0);
  run.tokens = PoolRange{all.begin, head};
  pool_add_tokens<1>(p, in, run, 0, lane, team, totals);
  POOL_ROLLED
  for (int first = head + lane * WIDTH; first < tail; first += K::batch * step) {
    pool_vec<typename K::Source, WIDTH> values[K::batch] = {};
    pool_vec<typename K::Weight, WIDTH> weights[K::batch];
    bool wanted[K::batch];
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      weights[i] =
          pool_chunk_weights<WIDTH>(p, in, run, pool_lesser(first + i * step, tail - WIDTH));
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
        const PoolToken token = pool_token<K>(float(pool_get(values[i], c)),
                                              float(pool_get(weights[i], c)), first + i * step + c);
        if (K::weights == POOL_UNWEIGHTED || token.weight != 0.0f) {
          totals.lane[0] = K::Reducer::add(totals.lane[0], token, settings);
        }
      }
    }
  }
  run.tokens = PoolRange{tail, all.end};
  pool_add_tokens<1>(p, in, run, 0, lane, team, totals);
}

// An item's run, narrowed to the tokens that this launch reads, and the blocks that it merges.
struct PoolRunItem {
  PoolRun run;
  PoolRange blocks;
};

template <typename K>
POOL_FN PoolRunItem pool_run_item(thread const PoolRunParams& p, PoolRunInputs<K> in,
                                  pool_index number) {
  const int block = p.by_block.value;
  PoolRunItem item = {};
  if (K::partial) {
    const int first = pool_take_digit(number, p.by_blocks) * block;
    const int next = K::bounds == POOL_PACKED ? pool_next_offset(p, in.bounds, first, 0) : 0;
    item.run = pool_run_before(p, in, number, next);
    const PoolRange all = item.run.tokens;
    item.run.tokens = PoolRange{0, 0};
    if (!pool_holds(all, first) || all.end - all.begin <= block) return item;
    // A run's first block also takes the tokens before it.
    item.run.tokens = PoolRange{first - all.begin < block ? all.begin : first,
                                first + pool_lesser(all.end - first, block)};
    return item;
  }
  const int segment = pool_take_digit(number, p.by_segments);
  item.run = pool_run(p, in, number, segment);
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
    for (int i = 0; i < BATCH * K::lanes; i++) {
      const int c = i % K::lanes;
      if (first + i / K::lanes * team >= item.blocks.end) continue;
      totals.lane[c] = K::Reducer::merge(totals.lane[c], pool_get(parts[i / K::lanes], c));
    }
  }
}

template <typename K>
POOL_FN PoolRunTotals<K> pool_lane_totals(thread const PoolRunParams& p, PoolRunBuffers<K> b,
                                          PoolRunItem item, int channel, int lane, int team) {
  PoolRunTotals<K> totals;
  POOL_UNROLL
  for (int c = 0; c < K::lanes; c++) totals.lane[c] = K::Reducer::start();
  if (K::chunk > 1) {
    pool_add_chunks(p, b.in, item.run, lane, team, totals);
  } else if (pool_is_wary()) {
    pool_add_tokens<1>(p, b.in, item.run, channel, lane, team, totals);
  } else {
    pool_add_tokens<K::batch>(p, b.in, item.run, channel, lane, team, totals);
  }
  if (K::merging) pool_add_blocks(p, b, item, channel, lane, team, totals);
  return totals;
}

// Halves a team until its first lane holds the totals. Every thread of the group must call this.
template <typename K>
POOL_FN void pool_merge_team(thread const PoolRunParams& p, PoolThread t, int lane, int team,
                             thread PoolRunTotals<K>& totals) {
  typedef typename K::Reducer::State State;
  threadgroup State* states = (threadgroup State*)t.memory + t.index;
  while (team > 1) {
    const int kept = (team + 1) / 2;
    POOL_UNROLL
    for (int c = 0; c < K::lanes; c++) {
      if (lane >= kept && lane < team) states[c * t.group_size] = totals.lane[c];
    }
    pool_barrier();
    POOL_UNROLL
    for (int c = 0; c < K::lanes; c++) {
      if (lane + kept >= team) continue;
      const State other = states[c * t.group_size + kept * p.by_adjacent.value];
      totals.lane[c] = K::Reducer::merge(totals.lane[c], other);
    }
    team = kept;
  }
}

template <typename K>
POOL_FN void pool_store_run(thread const PoolRunParams& p, PoolRunBuffers<K> b, pool_index number,
                            PoolRun run, int channel, PoolRunTotals<K> totals) {
  typedef typename K::Reducer::State State;
  static_assert(sizeof(State) == 4 * K::state_words, "the planner has the wrong size for a state");
  pool_vec<State, K::lanes> states;
  pool_vec<float, K::lanes> results[2], notes[4];
  pool_vec<int, K::lanes> tags;
  POOL_UNROLL
  for (int c = 0; c < K::lanes; c++) {
    const PoolOutcome outcome =
        K::Reducer::finish(totals.lane[c], pool_settings(p, b.in, run, channel + c));
    pool_set(states, c, totals.lane[c]);
    POOL_UNROLL
    for (int i = 0; i < K::results; i++) pool_set(results[i], c, outcome.result[i]);
    POOL_UNROLL
    for (int i = 0; i < K::notes; i++) pool_set(notes[i], c, outcome.note[i]);
    pool_set(tags, c, outcome.tag);
  }
  if (K::partial) {
    pool_store((device State*)b.partial + (number * p.channels + channel), states);
    return;
  }
  POOL_UNROLL
  for (int i = 0; i < K::results; i++) {
    pool_store(b.results + pool_result_offset(p, b.in, run, i, channel),
               pool_convert(results[i], typename K::Source(0.0f)));
  }
  POOL_UNROLL
  for (int i = 0; i < K::notes; i++)
    pool_store(b.notes + pool_note_offset(p, run, i, channel), notes[i]);
  if (K::has_tags) pool_store(b.tags + pool_note_offset(p, run, 0, channel), tags);
}

template <typename K>
POOL_FN void pool_runs(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolThread t) {
  constexpr bool UNEVEN = K::bounds == POOL_PACKED && !K::partial;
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
      item = pool_run_item(p, b.in, K::partial ? group : number);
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
    pool_merge_team(p, t, busy ? lane : team, team, totals);
    if (busy && lane == 0) pool_store_run(p, b, number, item.run, channel, totals);
    if (!UNEVEN) return;
    pool_barrier();
    while (turn < p.items_per_group && !waiting[turn]) turn++;
    own = turn++, lane = slot, team = slots;
  }
}
