// Gives each token its gradient, from its run's cotangents and notes, with K::Reducer:
//
//   static Share share(Reducer self, PoolOutcome, int tokens);
//   static float receive(Share, PoolToken);
//
// Tokens that are in no run, or that weigh nothing, get zero.
#pragma once
#include "geometry/runs.metal"

template <typename K, int N>
using PoolRunShares = pool_vec<typename K::Reducer::Share, N>;

template <int N, typename K>
POOL_FN PoolRunShares<K, N> pool_run_shares(thread const PoolRunParams& p, PoolRunBuffers<K> b,
                                            PoolRun run, int channel) {
  PoolOutcome outcomes[N] = {};
  POOL_UNROLL
  for (int i = 0; i < K::results; i++) {
    const pool_index cell = run.number + pool_skipped_rows<K>(p, run, i);
    const auto results = pool_load<N>(b.cotangents + (cell * p.channels + channel));
    POOL_UNROLL
    for (int c = 0; c < N; c++) outcomes[c].result[i] = float(pool_get(results, c));
  }
  POOL_UNROLL
  for (int i = 0; i < K::notes; i++) {
    const auto notes = pool_load<N>(b.noted + pool_note_offset(p, run, i, channel));
    POOL_UNROLL
    for (int c = 0; c < N; c++) outcomes[c].note[i] = pool_get(notes, c);
  }
  const auto tags = K::has_tags ? pool_load<N>(b.key + pool_note_offset(p, run, 0, channel))
                                : pool_splat<N>(0);
  PoolRunShares<K, N> shares;
  POOL_UNROLL
  for (int c = 0; c < N; c++) {
    outcomes[c].tag = pool_get(tags, c);
    shares.lane[c] = K::Reducer::share(pool_channel_reducer(p, b, run, channel + c), outcomes[c],
                                       run.tokens.end - run.tokens.begin);
  }
  return shares;
}

// Writes every by_team-th token of a range, and returns the next one after it.
template <int BATCH, typename K>
POOL_FN int pool_spread_tokens(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolRun run,
                               thread const PoolRunShares<K, K::lanes>& shares, PoolRange tokens,
                               int channel) {
  const int step = p.by_team.value;
  int token = tokens.begin;
  run.tokens.end = pool_clamp(tokens.end, run.tokens.begin, run.tokens.end);
  while (token < tokens.end) {
    PoolTokens<K, K::lanes> read[BATCH];
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      read[i] = pool_read_token<K::lanes>(p, b, run, token + i * step, token + i * step, channel);
    }
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      if (token >= tokens.end) continue;
      const auto values = pool_token_values(p, b, run, token, channel, read[i].values);
      pool_vec<float, K::lanes> gradients;
      POOL_UNROLL
      for (int c = 0; c < K::lanes; c++) {
        const PoolToken cell = pool_token_lane(read[i], values, c, token);
        const float gradient = K::Reducer::receive(shares.lane[c], cell);
        pool_set(gradients, c, cell.weight != pool_no_weight<K>() ? gradient : 0.0f);
      }
      pool_store_through<false>(b.store, pool_token_site(p, run, token, channel),
                                b.target + pool_token_offset(p, run, token, channel), gradients);
      token += step;
    }
  }
  return token;
}

// A thread's number is (row, block of tokens, lane in the block's team, channels).
template <typename K>
POOL_FN void pool_spread_runs(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolThread t) {
  pool_index row = pool_thread_item(t);
  const int channel = pool_take_digit(row, p.by_adjacent) * K::lanes;
  const int lane = pool_take_digit(row, p.by_team);
  const int first = pool_take_digit(row, p.by_blocks) * p.by_block.value;
  if (row >= p.rows) return;
  const int end = pool_lesser(first + p.by_block.value, p.length);
  for (int token = first + lane, next = -1; token < end;) {
    PoolRange tokens = {token, end};
    if (K::packed) {
      next = pool_next_offset(p, b.bounds, token, next + 1);
      if (next <= p.by_segments.value) tokens.end = pool_lesser(end, b.bounds[next]);
    }
    const PoolRun run = pool_run_before(p, b, row, next);
    PoolRunShares<K, K::lanes> shares;
    if (pool_is_wary()) {
      POOL_UNROLL
      for (int c = 0; c < K::lanes; c++) {
        shares.lane[c] = pool_run_shares<1>(p, b, run, channel + c).lane[0];
      }
      token = pool_spread_tokens<1>(p, b, run, shares, tokens, channel);
    } else {
      shares = pool_run_shares<K::lanes>(p, b, run, channel);
      token = pool_spread_tokens<K::batch>(p, b, run, shares, tokens, channel);
    }
  }
}

// Where neighbouring tokens have other runs, or several: a thread takes one, and finds its runs.
template <typename K>
POOL_FN void pool_spread_each(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolThread t) {
  pool_index row = pool_thread_item(t);
  const int channel = pool_take_digit(row, p.by_adjacent) * K::lanes;
  const int token = pool_take_digit(row, p.by_length), last = p.by_segments.value - 1;
  if (row >= p.rows) return;
  PoolRange segments = {token < p.window ? 0 : pool_quotient(token - p.window, p.by_stride) + 1,
                        pool_lesser(pool_quotient(token, p.by_stride), last) + 1};
  if (K::bounds == POOL_IDS) {
    const int id = b.bounds[pool_quotient(row, p.by_rows) * p.length + token];
    segments.begin = pool_clamp(id, 0, last);
    segments.end = segments.begin + int(segments.begin == id);
  }
  PoolRun run = pool_run(p, b, row, pool_lesser(segments.begin, last));
  const auto read = pool_read_token<K::lanes>(p, b, run, token, token, channel);
  const auto values = pool_token_values(p, b, run, token, channel, read.values);
  pool_vec<float, K::lanes> gradients = pool_splat<K::lanes>(0.0f);
  POOL_ROLLED
  for (int segment = segments.begin; segment < segments.end; segment++, run.number++) {
    const auto shares = pool_run_shares<K::lanes>(p, b, run, channel);
    POOL_UNROLL
    for (int c = 0; c < K::lanes; c++) {
      const PoolToken cell = pool_token_lane(read, values, c, token);
      const float gradient = K::Reducer::receive(shares.lane[c], cell);
      gradients.lane[c] += cell.weight != pool_no_weight<K>() ? gradient : 0.0f;
    }
  }
  pool_store_through<false>(b.store, pool_token_site(p, run, token, channel),
                            b.target + pool_token_offset(p, run, token, channel), gradients);
}

// Padded rows with one channel, in whole chunks of the array. If K::crosses, the chunks do not
// divide a row, so one may end in the next.
template <typename K>
POOL_FN void pool_spread_chunks(thread const PoolRunParams& p, PoolRunBuffers<K> b,
                                PoolThread t) {
  constexpr int WIDTH = K::chunk;
  const pool_index elements = pool_index(p.rows) * p.length;
  const pool_index first = (t.group * K::batch * t.group_size + t.index) * WIDTH;
  const int step = t.group_size * WIDTH;
  pool_vec<typename K::Source, WIDTH> values[K::batch] = {};
  POOL_UNROLL
  for (int i = 0; i < (K::has_source ? K::batch : 0); i++) {
    values[i] = pool_load<WIDTH>(b.source + pool_lesser(first + i * step, elements - WIDTH));
  }
  POOL_UNROLL
  for (int i = 0; i < K::batch; i++) {
    pool_index row = first + i * step;
    if (row >= elements) return;
    const int start = pool_take_digit(row, p.by_length);
    const PoolRun run = pool_run(p, b, row, 0);
    const auto share = pool_run_shares<1>(p, b, run, 0);
    PoolRun next_run = run;
    auto next_share = share;
    auto weights = pool_splat<WIDTH>(typename K::Weight(1.0f));
    if (!K::crosses || start + WIDTH <= p.length) {
      weights = pool_chunk_weights<WIDTH>(p, b, run, start);
    } else {
      next_run = pool_run(p, b, row + 1, 0);
      next_share = pool_run_shares<1>(p, b, next_run, 0);
      POOL_UNROLL
      for (int c = 0; c < WIDTH; c++) {
        const bool later = start + c >= p.length;
        const int position = later ? start + c - p.length : start + c;
        pool_set(weights, c,
                 pool_get(pool_chunk_weights<1>(p, b, later ? next_run : run, position), 0));
      }
    }
    pool_vec<typename K::Store::Value, WIDTH> gradients;
    POOL_UNROLL
    for (int c = 0; c < WIDTH; c++) {
      const bool later = K::crosses && start + c >= p.length;
      const PoolRun own = later ? next_run : run;
      const int position = later ? start + c - p.length : start + c;
      const auto value = pool_token_values(p, b, own, position, 0, pool_part<1>(values[i], c));
      const PoolToken cell =
          pool_token<K>(float(pool_get(value, 0)), float(pool_get(weights, c)), position);
      const bool held = K::bounds == POOL_ALL || pool_holds(own.tokens, position);
      const float gradient = K::Reducer::receive((later ? next_share : share).lane[0], cell);
      const bool weighs = K::weights == POOL_UNWEIGHTED || cell.weight != pool_no_weight<K>();
      const auto result = pool_splat<1>(held && weighs ? gradient : 0.0f);
      pool_set_part(gradients, c,
                    K::Store::apply(b.store, pool_token_site(p, own, position, 0), result, result));
    }
    pool_store(b.target + (first + i * step), pool_convert(gradients, typename K::Target(0.0f)));
  }
}
