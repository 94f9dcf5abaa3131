// The gradient of a chain of maxima, from the taps that it kept. See chain.metal for the walk.
//
// The source is the cotangent of the joined array. Each link hands a row of its own cotangent to
// the winners' rows, in registers, and then a finished row to their columns, through threadgroup
// memory. All the windows of a column that choose one row choose the same cell in it, since that
// is the row's first maximum. So a row's sum has a single column to go to.
#pragma once
#include "schedules/fused/chain.metal"

template <typename K>
struct PoolRoutesBuffers {
  const device typename K::Source* source;
  const device uint8_t* taps[K::tapped];
  device typename K::Target* target;
};

// The rows of a link's input that later windows may still choose, from the top.
template <typename K, typename Link>
struct PoolOpenRows {
  pool_vec<float, K::lanes> sums[Link::down];
  pool_vec<uint, K::lanes> columns;  // four bits for each row
  // The next row's are read ahead, since each barrier would otherwise wait for memory.
  pool_vec<typename K::Source, K::lanes> cotangent;
  uint taps;
};

// In the nearest row to `h`.
template <typename K>
POOL_FN pool_vec<typename K::Source, K::lanes> pool_joined_read(thread const PoolChainParams& p,
                                                                PoolRoutesBuffers<K> b,
                                                                thread const PoolWalker& me, int part,
                                                                int h) {
  const int row = pool_clamp(h, 0, p.pool.h.source - 1);
  return pool_load<K::lanes>(b.source + pool_joined_offset(me, part, row));
}

// A byte for each lane, in one word. Taking a vector of bytes apart would wait for the load.
template <int N>
POOL_FN uint pool_taps_read(const device uint8_t* taps, pool_index offset) {
  if (N == 1) return taps[offset];
  if (reinterpret_cast<size_t>(taps) % N == 0) {
    if (N == 2) return *(const device uint16_t*)(taps + offset);
    return *(const device uint*)(taps + offset);
  }
  uint word = 0;
  POOL_ROLLED
  for (int lane = 0; lane < N; lane++) word |= uint(taps[offset + lane]) << lane * 8;
  return word;
}

// Moves the open rows up by one, and adds each lane's gradient to its winner's row.
template <typename K, typename Link>
POOL_FN void pool_route_down(thread PoolOpenRows<K, Link>& open, pool_vec<float, K::lanes> gradient) {
  POOL_UNROLL
  for (int lane = 0; lane < K::lanes; lane++) {
    // A plain division would be turned into a test of range for each row.
    const uint tap = open.taps >> lane * 8 & 255, row = tap * (4095 / Link::across + 1) >> 12;
    POOL_UNROLL
    for (int i = 0; i < Link::down; i++) {
      float sum = i + 1 < Link::down ? open.sums[(i + 1) % Link::down].lane[lane] : -0.0f;
      if (row == uint(i)) sum += gradient.lane[lane];
      open.sums[i].lane[lane] = sum;
    }
    open.columns.lane[lane] = open.columns.lane[lane] >> 4 | (tap - row * Link::across) << row * 4;
  }
}

// Hands each lane of the top row to its column. Every thread of the group must call it.
template <typename K, typename Link>
POOL_FN pool_vec<float, K::lanes> pool_route_across(thread const PoolChainParams& p, PoolThread t,
                                                    thread PoolWalker& me,
                                                    thread const PoolOpenRows<K, Link>& open) {
  typedef pool_vec<float, K::lanes> Sums;
  uint columns = 0;
  POOL_UNROLL
  for (int lane = 0; lane < K::lanes; lane++) columns |= (open.columns.lane[lane] & 15) << lane * 4;
  threadgroup uint* own_columns = (threadgroup uint*)((threadgroup Sums*)t.memory + 2 * t.group_size);
  own_columns += me.side + t.index;
  *own_columns = columns;
  const threadgroup Sums* own = pool_shown(t, me, open.sums[0]);
  Sums total = pool_splat<K::lanes>(0.0f);
  POOL_UNROLL
  for (int j = Link::left + 1 - Link::across; j <= Link::left; j++) {
    Sums sums = open.sums[0];
    uint chosen = j ? ~0u : columns;
    if (j && me.busy && pool_within(me.column + j, p.by_columns.value)) {
      sums = own[j * p.by_vectors.value];
      chosen = own_columns[j * p.by_vectors.value];
    }
    const uint misses = chosen ^ uint(Link::left - j) * 0x11111111u;
    POOL_UNROLL
    for (int lane = 0; lane < K::lanes; lane++) {
      if ((misses & 15u << lane * 4) == 0) total.lane[lane] += sums.lane[lane];
    }
  }
  return total;
}

// Takes the gradient of row `h` of the link's result, and returns that of the row of its input which
// this completes. Every thread of the group must call it.
template <typename K, typename Link>
POOL_FN pool_vec<float, K::lanes> pool_route_link(thread const PoolChainParams& p,
                                                  PoolRoutesBuffers<K> b, PoolThread t,
                                                  thread PoolWalker& me,
                                                  thread PoolOpenRows<K, Link>& open, int h,
                                                  pool_vec<float, K::lanes> gradient) {
  const int height = p.pool.h.source;
  // Below the last row, a tap that is one past the window's last chooses nothing.
  if (h >= height) open.taps = Link::down * Link::across * 0x01010101u;
  if (pool_within(h, height + Link::above)) pool_route_down(open, gradient);
  const PoolPlace next = pool_chain_place(p, me.at, h < 0 ? 0 : h + 1);
  open.cotangent = pool_joined_read(p, b, me, Link::part, next.h);
  open.taps = pool_taps_read<K::lanes>(b.taps[Link::number], pool_source_offset(p.pool, next));
  if (!pool_within(h - Link::above, height)) return pool_splat<K::lanes>(0.0f);
  return pool_route_across(p, t, me, open);
}

// K::Links is generated: its `step` gives row `h` of the target, from the last link to the first.
template <typename K>
POOL_FN void pool_chain_routes(thread const PoolChainParams& p, PoolRoutesBuffers<K> b,
                               PoolThread t) {
  typedef typename K::Links Links;
  PoolWalker me = pool_walker<K>(p, t);
  typename Links::template Open<K> open = {};
  const int first = me.at.h < p.h.before ? 0 : me.at.h - p.h.before;
  const int end = pool_lesser(me.at.h + p.h.owned, p.pool.h.source);
  // The first step only reads ahead.
  POOL_ROLLED
  for (int h = first - p.h.after - 1; h < end; h++) {
    const pool_vec<float, K::lanes> gradient = Links::step(p, b, t, me, open, h);
    if (!pool_owns(me, h)) continue;
    pool_store(b.target + pool_source_offset(p.pool, pool_chain_place(p, me.at, h)),
               pool_convert(gradient, typename K::Target()));
  }
}
