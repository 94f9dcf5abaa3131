// Runs of tokens in an array of (rows, length, channels), and what their reducers see.
//
// A sequence is by_rows neighbouring rows: more than one if channels come before the tokens. A
// padded row holds one run, or by_segments windows, and a packed row holds by_segments runs. A row
// with ids is packed once it is read in the sorted `order` of those.
#pragma once
#include "common/reducer.metal"
#include "transforms/identity.metal"

// What `bounds` holds: nothing; a length or one position for each sequence; offsets for all rows;
// or an id for each token of each sequence.
enum { POOL_ALL, POOL_LEADING, POOL_TRAILING, POOL_SINGLE, POOL_PACKED, POOL_IDS };
// What `weights` holds. With K::logits, those are logarithms.
enum { POOL_UNWEIGHTED, POOL_MASK, POOL_TOKEN_WEIGHTS, POOL_CELL_WEIGHTS };

struct PoolRunParams {
  int rows, length, channels, parameters, window;
  int items_per_group, longest_for_team;
  PoolDivisor by_rows, by_segments, by_length, by_stride;
  PoolDivisor by_block, by_blocks, by_tiles, by_adjacent, by_team;
};

// Notes are pooled arrays one after the other, and so are results, except that the two results of a
// sequence lie together. Going backward the target is shaped like the source.
template <typename K>
struct PoolRunBuffers {
  const device typename K::Source* source;
  const device int* bounds;
  const device int* order;   // from sorting the ids
  const device int* starts;  // where each id starts in that order
  const device typename K::Weight* weights;
  const device float* parameters;  // one, or one for each channel
  device typename K::Target* target;
  device int* tags;
  device float* notes;
  device uint8_t* partial;      // unfinished states, for a later launch
  const device uint8_t* parts;  // unfinished states, from an earlier one
  const device typename K::Cotangent* cotangents;
  const device int* key;      // the tags, going backward
  const device float* noted;  // and the notes
  typename K::Load load;
  typename K::Reducer reducer;
  typename K::Store store;
};

struct PoolRun {
  pool_index row, sequence, number;
  PoolRange tokens;
};

// Notes are for the gradient, and the tag is a position.
struct PoolOutcome {
  float result[2], note[4];
  int tag;
};

template <typename R>
POOL_FN PoolOutcome pool_outcome(R reducer, typename R::State s) { return R::finish(reducer, s); }

// A reducer with a number that may be learned, such as an exponent, overloads this to take it.
template <typename R>
POOL_FN R pool_given(R reducer, float parameter) { return reducer; }

// One that keeps sums of the weights alone may overload this, to keep them once for all lanes.
template <typename R, typename States>
POOL_FN void pool_share_weights(R, thread States&) {}

// A token of this weight is never looked at.
template <typename K>
POOL_FN float pool_no_weight() { return K::logits ? -INFINITY : 0.0f; }

template <typename K>
POOL_FN const device int* pool_offsets(thread const PoolRunParams& p, PoolRunBuffers<K> b,
                                       pool_index row) {
  if (K::bounds != POOL_IDS) return b.bounds;
  return b.starts + pool_quotient(row, p.by_rows) * (p.by_segments.value + 1);
}

template <typename K>
POOL_FN PoolRun pool_run(thread const PoolRunParams& p, PoolRunBuffers<K> b, pool_index row,
                         int segment) {
  PoolRun run = {
      row, pool_quotient(row, p.by_rows), row * p.by_segments.value + segment, {0, p.length}};
  if (K::packed) {
    const device int* offsets = pool_offsets(p, b, row);
    run.tokens.begin = pool_clamp(offsets[segment], 0, p.length);
    run.tokens.end = pool_clamp(offsets[segment + 1], run.tokens.begin, p.length);
  } else if (K::bounds != POOL_ALL && K::bounds != POOL_IDS) {
    const int bound = b.bounds[run.sequence], count = pool_clamp(bound, 0, p.length);
    if (K::bounds == POOL_LEADING) run.tokens.end = count;
    if (K::bounds == POOL_TRAILING) run.tokens.begin = p.length - count;
    if (K::bounds == POOL_SINGLE) {
      run.tokens.begin = count;
      run.tokens.end = count + int(pool_within(bound, p.length));
    }
  }
  if (K::windows) {
    run.tokens.begin = pool_lesser(segment * p.by_stride.value, run.tokens.end);
    run.tokens.end = run.tokens.begin + pool_lesser(p.window, run.tokens.end - run.tokens.begin);
  }
  return run;
}

// The first offset beyond `token`, from number `low` on. The segment before it holds the token.
POOL_FN int pool_next_offset(thread const PoolRunParams& p, const device int* offsets, int token,
                             int low) {
  int high = p.by_segments.value + 1;
  // A thread that walks along the tokens usually wants the very next segment.
  if (low > 0 && low < high && offsets[low] > token) return low;
  // Each round waits for memory once, so it probes several places.
  constexpr int WAYS = 8;
  while (low < high) {
    const int first = low, last = high - 1, step = (high - low + WAYS - 1) / WAYS;
    int found[WAYS];
    POOL_UNROLL
    for (int i = 0; i < WAYS; i++)
      found[i] = offsets[pool_lesser(first + (i + 1) * step - 1, last)];
    int passed = WAYS;
    POOL_UNROLL
    for (int i = WAYS - 1; i >= 0; i--) passed = found[i] > token ? i : passed;
    if (passed == WAYS) return high;
    low = first + passed * step, high = pool_lesser(low + step - 1, last);
  }
  return low;
}

// The run that may hold a token. Before the first segment and after the last, it is empty.
template <typename K>
POOL_FN PoolRun pool_run_before(thread const PoolRunParams& p, PoolRunBuffers<K> b, pool_index row,
                                int next_offset) {
  if (!K::packed && !K::windows) return pool_run(p, b, row, 0);
  PoolRun run = pool_run(p, b, row, pool_clamp(next_offset - 1, 0, p.by_segments.value - 1));
  if (!pool_within(next_offset - 1, p.by_segments.value)) run.tokens.end = run.tokens.begin;
  return run;
}

POOL_FN pool_index pool_token_offset(thread const PoolRunParams& p, PoolRun run, int token,
                                     int channel) {
  return (run.row * p.length + token) * p.channels + channel;
}

POOL_FN PoolSite pool_token_site(thread const PoolRunParams& p, PoolRun run, int token,
                                 int channel) {
  return PoolSite{{run.row, 0, 0, token, channel}, 1, 1, p.length, p.channels};
}

// A weight that is negative or NaN makes all of its token NaN.
template <typename K>
POOL_FN PoolToken pool_token(float value, float weight, int position) {
  const bool valid = K::weights == POOL_UNWEIGHTED || K::logits || weight >= 0.0f;
  return PoolToken{valid ? value : NAN, valid ? weight : NAN, position};
}

// The weight that all channels of a token share.
template <typename K>
POOL_FN float pool_token_weight(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolRun run,
                                int token) {
  if (!pool_holds(run.tokens, token)) return pool_no_weight<K>();
  if (K::weights == POOL_UNWEIGHTED || K::weights == POOL_CELL_WEIGHTS) return 1.0f;
  return float(b.weights[run.sequence * p.length + token]);
}

template <typename K>
POOL_FN typename K::Reducer pool_channel_reducer(thread const PoolRunParams& p, PoolRunBuffers<K> b,
                                                 PoolRun run, int channel) {
  const int own = int(run.row - run.sequence * p.by_rows.value) * p.channels + channel;
  if (!K::has_parameters) return b.reducer;
  return pool_given(b.reducer, b.parameters[p.parameters > 1 ? own : 0]);
}

// Where a run's pooled values lie, in its notes and tags and in one of its results.
POOL_FN pool_index pool_note_offset(thread const PoolRunParams& p, PoolRun run, int note,
                                    int channel) {
  return (pool_index(note) * p.rows * p.by_segments.value + run.number) * p.channels + channel;
}

// How many rows of other results lie before this one's.
template <typename K>
POOL_FN pool_index pool_skipped_rows(thread const PoolRunParams& p, PoolRun run, int result) {
  return (run.sequence * (K::results - 1) + result) * p.by_rows.value;
}

// N channels of one token.
template <typename K, int N>
struct PoolTokens {
  pool_vec<typename K::Source, N> values;
  pool_vec<typename K::CellWeight, N> weights;
  float weight;
};

// Where in its row a run's token lies.
template <typename K>
POOL_FN int pool_token_position(thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolRun run,
                                int token) {
  if (K::bounds != POOL_IDS || !K::packed) return token;
  return b.order[run.sequence * p.length + pool_lesser(token, p.length - 1)];
}

template <int N, typename K>
POOL_FN PoolTokens<K, N> pool_read_token(thread const PoolRunParams& p, PoolRunBuffers<K> b,
                                         PoolRun run, int token, int position, int channel) {
  typedef typename K::CellWeight CellWeight;
  PoolTokens<K, N> read = {pool_splat<N>(typename K::Source(0.0f)), pool_splat<N>(CellWeight(0.0f)),
                           pool_token_weight(p, b, run, token)};
  // Few logits are padding, so the values' load does not wait for one.
  if (K::logits ? !pool_holds(run.tokens, token) : read.weight == 0.0f) return read;
  const pool_index offset = pool_token_offset(p, run, position, channel);
  if (K::has_source) read.values = pool_load<N>(b.source + offset);
  if (K::weights == POOL_CELL_WEIGHTS) {
    read.weights = pool_load<N>((const device CellWeight*)b.weights + offset);
  }
  return read;
}

// The load transform of N channels of a token.
template <typename K, int N>
POOL_FN pool_vec<typename K::Load::Value, N> pool_token_values(
    thread const PoolRunParams& p, PoolRunBuffers<K> b, PoolRun run, int token, int channel,
    pool_vec<typename K::Source, N> cells) {
  return K::Load::apply(b.load, pool_token_site(p, run, token, channel), cells);
}

template <typename K, typename Value, int N>
POOL_FN PoolToken pool_token_lane(PoolTokens<K, N> read, pool_vec<Value, N> values, int lane,
                                  int position) {
  const bool own = K::weights == POOL_CELL_WEIGHTS && (!K::logits || read.weight > 0.0f);
  const float weight = own ? float(pool_get(read.weights, lane)) : read.weight;
  return pool_token<K>(float(pool_get(values, lane)), weight, position);
}

// The weights of N neighbouring tokens of a row that has one channel.
template <int N, typename K>
POOL_FN pool_vec<typename K::Weight, N> pool_chunk_weights(thread const PoolRunParams& p,
                                                           PoolRunBuffers<K> b, PoolRun run,
                                                           int token) {
  typedef typename K::Weight Weight;
  if (K::weights == POOL_UNWEIGHTED) return pool_splat<N>(Weight(1.0f));
  const pool_index row = K::weights == POOL_CELL_WEIGHTS ? run.row : run.sequence;
  // The chunks are those of the source, whose row may start elsewhere within one.
  return pool_load_anywhere<N>(b.weights + (row * p.length + token));
}
