// Sorts each row of keys, stably, a digit to a pass, and finds where each key's entries start.
//
// A key that is not from 0 to size - 1 counts as `size`. A group takes a block of a row, and each
// of its SIMD groups a stretch of that, with counters of its own. Where a row has several blocks, a
// launch before each pass counts their digits.
#pragma once
#include "common/teams.metal"
#include "common/threads.metal"
#include "dialect_counting.metal"

struct PoolSortParams {
  int rows, length, size, shift, bits, stretch;
  PoolDivisor by_blocks, by_starts;
};

template <typename K>
struct PoolSortBuffers {
  const device int* keys;
  const device int* order;   // not read in the first pass
  const device int* counts;  // (row, block, digit); not read if rows have one block
  device int* sorted_keys;
  device int* sorted_order;
  device int* target;
};

struct PoolStretch {
  pool_index row;
  int block, number, lane;
  PoolRange entries;
};

// Where threads have no SIMD groups, the first few take a stretch each, and the others none.
template <typename K>
POOL_FN PoolStretch pool_stretch(thread const PoolSortParams& p, PoolThread t) {
  PoolStretch own = {t.group, 0, t.index / pool_simd_width, t.index % pool_simd_width, {0, 0}};
  own.block = pool_take_digit(own.row, p.by_blocks);
  if (own.row >= p.rows || own.number >= K::stretches) return own;
  own.entries.begin = (own.block * K::stretches + own.number) * p.stretch;
  own.entries.end = pool_lesser(own.entries.begin + p.stretch, p.length);
  return own;
}

template <typename K>
POOL_FN int pool_sort_key(thread const PoolSortParams& p, PoolSortBuffers<K> b, pool_index offset) {
  return int(pool_lesser(uint(b.keys[offset]), uint(p.size)));
}

POOL_FN int pool_sort_digit(thread const PoolSortParams& p, int key) {
  return key >> p.shift & ((1 << p.bits) - 1);
}

// Fills the counters, which are (stretch, digit).
template <typename K>
POOL_FN void pool_count_stretches(thread const PoolSortParams& p, PoolSortBuffers<K> b,
                                  PoolThread t, PoolStretch own) {
  threadgroup uint* counters = (threadgroup uint*)t.memory;
  POOL_ROLLED
  for (int i = t.index; i < K::stretches << p.bits; i += K::threads) counters[i] = 0;
  pool_barrier();
  POOL_ROLLED
  for (int first = own.entries.begin + own.lane; first < own.entries.end;
       first += K::batch * pool_simd_width) {
    int keys[K::batch];
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      const int entry = pool_lesser(first + i * pool_simd_width, p.length - 1);
      keys[i] = pool_sort_key(p, b, own.row * p.length + entry);
    }
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      if (first + i * pool_simd_width >= own.entries.end) continue;
      pool_atomic_add(counters + (own.number << p.bits) + pool_sort_digit(p, keys[i]), 1);
    }
  }
  pool_barrier();
}

template <typename K>
POOL_FN int pool_digit_count(thread const PoolSortParams& p, PoolThread t, int digit) {
  int count = 0;
  POOL_UNROLL
  for (int i = 0; i < K::stretches; i++)
    count += ((threadgroup int*)t.memory)[(i << p.bits) + digit];
  return count;
}

template <typename K>
POOL_FN void pool_count_digits(thread const PoolSortParams& p, PoolSortBuffers<K> b, PoolThread t) {
  const PoolStretch own = pool_stretch<K>(p, t);
  if (own.row >= p.rows) return;
  pool_count_stretches<K>(p, b, t, own);
  POOL_ROLLED
  for (int digit = t.index; digit < 1 << p.bits; digit += K::threads) {
    b.target[(t.group << p.bits) + digit] = pool_digit_count<K>(p, t, digit);
  }
}

// The sum of the values of the threads before this one. All threads of the group must call it.
template <typename K>
POOL_FN int pool_sum_before(PoolThread t, threadgroup int* room, int value) {
  constexpr int ROW = 16, PITCH = ROW + 1;  // a row of values, and then its sum
  const int row = t.index / ROW, column = t.index % ROW;
  room[row * PITCH + column] = value;
  pool_barrier();
  if (t.index < K::threads / ROW) {
    int sum = 0;
    POOL_UNROLL
    for (int i = t.index * PITCH, n = 0; n < ROW; n++) {
      const int next = room[i + n];
      room[i + n] = sum, sum += next;
    }
    room[t.index * PITCH + ROW] = sum;
  }
  pool_barrier();
  int before = room[row * PITCH + column];
  POOL_ROLLED
  for (int i = 0; i < row; i++) before += room[i * PITCH + ROW];
  return before;
}

// Turns each counter into the place of the first entry that it counted.
template <typename K>
POOL_FN void pool_start_stretches(thread const PoolSortParams& p, PoolSortBuffers<K> b,
                                  PoolThread t, PoolStretch own) {
  constexpr int EACH = (1 << K::most_bits) / K::threads;
  threadgroup int* counters = (threadgroup int*)t.memory;
  const int blocks = p.by_blocks.value, first = t.index * EACH, digits = 1 << p.bits;
  int totals[EACH] = {}, earlier[EACH] = {}, sum = 0;
  POOL_UNROLL
  for (int i = 0; i < EACH; i++) {
    if (first + i >= digits) continue;
    if (blocks == 1) totals[i] = pool_digit_count<K>(p, t, first + i);
    POOL_ROLLED
    for (int block = 0; blocks > 1 && block < blocks; block += K::batch) {
      POOL_UNROLL
      for (int j = 0; j < K::batch; j++) {
        const pool_index at = own.row * blocks + pool_lesser(block + j, blocks - 1);
        const int count = b.counts[(at << p.bits) + first + i];
        totals[i] += count * int(block + j < blocks);
        earlier[i] += count * int(block + j < own.block);
      }
    }
    sum += totals[i];
  }
  int start = pool_sum_before<K>(t, counters + (K::stretches << K::most_bits), sum);
  POOL_UNROLL
  for (int i = 0; i < EACH; i++) {
    int place = start + earlier[i];
    POOL_ROLLED
    for (int at = first + i; first + i < digits && at < K::stretches * digits; at += digits) {
      const int count = counters[at];
      counters[at] = place, place += count;
    }
    start += totals[i];
  }
  pool_barrier();
}

// Takes the next place for a digit, in the order of the SIMD group's threads, which all call it.
template <typename K>
POOL_FN int pool_take_place(threadgroup uint* counters, int digit, int lane, bool real) {
  if (pool_simd_width == 1) return real ? int(pool_atomic_add(counters + digit, 1)) : 0;
  uint peers = pool_ballot(real);
  POOL_UNROLL
  for (int bit = 0; bit < K::most_bits; bit++) {
    const bool set = (digit >> bit & 1) != 0;
    peers &= pool_ballot(set) ^ (set ? 0u : ~0u);
  }
  const int rank = pool_count_bits(peers & ((1u << lane) - 1));
  uint start = 0;
  if (real && rank == 0) start = pool_atomic_add(counters + digit, uint(pool_count_bits(peers)));
  return int(pool_word_of_lane(start, pool_count_bits(~peers & (peers - 1)) & 31)) + rank;
}

template <typename K>
POOL_FN void pool_sort_by_digit(thread const PoolSortParams& p, PoolSortBuffers<K> b,
                                PoolThread t) {
  const PoolStretch own = pool_stretch<K>(p, t);
  if (own.row >= p.rows) return;
  pool_count_stretches<K>(p, b, t, own);
  pool_start_stretches<K>(p, b, t, own);
  const pool_index row = own.row * p.length;
  POOL_ROLLED
  for (int first = own.entries.begin; first < own.entries.end;
       first += K::moves * pool_simd_width) {
    int keys[K::moves], origins[K::moves];
    POOL_UNROLL
    for (int i = 0; i < K::moves; i++) {
      origins[i] = pool_lesser(first + i * pool_simd_width + own.lane, p.length - 1);
      keys[i] = pool_sort_key(p, b, row + origins[i]);
      if (p.shift) origins[i] = b.order[row + origins[i]];
    }
    POOL_UNROLL
    for (int i = 0; i < K::moves; i++) {
      const bool real = first + i * pool_simd_width + own.lane < own.entries.end;
      const int place = pool_take_place<K>((threadgroup uint*)t.memory + (own.number << p.bits),
                                           pool_sort_digit(p, keys[i]), own.lane, real);
      if (real) b.sorted_keys[row + place] = keys[i], b.sorted_order[row + place] = origins[i];
    }
  }
}

// For each key from 0 to `size`, how many of a row's sorted keys are less. A thread searches for
// several, so that their loads overlap.
template <typename K>
POOL_FN void pool_find_starts(thread const PoolSortParams& p, PoolSortBuffers<K> b, PoolThread t) {
  pool_index row = pool_thread_item(t);
  const int first = pool_take_digit(row, p.by_starts);
  if (row >= p.rows) return;
  const device int* keys = b.keys + row * p.length;
  int low[K::searches] = {};
  POOL_ROLLED
  for (int left = p.length; left > 1; left -= left / 2) {
    POOL_UNROLL
    for (int i = 0; i < K::searches; i++) {
      if (keys[low[i] + left / 2] < first + i * p.by_starts.value) low[i] += left / 2;
    }
  }
  POOL_UNROLL
  for (int i = 0; i < K::searches; i++) {
    const int key = first + i * p.by_starts.value, start = low[i] + int(keys[low[i]] < key);
    if (key <= p.size) b.target[row * (p.size + 1) + key] = start;
  }
}
