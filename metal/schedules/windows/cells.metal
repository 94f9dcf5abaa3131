// For jobs in which each pooled cell is worked out alone, by K::Rule:
//
//   static Target at(Rule self, thread const PoolParams& p, PoolPlace cell, Key key);
//
// A thread takes K::turns vectors of K::width elements, of keys and of results.
// If K::has_tags, each group also writes the greatest of its results, as one tag.
#pragma once
#include "common/teams.metal"
#include "reducers/extreme.metal"

template <typename K>
struct PoolCellBuffers {
  const device typename K::Key* key;  // shaped like the target
  device typename K::Target* target;
  device typename K::Target* tags;
  typename K::Rule rule;
};

template <typename K>
POOL_FN void pool_tag_group(PoolCellBuffers<K> b, PoolThread t, typename K::Target greatest) {
  typedef typename K::Target Target;
  const auto own = (threadgroup pool_vec<Target, 1>*)t.memory + t.index;
  const PoolTeam team = {t.index, t.group_size, 1, false};
  const auto total = pool_merge_team<false>(PoolExtreme<PoolGreatest, Target>(), team, own, 0,
                                            pool_splat<1>(greatest));
  if (t.index == 0) b.tags[t.group] = pool_get(total, 0);
}

// Moves a digit on by `step`, and returns what it carries.
POOL_FN int pool_count_on(thread int& digit, int step, int radix) {
  const bool carries = digit + step == radix;
  digit = carries ? 0 : digit + step;
  return carries;
}

// Counting on is cheaper than dividing again.
template <int LANES>
POOL_FN PoolPlace pool_next_cell(thread const PoolParams& p, PoolPlace at) {
  int carry = pool_count_on(at.w, pool_count_on(at.channel, LANES, p.channels), p.w.out);
  if (p.rank > 1) carry = pool_count_on(at.h, carry, p.h.out);
  if (p.rank > 2) carry = pool_count_on(at.d, carry, p.d.out);
  at.sample += carry;
  return at;
}

// Returns the greatest of the N results from element `offset` on.
template <int N, typename K>
POOL_FN typename K::Target pool_cell_vector(thread const PoolParams& p, PoolCellBuffers<K> b,
                                         pool_index offset) {
  typedef typename K::Target Target;
  constexpr int LANES = N < K::lanes ? N : K::lanes;
  const pool_vec<typename K::Key, N> keys =
      K::has_key ? pool_load<N>(b.key + offset) : pool_splat<N>(typename K::Key(0));
  pool_vec<Target, N> results;
  Target greatest = Target(0.0f);
  PoolPlace first = pool_place<K::lanes>(p, offset / K::lanes);
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    if (i > 0 && i % LANES == 0) first = pool_next_cell<LANES>(p, first);
    PoolPlace at = first;
    at.channel += i % LANES;
    const Target result = K::Rule::at(b.rule, p, at, pool_get(keys, i));
    if (K::has_tags && result > greatest) greatest = result;
    pool_set(results, i, result);
  }
  pool_store(b.target + offset, results);
  return greatest;
}

template <typename K>
POOL_FN void pool_cells(thread const PoolParams& p, PoolCellBuffers<K> b, PoolThread t) {
  typedef typename K::Target Target;
  const pool_index elements = pool_target_elements(p);
  Target greatest = Target(0.0f);
  POOL_UNROLL
  for (int turn = 0; turn < K::turns; turn++) {
    const pool_index first = ((t.group * K::turns + turn) * t.group_size + t.index) * K::width;
    if (first + K::width > elements) continue;
    const Target result = pool_cell_vector<K::width>(p, b, first);
    if (K::has_tags && result > greatest) greatest = result;
  }
  // The elements past the last whole vector.
  const pool_index item = pool_thread_item(t);
  POOL_ROLLED
  for (pool_index first = elements - elements % K::width; item == 0 && first < elements;
       first += K::lanes) {
    const Target result = pool_cell_vector<K::lanes>(p, b, first);
    if (K::has_tags && result > greatest) greatest = result;
  }
  // A grid of two dimensions may have a group to spare.
  const bool spare = t.group * t.group_size * K::turns * K::width >= elements;
  if (K::has_tags && !spare) pool_tag_group(b, t, greatest);
}

// One group finds the greatest of p.samples keys.
template <typename K>
POOL_FN void pool_greatest_key(thread const PoolParams& p, PoolCellBuffers<K> b, PoolThread t) {
  typename K::Key greatest = 0;
  constexpr int BATCH = 16;
  POOL_ROLLED
  for (int first = t.index; first < p.samples; first += BATCH * t.group_size) {
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      const typename K::Key key = b.key[pool_lesser(first + i * t.group_size, p.samples - 1)];
      greatest = key > greatest ? key : greatest;
    }
  }
  pool_tag_group(b, t, greatest);
}
