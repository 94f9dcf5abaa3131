// Pools that keep their input's size, each of the input or of the pool before, written side by side
// along the channels of one array.
//
// A threadgroup copies a box of the source into threadgroup memory and runs every link on it: along
// the rows into a second box, then down the columns and back. Near an edge of the box that is not
// the array's, results are wrong. That margin belongs to a neighbour, and is never stored.
#pragma once
#include "reducers/average.metal"
#include "schedules/tile_forward.metal"

struct PoolChainAxis {
  int owned, margin;  // the cells that a box stores, and how many it holds before those
  PoolDivisor by_boxes, by_cells, by_runs;
};

struct PoolChainParams {
  PoolParams pool;  // the source's sizes
  PoolChainAxis h, w;
  PoolDivisor by_vectors, by_slabs;  // vectors in a box, and boxes across the channels
  PoolDivisor by_block;              // samples that lie together in one part of the target
  int planes, pitch;                 // samples in a box, and cells from one of its rows to the next
  int second_slot;
};

template <typename K>
struct PoolChainBuffers {
  const device typename K::Source* source;
  device typename K::Target* target;
  typename K::Load load;
};

// A link's window along one axis, as pool_slide wants it.
template <int TAPS, int BEFORE, int RUN>
struct PoolLinkAxis {
  POOL_CONSTANT int tile = RUN, stride = 1, dilation = 1, unroll = 8, taps = TAPS, before = BEFORE;
};

struct PoolChainCell {
  int plane, h, w, vector;
};

struct PoolChainBox {
  PoolPlace first;
  PoolRange h, w;  // what it stores
  int planes;
};

POOL_FN PoolRange pool_owned(thread const PoolChainAxis& a, int box, int size) {
  const PoolRange owned = {box * a.owned, pool_lesser((box + 1) * a.owned, size)};
  return owned;
}

template <typename K>
POOL_FN PoolChainBox pool_chain_box(thread const PoolChainParams& p, pool_index group) {
  PoolChainBox box;
  box.first.channel = pool_take_digit(group, p.by_slabs) * p.by_vectors.value * K::lanes;
  box.w = pool_owned(p.w, pool_take_digit(group, p.w.by_boxes), p.pool.w.source);
  box.h = pool_owned(p.h, pool_take_digit(group, p.h.by_boxes), p.pool.h.source);
  box.first.sample = group * p.planes;
  box.first.d = 0;
  box.first.h = pool_clamp(box.h.begin - p.h.margin, 0, p.pool.h.source - p.h.by_cells.value);
  box.first.w = pool_clamp(box.w.begin - p.w.margin, 0, p.pool.w.source - p.w.by_cells.value);
  box.planes = int(pool_lesser(pool_index(p.planes), p.pool.samples - box.first.sample));
  return box;
}

POOL_FN int pool_chain_slot(thread const PoolChainParams& p, PoolChainCell c) {
  return ((c.plane * p.h.by_cells.value + c.h) * p.pitch + c.w) * p.by_vectors.value + c.vector;
}

template <typename K>
POOL_FN PoolPlace pool_chain_place(PoolChainBox box, PoolChainCell c) {
  const PoolPlace at = {box.first.sample + c.plane, 0, box.first.h + c.h, box.first.w + c.w,
                        box.first.channel + c.vector * K::lanes};
  return at;
}

// Into one of the K::parts of the target, if the box owns the place.
template <typename K>
POOL_FN void pool_chain_store(thread const PoolChainParams& p, PoolChainBuffers<K> b,
                              PoolChainBox box, PoolPlace at, int part,
                              pool_vec<typename K::Target, K::lanes> value) {
  if (at.h < box.h.begin || at.h >= box.h.end || at.w < box.w.begin || at.w >= box.w.end) return;
  pool_index sample = at.sample;
  if (!K::channels_last) {
    const int within = pool_take_digit(sample, p.by_block);
    sample = (sample * K::parts + part) * p.by_block.value + within;
  }
  const pool_index cell = pool_source_row(p.pool, sample, 0, at.h) * p.pool.w.source + at.w;
  const pool_index first = K::channels_last ? (cell * K::parts + part) * p.pool.channels : cell;
  pool_store(b.target + (first + at.channel), value);
}

// Fills the first box from the source, which is also the target's PART unless that is K::parts.
template <typename K, int PART>
POOL_FN void pool_chain_load(thread const PoolChainParams& p, PoolChainBuffers<K> b, PoolThread t,
                             PoolChainBox box) {
  typedef pool_vec<typename K::Target, K::lanes> Value;
  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    PoolChainCell c;
    c.plane = item;
    c.vector = pool_take_digit(c.plane, p.by_vectors);
    c.w = pool_take_digit(c.plane, p.w.by_cells);
    c.h = pool_take_digit(c.plane, p.h.by_cells);
    if (c.plane >= box.planes) break;
    const PoolPlace at = pool_chain_place<K>(box, c);
    const auto cells = pool_load_any<K::lanes>(b.source, pool_source_offset(p.pool, at));
    Value value;
    if (K::Load::aligned(b.load)) {
      value = K::Load::apply(b.load, p.pool, at, cells);
    } else {
      POOL_UNROLL
      for (int i = 0; i < K::lanes; i++) {
        PoolPlace lane = at;
        lane.channel += i;
        pool_set_part(value, i, K::Load::apply(b.load, p.pool, lane, pool_part<1>(cells, i)));
      }
    }
    ((threadgroup Value*)t.memory)[pool_chain_slot(p, c)] = value;
    if (PART < K::parts) pool_chain_store(p, b, box, at, PART, value);
  }
  pool_barrier();
}

// A row or a column of a box, from `position` on.
template <typename R, typename E, int N>
struct PoolChainLine {
  const threadgroup pool_vec<E, N>* cells;
  int slot, step, position, length;
};

template <typename R, typename E, int N>
POOL_FN pool_vec<typename R::State, N> pool_item(thread const PoolChainLine<R, E, N>& line, int j) {
  pool_vec<E, N> cell = pool_splat<N>(E(R::neutral()));
  if (pool_within(line.position + j, line.length)) cell = line.cells[line.slot + j * line.step];
  return pool_convert(cell, typename R::State());
}

template <typename Axis>
POOL_FN float pool_link_cells(int position, int size) {
  const int first = position - Axis::before;
  return float(pool_lesser(first + Axis::taps, size) - (first < 0 ? 0 : first));
}

// Link::divisor is 0 for a reducer that divides by nothing, and Link::counts divides by the cells.
template <typename Link, typename E, typename State, int N>
POOL_FN pool_vec<E, N> pool_link_result(thread const PoolParams& p, PoolPlace at, E like,
                                        pool_vec<State, N> s) {
  if (!Link::counts && Link::divisor == 0) return pool_convert(s, like);
  const float cells = pool_link_cells<typename Link::Down>(at.h, p.h.source) *
                      pool_link_cells<typename Link::Across>(at.w, p.w.source);
  pool_vec<float, N> mean;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    mean.lane[i] = pool_divide<E>(float(pool_get(s, i)), Link::counts ? cells : float(Link::divisor));
  }
  return pool_convert(mean, like);
}

// Pools the first box into Link::part of the target and, if Link::feeds the next link, in place.
template <typename K, typename Link>
POOL_FN void pool_link(thread const PoolChainParams& p, PoolChainBuffers<K> b, PoolThread t,
                       PoolChainBox box) {
  typedef typename Link::Reducer R;
  typedef typename Link::Down Down;
  typedef typename Link::Across Across;
  typedef typename K::Target E;
  typedef pool_vec<typename R::State, K::lanes> States;
  threadgroup pool_vec<E, K::lanes>* values = (threadgroup pool_vec<E, K::lanes>*)t.memory;
  threadgroup States* rows = (threadgroup States*)(t.memory + p.second_slot);
  const int height = p.h.by_cells.value, width = p.w.by_cells.value, step = p.by_vectors.value;

  // Neighbouring threads take different rows, which an odd pitch keeps in different banks.
  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    PoolChainCell c;
    c.plane = item;
    c.vector = pool_take_digit(c.plane, p.by_vectors);
    c.h = pool_take_digit(c.plane, p.h.by_cells);
    c.w = pool_take_digit(c.plane, p.w.by_runs) * Across::tile;
    if (c.plane >= box.planes) break;
    const int slot = pool_chain_slot(p, c);
    const PoolChainLine<R, E, K::lanes> line = {values, slot - Across::before * step, step,
                                                c.w - Across::before, width};
    States pooled[Across::tile];
    pool_slide<Across>(R(), line, pooled);
    POOL_UNROLL
    for (int i = 0; i < Across::tile; i++) {
      if (c.w + i < width) rows[slot + i * step] = pooled[i];
    }
  }
  pool_barrier();

  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    PoolChainCell c;
    c.plane = item;
    c.vector = pool_take_digit(c.plane, p.by_vectors);
    c.w = pool_take_digit(c.plane, p.w.by_cells);
    c.h = pool_take_digit(c.plane, p.h.by_runs) * Down::tile;
    if (c.plane >= box.planes) break;
    const int slot = pool_chain_slot(p, c), down = p.pitch * step;
    const PoolChainLine<R, typename R::State, K::lanes> line = {rows, slot - Down::before * down, down,
                                                                c.h - Down::before, height};
    States pooled[Down::tile];
    pool_slide<Down>(R(), line, pooled);
    PoolPlace at = pool_chain_place<K>(box, c);
    POOL_UNROLL
    for (int i = 0; i < Down::tile; i++, at.h++) {
      if (c.h + i >= height) continue;
      const pool_vec<E, K::lanes> value = pool_link_result<Link>(p.pool, at, E(), pooled[i]);
      if (Link::feeds) values[slot + i * down] = value;
      pool_chain_store(p, b, box, at, Link::part, value);
    }
  }
  pool_barrier();
}

// K::Links is generated: it calls pool_chain_load and pool_link in turn.
template <typename K>
POOL_FN void pool_chain(thread const PoolChainParams& p, PoolChainBuffers<K> b, PoolThread t) {
  const PoolChainBox box = pool_chain_box<K>(p, t.group);
  if (box.planes > 0) K::Links::run(p, b, t, box);
}
