// What the schedules of a resize share: their arrays, and the load and store at the two ends.
#pragma once
#include "geometry/sampling.metal"
#include "transforms/identity.metal"

// How the array lies in a kernel's (d, h, w). A single axis leaves h free for something else.
enum { POOL_AS_IT_IS, POOL_SAMPLES_DOWN, POOL_LENGTH_DOWN };

struct PoolExtents {
  int d, h, w;
};

struct PoolResizeParams {
  PoolSampling d, h, w;
  PoolExtents source, target;
  int samples, channels;
  // Where the result lies in a target that is joined: channels last, and channels first.
  int cell_pitch, first_channel, other_planes, first_plane;
  PoolDivisor by_own_planes;
  // Each schedule says what its own of these count.
  PoolDivisor by_vectors, by_columns, by_rows, by_depth, by_pieces, by_chunks, by_bands, by_team;
  PoolDivisor by_span;
  int band, planes, slots, stage_rows, row_pitch, plane_pitch;
};

// A neighbour's rows, the first of the groups that copy it, and where it starts in a joined row.
struct PoolCopied {
  PoolDivisor by_vectors;
  int group, start;
};

template <typename K>
struct PoolResizeBuffers {
  const device typename K::Source* source;
  device typename K::Target* target;
  const device float* totals;
  typename K::Load load;
  typename K::Store store;
  const device typename K::Target* neighbour[K::neighbours + 1];
  PoolCopied copied[K::neighbours + 1];
  int rows, row_pitch;
};

// An offset that the compiler will not split into two of 64 bits, each with an addition of its own.
POOL_FN uint pool_joined(int row, int column) { return uint(row) + uint(column); }
POOL_FN pool_long pool_joined(pool_long row, pool_long column) { return row + column; }

// A group's slots are the columns of all its threads. Each 32 threads have adjacent runs of them.
template <typename K, int RUN = 1>
POOL_FN int pool_slot(PoolThread t, int column) {
  const int run = 32 * (column / RUN) + (t.index & 31);
  return (t.index >> 5) * (32 * K::columns) + run * RUN + column % RUN;
}

POOL_FN pool_index pool_read_offset(thread const PoolResizeParams& p, PoolPlace at) {
  return pool_site_offset(PoolSite{at, p.source.d, p.source.h, p.source.w, p.channels});
}

POOL_FN pool_index pool_write_offset(thread const PoolResizeParams& p, PoolPlace at) {
  if (p.other_planes) at.sample += pool_quotient(at.sample, p.by_own_planes) * p.other_planes;
  at.sample += p.first_plane, at.channel += p.first_channel;
  return pool_site_offset(PoolSite{at, p.target.d, p.target.h, p.target.w, p.cell_pitch});
}

// Whether this group is one of those that copy the other parts of a joined target.
template <typename K>
POOL_FN bool pool_copy_neighbours(thread const PoolResizeParams& p, PoolResizeBuffers<K> b,
                                  PoolThread t) {
  if (t.group < b.copied[0].group) return false;
  const device typename K::Target* from = b.neighbour[0];
  PoolCopied part = b.copied[0];
  POOL_UNROLL
  for (int i = 1; i < K::neighbours; i++) {
    if (t.group >= b.copied[i].group) from = b.neighbour[i], part = b.copied[i];
  }
  const pool_index first = (t.group - part.group) * (t.group_size * K::copies) + t.index;
  const pool_index end = pool_index(b.rows) * part.by_vectors.value;
  pool_vec<typename K::Target, K::copied_lanes> vectors[K::copies];
  POOL_UNROLL
  for (int i = 0; i < K::copies; i++) {
    const pool_index vector = pool_lesser(first + i * t.group_size, end - 1);
    vectors[i] = pool_load<K::copied_lanes>(from + vector * K::copied_lanes);
  }
  POOL_UNROLL
  for (int i = 0; i < K::copies; i++) {
    pool_index row = first + i * t.group_size;
    if (row >= end) break;
    const int within = pool_take_digit(row, part.by_vectors) * K::copied_lanes;
    pool_store(b.target + (row * b.row_pitch + part.start + within), vectors[i]);
  }
  return true;
}

template <typename K>
POOL_FN PoolSite pool_site_in(thread const PoolResizeParams& p, PoolExtents in, PoolPlace at) {
  if (K::view == POOL_AS_IT_IS) return PoolSite{at, in.d, in.h, in.w, p.channels};
  if (K::view == POOL_LENGTH_DOWN) {
    return PoolSite{pool_moved(at, 0, 0, at.h), 1, 1, in.h, p.channels};
  }
  return PoolSite{PoolPlace{at.h, 0, 0, at.w, at.channel}, 1, 1, in.w, p.channels};
}

// K::Value is float, unless the resize only copies cells.
template <typename K, int N>
POOL_FN pool_vec<typename K::Value, N> pool_resize_loaded(thread const PoolResizeParams& p,
                                                          PoolResizeBuffers<K> b, PoolPlace at,
                                                          pool_vec<typename K::Source, N> cells) {
  const PoolSite site = pool_site_in<K>(p, p.source, at);
  return pool_convert(K::Load::apply(b.load, site, cells), typename K::Value());
}

template <typename K, int N>
POOL_FN pool_vec<typename K::Target, N> pool_resize_stored(thread const PoolResizeParams& p,
                                                           PoolResizeBuffers<K> b, PoolPlace at,
                                                           pool_vec<typename K::Value, N> values) {
  POOL_UNROLL
  for (int i = 0; i < (K::saturates ? N : 0); i++) {
    const float rounded = pool_bounded(float(pool_get(values, i)) + 0.5f, 0.0f, 255.0f);
    pool_set(values, i, typename K::Value(rounded));
  }
  const PoolSite site = pool_site_in<K>(p, p.target, at);
  return pool_convert(K::Store::apply(b.store, site, values, values), typename K::Target());
}

// Adding to it changes no bit, so a sum's first term costs only a product.
template <int N, typename V>
POOL_FN pool_vec<V, N> pool_empty_sum(V) {
  return pool_splat<N>(V(-0.0f));
}

// A SPARING sum leaves out a term whose weight is zero, so that no NaN comes from there.
template <bool SPARING, int N>
POOL_FN pool_vec<float, N> pool_with_term(pool_vec<float, N> sum, float weight,
                                          pool_vec<float, N> term) {
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    const float before = pool_get(sum, i), after = pool_fma(weight, pool_get(term, i), before);
    pool_set(sum, i, SPARING && weight == 0.0f ? before : after);
  }
  return sum;
}

// The one term of a copy.
template <bool SPARING, typename V, int N>
POOL_FN pool_vec<V, N> pool_with_term(pool_vec<V, N>, float, pool_vec<V, N> term) {
  return term;
}
