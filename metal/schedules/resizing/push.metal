// Each source cell pushes to its few taps: a stretched resize, or the gradient of any other.
//
// Nothing is scattered. A thread owns a few columns of the source and marches down them, with a
// running sum for each target row that is open. Finished rows collect in threadgroup memory. There
// each target cell gathers across, always in the same order.
#pragma once
#include "schedules/resizing/ends.metal"

// What reaches a group's knots along one axis. Its knot number i is i + 1 - taps from the first.
template <typename S, int POINTS, int KNOTS>
struct PoolPushTable {
  pool_vec<float, S::taps> weights[POINTS];  // from the point starts[0] on
  int starts[KNOTS + 4];                     // the first point whose taps start at each knot
};

template <typename K>
struct PoolPushMemory {
  // Vectors of more than 16 bytes lie in parts, and scalars skip a word after every 32. Either way,
  // neighbouring threads meet in no bank.
  POOL_CONSTANT int lanes = K::lanes < 4 ? K::lanes : 4, parts = K::lanes / lanes;
  pool_vec<float, lanes> sums[K::depth * parts][K::pitch];
  PoolPushTable<typename K::W, K::most_columns, K::most_columns> w;
  PoolPushTable<typename K::H, K::most_rows, K::most_rows> h;
  PoolPushTable<typename K::D, K::most_slices, 4> d;
};

template <typename K>
POOL_FN int pool_skewed(int slot) {
  return K::lanes == 1 ? slot + (slot >> 5) : slot;
}

template <typename S, int POINTS, int KNOTS>
POOL_FN void pool_find_starts(thread const PoolSampling& a, PoolThread t,
                              threadgroup PoolPushTable<S, POINTS, KNOTS>* table, PoolRange knots) {
  POOL_ROLLED
  for (int i = t.index; i < knots.end - knots.begin + S::taps; i += t.group_size) {
    table->starts[i] = pool_first_point<S>(a, knots.begin + i + 1 - S::taps);
  }
}

// A weight's lane counts from the point's first tap or, BY_KNOT, is its knot modulo the taps.
template <bool BY_KNOT, typename S, int POINTS, int KNOTS>
POOL_FN void pool_find_weights(thread const PoolSampling& a, const device float* totals,
                               PoolThread t, threadgroup PoolPushTable<S, POINTS, KNOTS>* table,
                               PoolRange knots) {
  if (S::taps == 1) return;
  const int first = table->starts[0], end = table->starts[knots.end - knots.begin + S::taps - 1];
  POOL_ROLLED
  for (int i = t.index; i < end - first; i += t.group_size) {
    const PoolTaps<S::taps> taps = pool_point_taps<S>(a, totals, first + i);
    threadgroup float* weights = (threadgroup float*)(table->weights + i);
    POOL_UNROLL
    for (int k = 0; k < S::taps; k++) weights[k] = 0.0f;
    POOL_UNROLL
    for (int k = 0; k < S::taps; k++) {
      const int knot = pool_clamp(taps.first + k, 0, a.knots - 1);
      weights[(BY_KNOT ? knot : knot - taps.first) & (S::taps - 1)] += taps.weight[k];
    }
  }
}

template <typename S, int POINTS, int KNOTS>
POOL_FN float pool_weight_on(const threadgroup PoolPushTable<S, POINTS, KNOTS>* table, int point,
                             int knot) {
  if (S::taps == 1) return 1.0f;
  return ((const threadgroup float*)table->weights)[point * S::taps + (knot & (S::taps - 1))];
}

// A group's part of the target: a piece of a band of one slice, in a few samples.
struct PoolPushBox {
  pool_index sample;
  int vector;  // its first, of a cell's channels
  PoolRange d, h, w;
};

POOL_FN PoolRange pool_next_range(thread pool_index& group, PoolDivisor ranges, int length,
                                  int size) {
  const int begin = pool_take_digit(group, ranges) * length;
  return PoolRange{begin, begin + pool_lesser(length, size - begin)};
}

template <typename K>
struct PoolPushMarch {
  int row, knot, due;  // the next source row; the first open knot, and the row that closes it
  int line;            // where that knot's sums go, if it is not negative
  int slot;            // of the first column, in a line
  PoolPlace at[K::columns];
  pool_index from[K::columns];
  pool_vec<float, K::lanes> open[K::columns][K::H::taps];
};

template <typename K>
POOL_FN void pool_close_row(threadgroup PoolPushMemory<K>* memory, thread PoolPushMarch<K>& m) {
  typedef PoolPushMemory<K> Memory;
  POOL_UNROLL
  for (int i = 0; i < K::columns; i++) {
    POOL_UNROLL
    for (int part = 0; part < Memory::parts; part++) {
      const auto lanes = pool_part<Memory::lanes>(m.open[i][0], part * Memory::lanes);
      const int slot = m.slot + pool_skewed<K>(32 * i);
      if (m.line >= 0) memory->sums[m.line * Memory::parts + part][slot] = lanes;
    }
    POOL_UNROLL
    for (int k = 1; k < K::H::taps; k++) m.open[i][k - 1] = m.open[i][k];
    m.open[i][K::H::taps - 1] = pool_splat<K::lanes>(0.0f);
  }
  m.line++, m.knot++;
}

// Takes the next few source rows, with all their loads in flight together.
template <typename K>
POOL_FN void pool_push_batch(thread const PoolResizeParams& p, PoolResizeBuffers<K> b,
                             threadgroup PoolPushMemory<K>* memory, thread PoolPushMarch<K>& m,
                             int slice, int top, int end) {
  constexpr bool DEEP = K::D::filter != POOL_SAME;
  pool_vec<typename K::Source, K::lanes> cells[K::batch][K::columns];
  pool_vec<float, K::lanes> blended[K::batch][K::columns] = {};
  const int first = DEEP ? memory->d.starts[0] : slice;
  const int slices = DEEP ? memory->d.starts[K::D::taps] - first : 1;
  POOL_ROLLED
  for (int z = 0; z < slices; z++) {
    POOL_UNROLL
    for (int u = 0; u < K::batch; u++) {
      const pool_index h = pool_index(first + z) * p.source.h + pool_lesser(m.row + u, end - 1);
      const pool_index row = h * (p.source.w * p.channels);
      POOL_UNROLL
      for (int i = 0; i < K::columns; i++) {
        cells[u][i] = pool_load<K::lanes>(b.source + pool_joined(row, m.from[i]));
      }
    }
    POOL_UNROLL
    for (int n = 0; n < (DEEP ? K::batch * K::columns : 0); n++) {
      const int u = n / K::columns, i = n % K::columns;
      const PoolPlace at =
          pool_moved(m.at[i], first + z, pool_lesser(m.row + u, end - 1), m.at[i].w);
      blended[u][i] =
          pool_with_term<K::D::sparing>(blended[u][i], pool_weight_on(&memory->d, z, slice),
                                        pool_resize_loaded(p, b, at, cells[u][i]));
    }
  }
  POOL_UNROLL
  for (int u = 0; u < K::batch; u++) {
    if (u > 0 && m.row == end) return;
    POOL_ROLLED
    while (m.row >= m.due) {
      pool_close_row(memory, m);
      m.due = memory->h.starts[m.knot + 1];
    }
    pool_vec<float, K::H::taps> weights = pool_splat<K::H::taps>(1.0f);
    if (K::H::taps > 1) weights = memory->h.weights[m.row - top];
    POOL_UNROLL
    for (int i = 0; i < K::columns; i++) {
      const PoolPlace at = pool_moved(m.at[i], slice, m.row, m.at[i].w);
      pool_vec<float, K::lanes> value = blended[u][i];
      if (!DEEP) value = pool_resize_loaded(p, b, at, cells[u][i]);
      POOL_UNROLL
      for (int k = 0; k < K::H::taps; k++) {
        m.open[i][k] = pool_with_term<K::H::sparing>(m.open[i][k], pool_get(weights, k), value);
      }
    }
    m.row++;
  }
}

// by_vectors counts the vectors of a group's channels, by_columns its knots and by_span its points.
template <typename K>
POOL_FN void pool_gather_across(thread const PoolResizeParams& p, PoolResizeBuffers<K> b,
                                PoolThread t, const threadgroup PoolPushMemory<K>* memory,
                                PoolPushBox box, int top) {
  typedef PoolPushMemory<K> Memory;
  const int vectors = p.by_vectors.value, left = memory->w.starts[0];
  POOL_ROLLED
  for (int item = t.index; item < p.planes * p.by_columns.value * vectors; item += t.group_size) {
    int plane = item;
    const int vector = pool_take_digit(plane, p.by_vectors);
    const int knot = pool_take_digit(plane, p.by_columns);
    PoolPlace at = {box.sample + plane, box.d.begin, top, box.w.begin + knot,
                    (box.vector + vector) * K::lanes};
    if (at.sample >= p.samples || at.w >= box.w.end || at.channel >= p.channels) continue;
    pool_vec<float, K::lanes> sums[K::depth] = {};
    const int begin = memory->w.starts[knot] - left;
    const int end = memory->w.starts[knot + K::W::taps] - left;
    int slot = (plane * p.by_span.value + begin) * vectors + vector;
    POOL_ROLLED
    for (int point = begin; point < end; point++, slot += vectors) {
      const float weight = pool_weight_on(&memory->w, point, at.w);
      if (K::W::sparing && weight == 0.0f) continue;
      POOL_UNROLL
      for (int line = 0; line < K::depth; line++) {
        pool_vec<float, K::lanes> term;
        POOL_UNROLL
        for (int part = 0; part < Memory::parts; part++) {
          pool_set_part(term, part * Memory::lanes,
                        memory->sums[line * Memory::parts + part][pool_skewed<K>(slot)]);
        }
        sums[line] = pool_with_term<false>(sums[line], weight, term);
      }
    }
    device typename K::Target* to = b.target + pool_write_offset(p, at);
    POOL_UNROLL
    for (int line = 0; line < K::depth; line++, at.h++) {
      if (line >= box.h.end - top) POOL_LEAVE_UNROLLED;
      pool_store(to + pool_index(line) * (p.target.w * p.cell_pitch),
                 pool_resize_stored(p, b, at, sums[line]));
    }
  }
}

template <typename K>
POOL_FN void pool_push(thread const PoolResizeParams& p, PoolResizeBuffers<K> b, PoolThread t) {
  threadgroup PoolPushMemory<K>* memory = (threadgroup PoolPushMemory<K>*)t.memory;
  constexpr bool DEEP = K::D::filter != POOL_SAME;
  pool_index group = t.group;
  PoolPushBox box;
  box.vector = pool_take_digit(group, p.by_chunks) * p.by_vectors.value;
  box.w = pool_next_range(group, p.by_pieces, p.by_columns.value, p.target.w);
  box.h = pool_next_range(group, p.by_bands, p.band, p.target.h);
  box.d = pool_next_range(group, p.by_depth, 1, p.target.d);
  box.sample = group * p.planes;
  if (box.sample >= p.samples) return;

  pool_find_starts(p.w, t, &memory->w, box.w);
  pool_find_starts(p.h, t, &memory->h, box.h);
  if (DEEP) pool_find_starts(p.d, t, &memory->d, box.d);
  pool_barrier();
  pool_find_weights<true>(p.w, b.totals, t, &memory->w, box.w);
  pool_find_weights<false>(p.h, b.totals, t, &memory->h, box.h);
  if (DEEP) pool_find_weights<true>(p.d, b.totals, t, &memory->d, box.d);

  // A slot that the box does not need reads some cell of the source all the same.
  PoolPushMarch<K> m = {};
  const int left = memory->w.starts[0], top = memory->h.starts[0], count = box.h.end - box.h.begin;
  POOL_UNROLL
  for (int i = 0; i < K::columns; i++) {
    int plane = pool_slot<K>(t, i);
    const int channel = (box.vector + pool_take_digit(plane, p.by_vectors)) * K::lanes;
    const int w = left + pool_take_digit(plane, p.by_span);
    const pool_index sample = box.sample + pool_lesser(plane, p.planes - 1);
    m.at[i] =
        PoolPlace{pool_lesser(sample, pool_index(p.samples - 1)), 0, 0,
                  pool_lesser(w, p.source.w - 1), pool_lesser(channel, p.channels - K::lanes)};
    m.from[i] = pool_read_offset(p, m.at[i]);
  }
  m.row = top, m.line = 1 - K::H::taps, m.slot = pool_skewed<K>(pool_slot<K>(t, 0));
  POOL_ROLLED
  for (int done = 0; done < count; done += K::depth, m.line = 0) {
    pool_barrier();
    const int end = memory->h.starts[pool_lesser(done + K::depth, count) + K::H::taps - 1];
    m.due = memory->h.starts[m.knot + 1];
    POOL_ROLLED
    while (m.row < end) pool_push_batch(p, b, memory, m, box.d.begin, top, end);
    POOL_ROLLED
    while (m.line < K::depth) pool_close_row(memory, m);
    pool_barrier();
    pool_gather_across(p, b, t, memory, box, box.h.begin + done);
  }
}
