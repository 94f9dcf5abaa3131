// Reads maps at points, and finds the gradients of the points' coordinates and weights.
#pragma once
#include "geometry/points.metal"

// A thread takes some channels of K::rows queries, one below the other.
template <typename K>
POOL_FN void pool_sample_points(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                                PoolThread t) {
  constexpr int EACH = K::levels * K::points;
  PoolSeat seat = pool_seat<K>(p, pool_thread_item(t));
  if (!seat.real) return;
  PoolChannelSums<K> sums[K::rows] = {};
  for (int own = 0; own < EACH; own++) {
    PoolPoint<K> points[K::rows];
    POOL_UNROLL
    for (int r = 0; r < K::rows; r++) {
      const int query = pool_lesser(seat.row + r, p.rows - 1) * p.columns + seat.column;
      points[r] = pool_read_point(p, b, seat.sample, query * EACH + own);
    }
    PoolFootprint<K> footprints[K::rows];
    PoolCorners<K> read[K::rows];
    POOL_UNROLL
    for (int r = 0; r < K::rows; r++) {
      footprints[r] = pool_footprint(points[r], pool_map_of_point<K>(p, own));
      read[r] = pool_read_corners(p, b, seat.sample, footprints[r], seat.lane);
    }
    POOL_UNROLL
    for (int i = 0; i < K::rows * K::corners; i++) {
      const int r = i / K::corners, k = i % K::corners;
      const float weight = pool_corner(footprints[r], k).weight * points[r].weight;
      pool_add_channels(sums[r], read[r].corner[k], weight);
    }
  }
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++, seat.row++) {
    if (!r || seat.row < p.rows) pool_store_channels(p, b, b.target, seat, p.queries, sums[r]);
  }
}

// For each coordinate and then the weight, what a thread's channels add to the gradient.
template <typename K>
struct PoolPointSlopes {
  float of[K::rank + 1];
};

template <typename K>
POOL_FN PoolPointSlopes<K> pool_point_slopes(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                                             PoolSample s, int number, int lane) {
  const PoolPoint<K> point = pool_read_point(p, b, s, number);
  const PoolFootprint<K> f = pool_footprint(point, pool_map_of_point<K>(p, number));
  const int step = p.by_team.value * K::batch * K::lanes, query = pool_query_of<K>(number);
  float products[K::corners] = {};
  POOL_ROLLED
  for (int skipped = 0; skipped < p.channels; skipped += step) {
    const auto cotangents =
        pool_read_channels<K>(p, b.cotangents, s, p.queries, query, true, lane, skipped);
    const PoolCorners<K> read = pool_read_corners(p, b, s, f, lane, skipped);
    POOL_UNROLL
    for (int k = 0; k < K::corners; k++) {
      const PoolChannels<K> values = read.corner[k];
      POOL_UNROLL
      for (int i = 0; i < K::batch; i++) {
        float sum = products[k];
        POOL_UNROLL
        for (int c = 0; c < K::lanes; c++) {
          sum += float(pool_get(cotangents.vector[i], c)) * float(pool_get(values.vector[i], c));
        }
        const bool counts = !K::ragged || skipped + pool_own_channel<K>(p, lane, i) < p.channels;
        products[k] = counts ? sum : products[k];
      }
    }
  }
  PoolPointSlopes<K> slopes = {};
  POOL_UNROLL
  for (int a = 0; a <= K::rank; a++) {
    POOL_UNROLL
    for (int k = 0; k < K::corners; k++) {
      const PoolCorner at = pool_corner(f, k, a);
      slopes.of[a] += at.weight * (at.real ? products[k] : 0.0f);
    }
    if (a < K::rank) slopes.of[a] *= point.weight;
  }
  return slopes;
}

// A group takes by_items points, each with a team, whose first thread adds up the others' sums.
template <typename K>
POOL_FN void pool_point_gradients(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                                  PoolThread t) {
  constexpr int EACH = K::levels * K::points, SUMS = K::rank + K::weighted;
  const int team = p.by_team.value, items = p.by_items.value;
  int slow = t.index;
  const int quick = pool_take_digit(slow, K::channels_last ? p.by_team : p.by_items);
  const int lane = K::channels_last ? quick : slow, item = K::channels_last ? slow : quick;
  const pool_index place = t.group * items + item;
  const PoolSeat seat = pool_seat<K>(p, place / EACH, false);
  const int number = (seat.row * p.columns + seat.column) * EACH + int(place % EACH);
  const bool busy = seat.real && lane < team && item < items;
  PoolPointSlopes<K> slopes = {};
  if (busy) slopes = pool_point_slopes(p, b, seat.sample, number, lane);
  if (K::teams) {
    threadgroup float* sums = (threadgroup float*)t.memory + t.index * SUMS;
    POOL_UNROLL
    for (int a = 0; a < SUMS; a++) sums[a] = slopes.of[a];
    pool_barrier();
    for (int other = 1; busy && lane == 0 && other < team; other++) {
      POOL_UNROLL
      for (int a = 0; a < SUMS; a++) {
        slopes.of[a] += sums[other * (K::channels_last ? 1 : items) * SUMS + a];
      }
    }
  }
  if (!busy || lane) return;
  const pool_index offset = pool_point_offset<K>(p, seat.sample, number);
  POOL_UNROLL
  for (int a = 0; a < K::rank; a++) {
    b.place_gradients[offset * K::rank + a] = typename K::Coordinate(slopes.of[a]);
  }
  if (K::weighted) b.weight_gradients[offset] = typename K::Weight(slopes.of[K::rank]);
}
