// One pass over arrays that broadcast to one shape. It stores elementwise results, and reduces any
// number of others along the same axes.
//
// Every axis is kept or reduced, and a vector lies along the last. An item is one place on the kept
// axes, and a team of threads shares its steps along the reduced ones. A thread's index is (item,
// lane in the team, adjacent item), the last running fastest so that loads coalesce. When there are
// too few items to fill the GPU, each is also cut into parts, which a second launch merges.
//
// K::Body is generated. It reads a step's Cells, adds them to the tallies, and finishes an item.
#pragma once
#include "common/threads.metal"
#include "reducers/tallies.metal"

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

template <typename K, int N>
struct PoolTallies {
  PoolWord<N> word[K::words > 0 ? K::words : 1];
};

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
    for (int i = 0; i < BATCH; i++) Body::add(body, p, places[i], cells[i], tallies.word);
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
    for (int i = 0; i < K::words; i++) part.word[i] = pool_part<K::item_lanes>(tallies.word[i], lane);
    if (lane == 0) total = part;
    if (lane > 0) K::Body::merge(total.word, part.word);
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
  int rest = t.index;
  const int adjacent = pool_take_digit(rest, p.by_adjacent), lane = pool_take_digit(rest, p.by_team);
  const int slot = rest * p.by_adjacent.value + adjacent;
  const pool_index item = group * p.items_per_group + slot;
  return PoolSweeper{item, part, lane, slot,
                     slot < p.items_per_group && item < pool_sweep_count<K, false>(p)};
}

// Halves the team until its first lane holds the total, and stores that. Every thread of the group
// must call this.
template <typename K>
POOL_FN void pool_store_tallies(thread const PoolSweepParams<K::axes>& p, PoolSweepBuffers<K> b,
                                PoolThread t, PoolSweeper me, PoolTallies<K, K::item_lanes> total) {
  typedef PoolWord<K::item_lanes> Word;
  threadgroup Word* words = (threadgroup Word*)t.memory + me.slot;
  const int lane_pitch = p.items_per_group, word_pitch = p.by_team.value / 2 * lane_pitch;
  for (int lanes = p.by_team.value; lanes > 1;) {
    const int kept = (lanes + 1) / 2;
    if (me.busy && me.lane >= kept && me.lane < lanes) {
      POOL_UNROLL
      for (int i = 0; i < K::words; i++) {
        words[i * word_pitch + (me.lane - kept) * lane_pitch] = total.word[i];
      }
    }
    pool_barrier();
    if (me.busy && me.lane + kept < lanes) {
      PoolTallies<K, K::item_lanes> other;
      POOL_UNROLL
      for (int i = 0; i < K::words; i++) other.word[i] = words[i * word_pitch + me.lane * lane_pitch];
      K::Body::merge(total.word, other.word);
    }
    pool_barrier();
    lanes = kept;
  }
  if (!me.busy || me.lane > 0) return;
  if (K::partial) {
    const pool_index record = me.part * pool_sweep_count<K, false>(p) + me.item;
    POOL_UNROLL
    for (int i = 0; i < K::words; i++) {
      pool_store(b.partial + (record * K::words + i) * K::item_lanes, total.word[i]);
    }
  } else {
    const PoolSweepPlace<K::axes> item = pool_sweep_to<K, false>(p, PoolSweepPlace<K::axes>(), me.item);
    K::Body::finish(b.body, p, item, total.word);
  }
}

template <typename K>
POOL_FN void pool_sweep(thread const PoolSweepParams<K::axes>& p, PoolSweepBuffers<K> b,
                        PoolThread t) {
  pool_index group = t.group;
  const int part = pool_take_digit(group, p.by_parts);
  const PoolSweeper me = pool_sweeper<K>(p, t, group, part);
  PoolTallies<K, K::lanes> tallies;
  K::Body::start(tallies.word);
  if (me.busy) {
    const PoolSweepPlace<K::axes> item = pool_sweep_to<K, false>(p, PoolSweepPlace<K::axes>(), me.item);
    const pool_index begin = pool_index(part) * p.part_steps;
    const pool_index end = pool_lesser(begin + p.part_steps, pool_sweep_count<K, true>(p));
    pool_index step = begin + me.lane;
    if (!pool_is_wary()) step = pool_sweep_steps<K, K::batch>(p, b.body, item, step, end, tallies);
    pool_sweep_steps<K, 1>(p, b.body, item, step, end, tallies);
  }
  if (K::words > 0) pool_store_tallies(p, b, t, me, pool_item_tallies(tallies));
}

// The second launch: a team merges the parts of each item.
template <typename K>
POOL_FN void pool_merge_sweep(thread const PoolSweepParams<K::axes>& p, PoolSweepBuffers<K> b,
                              PoolThread t) {
  const PoolSweeper me = pool_sweeper<K>(p, t, t.group, 0);
  PoolTallies<K, K::item_lanes> total, other;
  K::Body::start(total.word);
  for (int part = me.lane; me.busy && part < p.by_parts.value; part += p.by_team.value) {
    const pool_index record = part * pool_sweep_count<K, false>(p) + me.item;
    POOL_UNROLL
    for (int i = 0; i < K::words; i++) {
      other.word[i] = pool_load<K::item_lanes>(b.parts + (record * K::words + i) * K::item_lanes);
    }
    K::Body::merge(total.word, other.word);
  }
  pool_store_tallies(p, b, t, me, total);
}
