// One pass over arrays that broadcast to one shape. It stores elementwise results, and reduces any
// number of others along the same axes.
//
// Every axis is kept or reduced, and a vector lies along the last. An item is one place on the kept
// axes, and a team of threads shares its steps along the reduced ones. When there are too few
// items to fill the GPU, each is also cut into parts, which a second launch merges.
//
// K::Body is generated. It reads a step's Cells, adds them to the tallies, and finishes an item.
#pragma once
#include "common/teams.metal"
#include "reducers/average.metal"
#include "reducers/extreme.metal"
#include "reducers/moments.metal"

template <int AXES>
struct PoolSweepParams {
  PoolDivisor by_size[AXES];  // the last axis counts vectors
  PoolDivisor by_adjacent, by_team, by_parts;
  int columns;                // the last axis in elements
  int items_per_group, part_steps;
};

template <typename K>
struct PoolSweepBuffers {
  typename K::Body body;
  device float* partial;      // unfinished tallies, for a later launch
  const device float* parts;  // unfinished tallies, from an earlier one
};

template <int AXES>
struct PoolSweepPlace {
  int at[AXES];
};

// Within an array that has the VARYING axes, one bit for each, and repeats along the others.
template <int VARYING, int AXES>
POOL_FN pool_index pool_sweep_offset(thread const PoolSweepParams<AXES>& p,
                                     PoolSweepPlace<AXES> place) {
  pool_index offset = 0;
  POOL_UNROLL
  for (int axis = 0; axis < AXES; axis++) {
    const int size = axis == AXES - 1 ? p.columns : p.by_size[axis].value;
    if ((VARYING >> axis) & 1) offset = offset * size + place.at[axis];
  }
  return offset;
}

template <int N>
using PoolWord = pool_vec<float, N>;

template <typename K, int N>
using PoolTallies = pool_vec<PoolWord<N>, (K::words > 0 ? K::words : 1)>;

// A tally keeps the states of a reducer as words: one vector for each float of a state.
template <typename R>
struct PoolTally {
  POOL_CONSTANT int floats = sizeof(typename R::State) / 4;
  union Both {
    float each[floats];
    typename R::State state;
  };
  template <int N>
  static POOL_FN pool_vec<typename R::State, N> read(thread const PoolWord<N>* words) {
    pool_vec<typename R::State, N> states;
    POOL_UNROLL
    for (int i = 0; i < N; i++) {
      Both both;
      POOL_UNROLL
      for (int j = 0; j < floats; j++) both.each[j] = words[j].lane[i];
      states.lane[i] = both.state;
    }
    return states;
  }
  template <int N>
  static POOL_FN void write(thread PoolWord<N>* words, pool_vec<typename R::State, N> states) {
    POOL_UNROLL
    for (int i = 0; i < N * floats; i++) {
      Both both;
      both.state = states.lane[i / floats];
      words[i % floats].lane[i / floats] = both.each[i % floats];
    }
  }
  template <int N>
  static POOL_FN void start(thread PoolWord<N>* words) { write(words, pool_start<N>(R())); }
  template <int N>
  static POOL_FN void add(thread PoolWord<N>* words, PoolWord<N> x) {
    pool_vec<typename R::State, N> cells;
    POOL_UNROLL
    for (int i = 0; i < N; i++) cells.lane[i] = R::lift(x.lane[i], 0, true);
    write(words, pool_include(R(), read(words), cells));
  }
  template <int N>
  static POOL_FN void merge(thread PoolWord<N>* words, thread const PoolWord<N>* other) {
    write(words, pool_merge(R(), read(words), read(other)));
  }
};

template <typename K, int N, int WORDS>
POOL_FN pool_vec<PoolWord<N>, WORDS> pool_merge(PoolSweepBuffers<K>, pool_vec<PoolWord<N>, WORDS> a,
                                                pool_vec<PoolWord<N>, WORDS> b) {
  K::Body::merge(a.lane, b.lane);
  return a;
}

template <typename K>
POOL_FN bool pool_reduces(int axis) {
  return (K::reduced_axes >> axis) & 1;
}

// The count of items or, if REDUCED, of an item's steps.
template <typename K, bool REDUCED>
POOL_FN pool_index pool_sweep_count(thread const PoolSweepParams<K::axes>& p) {
  pool_index count = 1;
  POOL_UNROLL
  for (int axis = 0; axis < K::axes; axis++) {
    if (pool_reduces<K>(axis) == REDUCED) count *= p.by_size[axis].value;
  }
  return count;
}

// Moves to an item or, if REDUCED, to a step of the same item.
template <typename K, bool REDUCED>
POOL_FN PoolSweepPlace<K::axes> pool_sweep_to(thread const PoolSweepParams<K::axes>& p,
                                        PoolSweepPlace<K::axes> place, pool_index number) {
  constexpr int MOVING = REDUCED ? K::reduced_axes : ~K::reduced_axes;
  POOL_UNROLL
  for (int axis = K::axes - 1; axis >= 0; axis--) {
    if (pool_reduces<K>(axis) != REDUCED) continue;
    const bool outermost = (MOVING & ((1 << axis) - 1)) == 0;
    const int digit = outermost ? int(number) : pool_take_digit(number, p.by_size[axis]);
    place.at[axis] = digit * (axis == K::axes - 1 ? K::lanes : 1);
  }
  return place;
}

// Tallies the steps from `step` on that lie a team apart, in whole batches so that several loads are
// in flight. Returns the first step that is left.
template <typename K, int BATCH>
POOL_FN pool_index pool_sweep_steps(thread const PoolSweepParams<K::axes>& p, typename K::Body body,
                                    PoolSweepPlace<K::axes> item, pool_index step, pool_index end,
                                    thread PoolTallies<K, K::lanes>& tallies) {
  typedef typename K::Body Body;
  const int team = p.by_team.value;
  POOL_ROLLED
  for (; step + (BATCH - 1) * team < end; step += BATCH * team) {
    PoolSweepPlace<K::axes> places[BATCH];
    typename Body::template Cells<K::lanes> cells[BATCH];
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      places[i] = pool_sweep_to<K, true>(p, item, step + i * team);
      cells[i] = Body::template read<K::lanes>(body, p, places[i]);
    }
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) Body::add(body, p, places[i], cells[i], tallies.lane);
  }
  return step;
}

// Where a vector lies along a reduced axis, its lanes belong to one item and are merged.
template <typename K>
POOL_FN PoolTallies<K, K::item_lanes> pool_item_tallies(PoolTallies<K, K::lanes> tallies) {
  PoolTallies<K, K::item_lanes> total, part;
  POOL_UNROLL
  for (int lane = 0; lane < K::lanes; lane += K::item_lanes) {
    POOL_UNROLL
    for (int i = 0; i < K::words; i++)
      part.lane[i] = pool_part<K::item_lanes>(tallies.lane[i], lane);
    if (lane == 0) total = part;
    if (lane > 0) K::Body::merge(total.lane, part.lane);
  }
  return total;
}

struct PoolSweeper {
  pool_index item;
  int part, lane, slot;  // the slot is where the team's first lane receives tallies
  bool busy;
};

template <typename K>
POOL_FN PoolSweeper pool_sweeper(thread const PoolSweepParams<K::axes>& p, PoolThread t,
                                 pool_index group, int part) {
  const PoolTeamMember me = pool_team_member(p, t);
  const pool_index item = group * p.items_per_group + me.item;
  return PoolSweeper{item, part, me.lane, me.item,
                     me.item < p.items_per_group && item < pool_sweep_count<K, false>(p)};
}

// Every thread of the group must call this.
template <typename K>
POOL_FN void pool_store_tallies(thread const PoolSweepParams<K::axes>& p, PoolSweepBuffers<K> b,
                                PoolThread t, PoolSweeper me, PoolTallies<K, K::item_lanes> total) {
  const PoolTeam team = {me.busy ? me.lane : p.by_team.value, p.by_team.value, p.items_per_group,
                         false};
  const auto own =
      (threadgroup pool_vec<PoolWord<K::item_lanes>, 1>*)t.memory + me.slot + me.lane * team.apart;
  total = pool_merge_team<true>(b, team, own, team.size / 2 * team.apart, total);
  if (!me.busy || me.lane > 0) return;
  if (K::partial) {
    const pool_index record = me.part * pool_sweep_count<K, false>(p) + me.item;
    POOL_UNROLL
    for (int i = 0; i < K::words; i++) {
      pool_store(b.partial + (record * K::words + i) * K::item_lanes, total.lane[i]);
    }
  } else {
    const PoolSweepPlace<K::axes> item = pool_sweep_to<K, false>(p, PoolSweepPlace<K::axes>(), me.item);
    K::Body::finish(b.body, p, item, total.lane);
  }
}

template <typename K>
POOL_FN void pool_sweep(thread const PoolSweepParams<K::axes>& p, PoolSweepBuffers<K> b,
                        PoolThread t) {
  pool_index group = t.group;
  const int part = pool_take_digit(group, p.by_parts);
  const PoolSweeper me = pool_sweeper<K>(p, t, group, part);
  PoolTallies<K, K::lanes> tallies;
  K::Body::start(tallies.lane);
  if (me.busy) {
    const PoolSweepPlace<K::axes> item = pool_sweep_to<K, false>(p, PoolSweepPlace<K::axes>(), me.item);
    const pool_index begin = pool_index(part) * p.part_steps;
    const pool_index end = pool_lesser(begin + p.part_steps, pool_sweep_count<K, true>(p));
    pool_index step = begin + me.lane;
    if (!pool_is_wary()) step = pool_sweep_steps<K, K::batch>(p, b.body, item, step, end, tallies);
    pool_sweep_steps<K, 1>(p, b.body, item, step, end, tallies);
  }
  if (K::words > 0) pool_store_tallies(p, b, t, me, pool_item_tallies<K>(tallies));
}

// The second launch: a team merges the parts of each item.
template <typename K>
POOL_FN void pool_merge_sweep(thread const PoolSweepParams<K::axes>& p, PoolSweepBuffers<K> b,
                              PoolThread t) {
  const PoolSweeper me = pool_sweeper<K>(p, t, t.group, 0);
  PoolTallies<K, K::item_lanes> total, other;
  K::Body::start(total.lane);
  for (int part = me.lane; me.busy && part < p.by_parts.value; part += p.by_team.value) {
    const pool_index record = part * pool_sweep_count<K, false>(p) + me.item;
    POOL_UNROLL
    for (int i = 0; i < K::words; i++) {
      other.lane[i] = pool_load<K::item_lanes>(b.parts + (record * K::words + i) * K::item_lanes);
    }
    K::Body::merge(total.lane, other.lane);
  }
  pool_store_tallies(p, b, t, me, total);
}
