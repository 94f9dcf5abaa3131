// The maps' gradient, added up in integers, whose order does not matter.
//
// A group owns p.tile cells of one channel, as 64-bit sums in threadgroup memory. It visits the
// chunks of points that can reach them, which an earlier launch has marked. Each pass takes the
// cotangents that are near the largest left, so a small one beside a huge one keeps its digits.
// NaN and infinities have a pass of their own, in which the two words count those of each sign.
#pragma once
#include "geometry/points.metal"
#include "common/teams.metal"
#include "dialect_counting.metal"

// A chunk's marks. Magnitudes are the bits of floats, which have the same order.
enum { POOL_MINUS_FIRST_CELL, POOL_END_CELL, POOL_MAGNITUDE, POOL_MARKS };
POOL_CONSTANT int pool_infinite_magnitude = 0x7f800000;

POOL_FN int pool_magnitude(float x) { return pool_bits(x) & 0x7fffffff; }
POOL_FN int pool_greater(int a, int b) { return a > b ? a : b; }
POOL_FN float pool_power_of_two(int exponent) { return pool_from_bits((exponent + 127) << 23); }

// Right in the first thread of each SIMD group.
POOL_FN int pool_greatest_of_lanes(int value) {
  POOL_UNROLL
  for (int delta = pool_simd_width / 2; delta; delta /= 2) {
    value = pool_greater(value, pool_shuffle_down(value, delta));
  }
  return value;
}

template <typename K>
POOL_FN float pool_weighted_cotangent(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                                      PoolSample s, int number, int channel, float weight) {
  const int query = pool_query_of<K>(number);
  return weight * float(b.cotangents[pool_item_offset<K>(p, s, p.queries, query, channel)]);
}

// Each SIMD group marks a chunk, for all channels.
template <typename K>
POOL_FN void pool_mark_chunks(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                              PoolThread t) {
  const int lane = t.index % 32, last = p.queries * K::levels * K::points - 1;
  const pool_index chunk = pool_thread_item(t) / 32;
  pool_index sample = chunk;
  const int first = pool_take_digit(sample, p.by_items) * K::chunk;
  const PoolSample s = pool_sample(p, sample);
  if (s.image >= p.images || lane >= pool_simd_width) return;
  int marks[POOL_MARKS] = {-p.cells, 0, 0};
  for (int i = 0; i < K::chunk; i += pool_simd_width) {
    const int number = pool_lesser(first + i + lane, last);
    const PoolPoint<K> point = pool_read_point(p, b, s, number);
    const PoolFootprint<K> f = pool_footprint(point, pool_map_of_point<K>(p, number));
    const PoolRange cells = pool_cells_read(f);
    marks[0] = pool_greater(marks[0], cells.end ? -cells.begin : -p.cells);
    marks[1] = pool_greater(marks[1], cells.end);
    for (int channel = 0; channel < p.channels; channel++) {
      const float value = pool_weighted_cotangent(p, b, s, number, channel, point.weight);
      marks[2] = pool_greater(marks[2], pool_magnitude(value));
    }
  }
  POOL_UNROLL
  for (int i = 0; i < POOL_MARKS; i++) {
    const int mark = pool_greatest_of_lanes(marks[i]);
    if (lane == 0) b.marks[chunk * POOL_MARKS + i] = mark;
  }
}

// A pass takes magnitudes above `least` and up to `most`, times two to the power `exponent`.
struct PoolFixedPass {
  int least, most, exponent;
};

// A sum has room for every listed point, and the least of a pass keeps K::digits bits.
template <typename K>
POOL_FN PoolFixedPass pool_fixed_pass(int most, int points) {
  if (most >= pool_infinite_magnitude) return PoolFixedPass{pool_infinite_magnitude - 1, most, 0};
  const int bits = 60 - ((pool_bits(float(points)) >> 23) - 127), top = most >> 23;
  const int least = (pool_greater(top + 1 - (bits - K::digits), 0) << 23) - 1;
  return PoolFixedPass{pool_greater(least, 0), most, bits - (top - 126)};
}

// In two steps, since the power may be beyond a float's range.
POOL_FN float pool_times_power_of_two(float x, int exponent) {
  return x * pool_power_of_two(exponent / 2) * pool_power_of_two(exponent - exponent / 2);
}

struct PoolFixedTile {
  PoolSample sample;
  int channel, first, count, chunks;
  threadgroup uint* low;
  threadgroup uint* high;
  threadgroup uint16_t* listed;
};

// Returns the largest magnitude that this thread left for a later pass.
template <int BATCH, bool FINITE, typename K>
POOL_FN int pool_add_fixed(thread const PoolPointParams& p, PoolPointBuffers<K> b, PoolThread t,
                           PoolFixedTile tile, PoolFixedPass pass) {
  const int points = p.queries * K::levels * K::points;
  int left = 0;
  POOL_ROLLED
  for (int turn = 0; turn < tile.chunks; turn += BATCH) {
    PoolPoint<K> read[BATCH];
    float values[BATCH];
    int numbers[BATCH];
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      numbers[i] = int(tile.listed[pool_lesser(turn + i, tile.chunks - 1)]) * K::chunk + t.index;
      const int number = pool_lesser(numbers[i], points - 1);
      read[i] = pool_read_point(p, b, tile.sample, number);
      values[i] = pool_weighted_cotangent(p, b, tile.sample, number, tile.channel, read[i].weight);
    }
    POOL_UNROLL
    for (int i = 0; i < BATCH; i++) {
      const int magnitude = pool_magnitude(values[i]);
      if (magnitude <= pass.least) left = pool_greater(left, magnitude);
      const bool taken = magnitude > pass.least && magnitude <= pass.most;
      if (!taken || turn + i >= tile.chunks || numbers[i] >= points) continue;
      const PoolFootprint<K> f = pool_footprint(read[i], pool_map_of_point<K>(p, numbers[i]));
      const float scaled = pool_times_power_of_two(values[i], pass.exponent);
      POOL_UNROLL
      for (int k = 0; k < K::corners; k++) {
        const PoolCorner at = pool_corner(f, k);
        const int cell = at.cell - tile.first;
        if (!at.real || !pool_within(cell, tile.count)) continue;
        const float term = at.weight * scaled;
        const pool_long whole = FINITE ? pool_long(term) : 0;
        const uint low = FINITE ? uint(whole) : uint(!(term < 0.0f));
        const uint high = FINITE ? uint(whole >> 32) : uint(!(term > 0.0f));
        const bool carries = pool_atomic_add(tile.low + cell, low) + low < low;
        pool_atomic_add(tile.high + cell, high + uint(carries));
      }
    }
  }
  return left;
}

POOL_FN float pool_fixed_value(uint low, uint high, PoolFixedPass pass) {
  if (pass.most >= pool_infinite_magnitude)
    return (low ? INFINITY : 0.0f) - (high ? INFINITY : 0.0f);
  const pool_long whole = pool_long(uint64_t(high) << 32 | uint64_t(low));
  return pool_times_power_of_two(float(whole), -pass.exponent);
}

// A group's number is (sample, tile, channel), and it has a thread for each point of a chunk.
template <typename K>
POOL_FN void pool_fixed_tiles(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                              PoolThread t) {
  constexpr int CELLS = K::each * K::chunk;
  threadgroup uint* words = (threadgroup uint*)t.memory;
  threadgroup uint* chunks = words + 2 * CELLS;
  threadgroup uint* most = chunks + 1;
  pool_index sample = t.group;
  PoolFixedTile tile = {{}, 0, 0, 0, 0, words, words + CELLS, (threadgroup uint16_t*)(most + 1)};
  tile.channel = pool_take_digit(sample, p.by_team);
  tile.first = pool_take_digit(sample, p.by_tiles) * p.tile;
  tile.count = pool_lesser(p.tile, p.cells - tile.first);
  tile.sample = pool_sample(p, sample);
  if (tile.sample.image >= p.images) return;

  if (t.index < 2) chunks[t.index] = 0;
  pool_barrier();
  POOL_ROLLED
  for (int chunk = t.index; chunk < p.by_items.value; chunk += K::chunk) {
    const device int* marks = b.keys + (sample * p.by_items.value + chunk) * POOL_MARKS;
    const int first = -marks[POOL_MINUS_FIRST_CELL], end = marks[POOL_END_CELL];
    if (first >= tile.first + tile.count || end <= tile.first) continue;
    tile.listed[pool_atomic_add(chunks, 1)] = uint16_t(chunk);
    pool_atomic_max(most, uint(marks[POOL_MAGNITUDE]));
  }
  float sums[K::each] = {};
  for (;;) {
    POOL_ROLLED
    for (int cell = t.index; cell < tile.count; cell += K::chunk)
      tile.low[cell] = tile.high[cell] = 0;
    pool_barrier();
    tile.chunks = int(*chunks);
    const PoolFixedPass pass = pool_fixed_pass<K>(int(*most), tile.chunks* K::chunk);
    if (!pass.most) break;
    const int left = pass.most < pool_infinite_magnitude
                         ? pool_add_fixed<K::batch, true>(p, b, t, tile, pass)
                         : pool_add_fixed<1, false>(p, b, t, tile, pass);
    pool_barrier();
    if (t.index == 0) *most = 0;
    POOL_UNROLL
    for (int i = 0; i < K::each; i++) {
      const int cell = i * K::chunk + t.index;
      if (cell >= tile.count) break;
      sums[i] += pool_fixed_value(tile.low[cell], tile.high[cell], pass);
    }
    pool_barrier();
    if (left) pool_atomic_max(most, uint(left));
  }
  POOL_UNROLL
  for (int i = 0; i < K::each; i++) {
    const int cell = i * K::chunk + t.index;
    if (cell >= tile.count) break;
    b.target[pool_item_offset<K>(p, tile.sample, p.cells, tile.first + cell, tile.channel)] =
        typename K::Source(sums[i]);
  }
}
