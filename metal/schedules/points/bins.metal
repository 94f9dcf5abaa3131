// The maps' gradient, from points sorted by the first cell that they read: their bin.
//
// Each cell adds up, in order, the points of the K::corners bins that can reach it. A bin of more
// than p.block points is crowded. An earlier launch sums it in blocks of the sorted order, each for
// the bin that holds its first point, and the cell adds up those.
#pragma once
#include "geometry/points.metal"

template <typename K>
POOL_FN int pool_points_of_sample(thread const PoolPointParams& p) {
  return p.queries * K::levels * K::points;
}

template <typename K>
POOL_FN void pool_bin_points(thread const PoolPointParams& p, PoolPointBuffers<K> b, PoolThread t) {
  pool_index sample = pool_thread_item(t);
  const int number = pool_take_digit(sample, p.by_items);
  const PoolSample s = pool_sample(p, sample);
  if (s.image >= p.images) return;
  const PoolPoint<K> point = pool_read_point(p, b, s, number);
  const PoolFootprint<K> f = pool_footprint(point, pool_map_of_point<K>(p, number));
  const PoolRange cells = pool_cells_read(f);
  b.marks[pool_thread_item(t)] = cells.end ? cells.begin : p.cells;
}

template <typename K>
struct PoolMapCell {
  int at[K::rank];
  PoolPointMap map;
};

template <typename K>
POOL_FN PoolMapCell<K> pool_map_cell(thread const PoolPointParams& p, int number) {
  PoolMapCell<K> cell;
  cell.map = pool_map_of_cell<K>(p, number);
  uint rest = uint(number - cell.map.start);
  POOL_UNROLL
  for (int a = 0; a < K::rank; a++) {
    cell.at[a] = int(a + 1 < K::rank ? rest % uint(cell.map.size[a]) : rest);
    rest /= uint(cell.map.size[a]);
  }
  return cell;
}

// Adds a point's cotangents, by the weight with which it read the cell.
template <typename K>
POOL_FN void pool_add_point(thread const PoolPointParams& p, PoolPointBuffers<K> b, PoolSample s,
                            thread const PoolMapCell<K>& cell, int number, int lane,
                            thread PoolChannelSums<K>& sums) {
  const PoolPoint<K> point = pool_read_point(p, b, s, number);
  const auto read =
      pool_read_channels<K>(p, b.cotangents, s, p.queries, pool_query_of<K>(number), true, lane);
  const PoolFootprint<K> f = pool_footprint(point, cell.map);
  float weight = point.weight;
  bool real = true;
  POOL_UNROLL
  for (int a = 0; a < K::rank; a++) {
    float share = 0.0f;
    bool any = false;
    POOL_UNROLL
    for (int i = 0; i < K::taps; i++) {
      const bool hits = f.axis[a].real[i] && f.axis[a].cell[i] == cell.at[a];
      share += hits ? f.axis[a].weight[i] : 0.0f, any = any || hits;
    }
    weight *= share, real = real && any;
  }
  // A weight of zero would let a NaN into a cell that the point did not read.
  PoolChannelSums<K> more = sums;
  pool_add_channels(more, read, weight);
  POOL_UNROLL
  for (int i = 0; i < K::batch; i++) {
    POOL_UNROLL
    for (int c = 0; c < K::lanes; c++) sums.lane[i][c] = real ? more.lane[i][c] : sums.lane[i][c];
  }
}

// A thread's number is (sample, block, corner, lane).
template <typename K>
POOL_FN void pool_sum_crowds(thread const PoolPointParams& p, PoolPointBuffers<K> b, PoolThread t) {
  pool_index sample = pool_thread_item(t);
  const int lane = pool_take_digit(sample, p.by_team), item = pool_take_digit(sample, p.by_items);
  const PoolSample s = pool_sample(p, sample);
  if (s.image >= p.images) return;
  const pool_index row = sample * pool_points_of_sample<K>(p);
  const int first = item / K::corners * p.block, bin = b.keys[row + first];
  const device int* starts = b.starts + (sample * (p.cells + 1) + bin);
  const PoolRange all = {starts[0], starts[int(bin < p.cells)]};
  PoolChannelSums<K> sums = {};
  if (all.end - all.begin > p.block) {
    PoolMapCell<K> cell = pool_map_cell<K>(p, bin);
    POOL_UNROLL
    for (int a = 0; a < K::rank; a++) cell.at[a] += pool_tap_of<K>(item % K::corners, a);
    // A bin's first block also takes the points before it.
    const int end = pool_lesser(first + p.block, all.end);
    POOL_ROLLED
    for (int at = first - all.begin < p.block ? all.begin : first; at < end; at++) {
      pool_add_point(p, b, s, cell, b.order[row + at], lane, sums);
    }
  }
  pool_store_channels(p, b, b.partial, PoolSeat{s, 0, item, lane, true}, p.by_items.value, sums);
}

template <typename K>
POOL_FN void pool_add_crowd(thread const PoolPointParams& p, PoolPointBuffers<K> b, PoolSeat seat,
                            PoolRange points, int corner, thread PoolChannelSums<K>& sums) {
  const int end = (points.end + p.block - 1) / p.block;
  POOL_ROLLED
  for (int block = (points.begin + p.block - 1) / p.block; block < end; block++) {
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      const int channel = pool_lesser(pool_own_channel<K>(p, seat.lane, i), p.channels - K::lanes);
      const pool_index offset = pool_item_offset<K>(p, seat.sample, p.blocks * K::corners,
                                                    block * K::corners + corner, channel);
      const auto part = pool_load<K::lanes>(b.parts + offset);
      POOL_UNROLL
      for (int c = 0; c < K::lanes; c++) sums.lane[i][c] += pool_get(part, c);
    }
  }
}

// The sorted points of the bin whose corner of that number is the cell.
template <typename K>
POOL_FN PoolRange pool_bin_behind(const device int* starts, thread const PoolMapCell<K>& cell,
                                  int corner) {
  int bin = 0;
  bool real = true;
  POOL_UNROLL
  for (int a = K::rank - 1; a >= 0; a--) {
    const int at = cell.at[a] - pool_tap_of<K>(corner, a);
    bin = bin * cell.map.size[a] + at, real = real && at >= 0;
  }
  starts += cell.map.start + (real ? bin : 0);
  return PoolRange{starts[0], starts[int(real)]};
}

template <typename K>
POOL_FN void pool_gather_bins(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                              PoolThread t) {
  const PoolSeat seat = pool_seat<K>(p, pool_thread_item(t));
  if (!seat.real) return;
  const int number = seat.row * p.columns + seat.column;
  const PoolMapCell<K> cell = pool_map_cell<K>(p, number);
  const pool_index sample = seat.sample.image * p.by_heads.value + seat.sample.head;
  const device int* starts = b.starts + sample * (p.cells + 1);
  const device int* order = b.order + sample * pool_points_of_sample<K>(p);

  // One loop takes all the bins, so that threads wait for each other once and not at each.
  int firsts[K::corners], skips[K::corners], total = 0;
  bool crowded = false;
  POOL_UNROLL
  for (int k = 0; k < K::corners; k++) {
    const PoolRange points = pool_bin_behind(starts, cell, k);
    const int count = points.end - points.begin;
    firsts[k] = total, skips[k] = points.begin - total;
    total += count > p.block ? 0 : count, crowded = crowded || count > p.block;
  }
  PoolChannelSums<K> sums = {};
  // Each turn fetches the next one's point.
  POOL_ROLLED
  for (int turn = 0, point = 0; turn <= total; turn++) {
    int skip = skips[0];
    POOL_UNROLL
    for (int k = 1; k < K::corners; k++) skip = turn >= firsts[k] ? skips[k] : skip;
    const int next = order[turn < total ? turn + skip : 0];
    if (turn) pool_add_point(p, b, seat.sample, cell, point, seat.lane, sums);
    point = next;
  }
  POOL_ROLLED
  for (int k = 0; crowded && k < K::corners; k++) {
    const PoolRange points = pool_bin_behind(starts, cell, k);
    if (points.end - points.begin > p.block) pool_add_crowd(p, b, seat, points, k, sums);
  }
  pool_store_channels(p, b, b.target, seat, p.cells, sums);
}
