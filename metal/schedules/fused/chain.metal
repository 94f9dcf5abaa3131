// Pools that keep their input's size, each of the input or of an earlier pool, written side by side
// along the channels of one array.
//
// A thread takes one vector of one column, and walks down the rows. Each link pools a row across
// the threads, through threadgroup memory, and then down the rows in registers. Its results trail
// its input by the rows that its window reaches down. Near an edge of a group's zone that is not the
// array's, results are wrong: that margin belongs to a neighbour, and is never stored.
#pragma once
#include "reducers/average.metal"

struct PoolChainAxis {
  int owned, before, after;  // the cells that a zone stores, and its margins
  PoolDivisor by_zones;
};

struct PoolChainParams {
  PoolParams pool;  // the source's sizes
  PoolChainAxis h, w;
  PoolDivisor by_vectors, by_columns;  // in a zone
  PoolDivisor by_slabs;                // zones across the channels
  PoolDivisor by_block;                // samples that lie together in one joined part
  int planes;                          // samples in a zone
};

template <typename K>
struct PoolChainBuffers {
  const device typename K::Source* source;
  device typename K::Target* target;
  device uint8_t* taps[K::tapped];  // for each link, shaped like the source
  typename K::Load load;
};

struct PoolWalker {
  PoolPlace at;
  int column;      // within the zone
  bool busy;       // whether `at` is in the array
  PoolRange rows;  // those that it stores
  pool_index joined, row_pitch, part_pitch;
  int side;  // the half of threadgroup memory that the next link uses
};

template <typename K>
POOL_FN PoolWalker pool_walker(thread const PoolChainParams& p, PoolThread t) {
  const int height = p.pool.h.source, width = p.pool.w.source;
  pool_index group = t.group;
  int plane = t.index;
  PoolWalker me = {};
  const int vector = pool_take_digit(plane, p.by_vectors);
  me.column = pool_take_digit(plane, p.by_columns);
  me.at.channel = (pool_take_digit(group, p.by_slabs) * p.by_vectors.value + vector) * K::lanes;
  const int left = pool_take_digit(group, p.w.by_zones) * p.w.owned;
  me.at.w = pool_clamp(left - p.w.before, 0, width - p.by_columns.value) + me.column;
  me.at.h = pool_take_digit(group, p.h.by_zones) * p.h.owned;
  me.at.sample = group * p.planes + plane;
  me.busy = plane < p.planes && me.at.sample < p.pool.samples;
  if (!me.busy) me.at.sample = 0;
  me.rows.begin = me.at.h;
  const bool owns = me.busy && pool_within(me.at.w - left, p.w.owned);
  me.rows.end = owns ? pool_lesser(me.at.h + p.h.owned, height) : 0;

  const pool_index cells = pool_index(height) * width;
  if (K::channels_last) {
    me.part_pitch = p.pool.channels;
    me.row_pitch = me.part_pitch * K::parts * width;
    me.joined = (me.at.sample * cells + me.at.w) * K::parts * me.part_pitch + me.at.channel;
  } else {
    pool_index outer = me.at.sample;
    const int inner = pool_take_digit(outer, p.by_block);
    me.part_pitch = cells * p.by_block.value;
    me.row_pitch = width;
    me.joined = outer * K::parts * me.part_pitch + inner * cells + me.at.w;
  }
  return me;
}

POOL_FN bool pool_owns(thread const PoolWalker& me, int h) {
  return h >= me.rows.begin && h < me.rows.end;
}

POOL_FN pool_index pool_joined_offset(thread const PoolWalker& me, int part, int h) {
  return me.joined + part * me.part_pitch + h * me.row_pitch;
}

// Where the group can read each thread's value. Every thread of the group must call it.
template <typename V>
POOL_FN const threadgroup V* pool_shown(PoolThread t, thread PoolWalker& me, V value) {
  // Links take the halves in turn, so a thread writes where no slower one can still be reading.
  threadgroup V* own = (threadgroup V*)t.memory + (me.side + t.index);
  me.side = t.group_size - me.side;
  *own = value;
  pool_barrier();
  return own;
}

template <typename K>
using PoolChainValue = pool_vec<typename K::Target, K::lanes>;

template <typename K>
POOL_FN void pool_chain_store(PoolChainBuffers<K> b, thread const PoolWalker& me, int part, int h,
                              PoolChainValue<K> value) {
  if (pool_owns(me, h)) pool_store(b.target + pool_joined_offset(me, part, h), value);
}

// What a link keeps of the rows above: entry i has pooled the last i + 1 of them.
template <typename Link, int N>
struct PoolRowsAbove {
  pool_vec<typename Link::Reducer::State, N> pooled[Link::down];
};

template <typename Link, int N>
POOL_FN PoolRowsAbove<Link, N> pool_no_rows() {
  PoolRowsAbove<Link, N> above;
  POOL_UNROLL
  for (int i = 0; i < Link::down; i++) {
    above.pooled[i] = pool_start<N>(typename Link::Reducer());
  }
  return above;
}

// Takes one more row, and returns the window that ends with it.
template <typename Link, int N, typename States>
POOL_FN States pool_down(thread PoolRowsAbove<Link, N>& above, States row) {
  POOL_UNROLL
  for (int i = Link::down - 1; i > 0; i--) {
    above.pooled[i] = pool_merge(typename Link::Reducer(), above.pooled[i - 1], row);
  }
  above.pooled[0] = row;
  return above.pooled[Link::down - 1];
}

POOL_FN float pool_link_cells(int first, int taps, int size) {
  return float(pool_lesser(first + taps, size) - (first < 0 ? 0 : first));
}

// Link::divisor is 0 for a reducer that divides by nothing, and Link::counts divides by the cells.
template <typename Link, typename E, typename State, int N>
POOL_FN pool_vec<E, N> pool_link_result(thread const PoolParams& p, int h, int w, E like,
                                        pool_vec<State, N> s) {
  if (!Link::counts && Link::divisor == 0) return pool_convert(s, like);
  const float cells = pool_link_cells(h - Link::above, Link::down, p.h.source) *
                      pool_link_cells(w - Link::left, Link::across, p.w.source);
  pool_vec<float, N> mean;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    mean.lane[i] = pool_divide<E>(float(pool_get(s, i)), Link::counts ? cells : float(Link::divisor));
  }
  return pool_convert(mean, like);
}

// Takes row `h` of the link's input, and stores and returns the row that this completes. Every
// thread of the group must call it.
template <typename K, typename Link>
POOL_FN PoolChainValue<K> pool_link(thread const PoolChainParams& p, PoolChainBuffers<K> b,
                                    PoolThread t, thread PoolWalker& me,
                                    thread PoolRowsAbove<Link, K::lanes>& above, int h,
                                    PoolChainValue<K> value) {
  typedef typename Link::Reducer R;
  const R reducer = {};
  pool_vec<typename R::State, K::lanes> row = pool_start<K::lanes>(reducer);
  if (pool_within(h, p.pool.h.source)) {
    const threadgroup PoolChainValue<K>* own = pool_shown(t, me, value);
    row = pool_convert(value, typename R::State());
    POOL_UNROLL
    for (int j = -Link::left; j < Link::across - Link::left; j++) {
      if (j == 0) continue;
      const bool real = me.busy && pool_within(me.column + j, p.by_columns.value);
      // The thread's own cell stands in for a missing one, if seeing it twice changes nothing.
      PoolChainValue<K> other = own[real ? j * p.by_vectors.value : 0];
      if (!Link::idempotent && !real) other = pool_splat<K::lanes>(typename K::Target(R::neutral()));
      row = pool_combine(reducer, row, pool_convert(other, typename R::State()));
    }
  }
  const int completed = h + Link::above + 1 - Link::down;
  value = pool_link_result<Link>(p.pool, completed, me.at.w, typename K::Target(),
                                 pool_down(above, row));
  pool_chain_store(b, me, Link::part, completed, value);
  return value;
}

template <typename K, typename Link>
using PoolWinners = pool_vec<typename Link::Reducer::State, K::lanes>;

// Cells are numbered from a row above any that a link sees, so that each is lifted only once.
template <typename Link>
POOL_FN int pool_chain_tap(thread const PoolChainParams& p, thread const PoolWalker& me, int h) {
  return (h - me.at.h + p.h.before + p.h.after) * Link::pitch + me.column;
}

template <typename K, typename Link>
POOL_FN PoolWinners<K, Link> pool_chain_lift(thread const PoolChainParams& p,
                                             thread const PoolWalker& me, int h,
                                             PoolChainValue<K> value) {
  PoolWinners<K, Link> cells;
  POOL_UNROLL
  for (int i = 0; i < K::lanes; i++) {
    pool_set(cells, i, Link::Reducer::lift(pool_get(value, i), pool_chain_tap<Link>(p, me, h), true));
  }
  return cells;
}

template <typename K, typename Link>
POOL_FN PoolChainValue<K> pool_chain_best(thread const PoolChainParams& p,
                                          PoolWinners<K, Link> winners) {
  typedef typename Link::Reducer R;
  pool_vec<float, K::lanes> best;
  POOL_UNROLL
  for (int i = 0; i < K::lanes; i++) {
    pool_set(best, i, R::finish(R(), p.pool, PoolPlace(), pool_get(winners, i)));
  }
  return pool_convert(best, typename K::Target());
}

// From a winner's number in the whole window, to the link's tap. A link that pools the windows of
// another names the nearest one that holds the winner, and so has the same winner.
template <typename Link>
POOL_FN uint pool_link_tap(uint number) {
  if (Link::inner_rows + Link::inner_columns == 0 && Link::pitch == Link::across) return number;
  const int row = number / Link::pitch, column = number % Link::pitch;
  return pool_clamp(int(Link::above), row - Link::inner_rows, row) * Link::across +
         pool_clamp(int(Link::left), column - Link::inner_columns, column);
}

// pool_link for a reducer that finds winners, whose taps it stores too.
template <typename K, typename Link>
POOL_FN PoolWinners<K, Link> pool_winning_link(thread const PoolChainParams& p, PoolChainBuffers<K> b,
                                               PoolThread t, thread PoolWalker& me,
                                               thread PoolRowsAbove<Link, K::lanes>& above, int h,
                                               PoolWinners<K, Link> cells) {
  typedef PoolWinners<K, Link> Winners;
  const typename Link::Reducer reducer = {};
  Winners row = pool_start<K::lanes>(reducer);
  if (pool_within(h, p.pool.h.source)) {
    const threadgroup Winners* own = pool_shown(t, me, cells);
    row = cells;
    POOL_UNROLL
    for (int j = -Link::left; j < Link::across - Link::left; j++) {
      const bool real = me.busy && pool_within(me.column + j, p.by_columns.value);
      if (j != 0) row = pool_merge(reducer, row, Winners(own[real ? j * p.by_vectors.value : 0]));
    }
  }
  const Winners window = pool_down(above, row);
  const PoolPlace at = pool_moved(me.at, 0, h + Link::above + 1 - Link::down, me.at.w);
  const PoolChainValue<K> best = pool_chain_best<K, Link>(p, window);
  if (!pool_owns(me, at.h)) return window;
  const int corner = pool_chain_tap<Link>(p, me, at.h) - Link::centre;
  pool_vec<uint8_t, K::lanes> taps;
  POOL_UNROLL
  for (int i = 0; i < K::lanes; i++) {
    const uint8_t number = uint8_t(pool_tag(reducer, p.pool, at, pool_get(window, i), corner));
    pool_set(taps, i, uint8_t(pool_link_tap<Link>(number)));
  }
  pool_chain_store(b, me, Link::part, at.h, best);
  pool_store(b.taps[Link::number] + pool_source_offset(p.pool, at), taps);
  return window;
}

// In row `h` of the source, or in its last row if it has no such row.
POOL_FN PoolPlace pool_chain_place(thread const PoolChainParams& p, PoolPlace at, int h) {
  return pool_moved(at, 0, pool_lesser(h, p.pool.h.source - 1), at.w);
}

template <typename K>
POOL_FN pool_vec<typename K::Source, K::lanes> pool_chain_read(thread const PoolChainParams& p,
                                                               PoolChainBuffers<K> b, PoolPlace at,
                                                               int h) {
  return pool_load<K::lanes>(b.source + pool_source_offset(p.pool, pool_chain_place(p, at, h)));
}

// K::Links is generated: its `step` hands a row of the source to pool_link, link after link.
template <typename K>
POOL_FN void pool_chain(thread const PoolChainParams& p, PoolChainBuffers<K> b, PoolThread t) {
  typedef typename K::Links Links;
  PoolWalker me = pool_walker<K>(p, t);
  auto above = Links::template start<K::lanes>();
  const int first = me.at.h < p.h.before ? 0 : me.at.h - p.h.before;
  const int end = pool_lesser(me.at.h + p.h.owned, p.pool.h.source) + p.h.after;
  // Two rows are read ahead, since each barrier would otherwise wait for memory.
  auto cells = pool_chain_read(p, b, me.at, first), next = pool_chain_read(p, b, me.at, first + 1);
  POOL_ROLLED
  for (int h = first; h < end; h++) {
    const PoolChainValue<K> value =
        K::Load::apply(b.load, pool_source_site(p.pool, pool_chain_place(p, me.at, h)), cells);
    cells = next;
    next = pool_chain_read(p, b, me.at, h + 2);
    Links::step(p, b, t, me, above, h, value);
  }
}
