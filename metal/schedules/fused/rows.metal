// Elementwise work on a channels-last array, which may be several arrays side by side.
//
// A row is the channels of one cell. Each thread makes K::width neighbouring channels of one row:
// it finds the part that holds them, and passes them through K::Formula.
#pragma once
#include "common/threads.metal"
#include "common/vectors.metal"

template <int PARTS>
struct PoolRowParams {
  int items;
  PoolDivisor vectors_in_row, rows_in_sample;
  int ends[PARTS];  // the channel after each part's last
};

template <typename K>
struct PoolRowBuffers {
  const device typename K::Target* parts[K::parts];
  device typename K::Target* target;
  typename K::Formula formula;
};

// Where a thread's channels are in an operand of each shape.
struct PoolRowOffsets {
  int cell, sample, channel;
};

template <typename K>
POOL_FN void pool_rows(thread const PoolRowParams<K::parts>& p, PoolRowBuffers<K> b, PoolThread t) {
  const int item = pool_thread_item(t);
  if (item >= p.items) return;
  int row = item;
  const int channel = pool_take_digit(row, p.vectors_in_row) * K::width;
  const int sample = pool_quotient(row, p.rows_in_sample);

  const device typename K::Target* part = b.parts[0];
  int begin = 0, end = p.ends[0];
  POOL_UNROLL
  for (int i = 1; i < K::parts; i++) {
    if (channel >= end) part = b.parts[i], begin = end, end = p.ends[i];
  }
  const PoolRowOffsets at = {item * K::width, sample * p.ends[K::parts - 1] + channel, channel};
  const pool_vec<float, K::width> joined =
      pool_convert(pool_load<K::width>(part + (row * (end - begin) + channel - begin)), 0.0f);
  const pool_vec<float, K::width> result = K::Formula::apply(b.formula, at, joined);
  pool_store(b.target + at.cell, pool_convert(result, typename K::Target(0.0f)));
}
