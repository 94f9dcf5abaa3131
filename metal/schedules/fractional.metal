// Max pooling over windows whose places differ from plane to plane, and its gradient.
//
// Neighbouring channels read different cells, so a thread takes a strip of one column of one
// channel. A tap numbers the cells of a window in row-major order.
#pragma once
#include "reducers/orders.metal"
#include "transforms/identity.metal"

struct PoolFractionalAxis {
  int size, out, taps, pitch_bits;
};

struct PoolFractionalParams {
  PoolFractionalAxis d, h, w;
  int samples, strip;
  PoolDivisor by_channels, by_columns, by_strips, by_layers;
};

template <typename K>
struct PoolFractionalBuffers {
  const device typename K::Source* source;
  const device float* shifts;  // for each plane, from 0 to 1: (w, h), or (d, h, w), as in PyTorch
  const device typename K::Tap* key;
  device typename K::Target* target;
  device typename K::Tap* taps;
  device int* indices;
  typename K::Load load;
  typename K::Store store;
};

// Where the windows lie along one axis of one plane.
struct PoolStarts {
  PoolFractionalAxis axis;
  float shift, pitch;
  int origin;
};

POOL_FN PoolStarts pool_starts(PoolFractionalAxis axis, float shift) {
  const float pitch = pool_from_bits(axis.pitch_bits);
  shift = shift > 0.0f ? pool_lesser(shift, 1.0f) : 0.0f;
  return PoolStarts{axis, shift, pitch, int(shift * pitch)};
}

// Windows past the last are the last.
POOL_FN int pool_start(PoolStarts s, int window) {
  const int last = s.axis.size - s.axis.taps;
  if (window >= s.axis.out - 1) return last;
  return pool_lesser(int((float(window) + s.shift) * s.pitch) - s.origin, last);
}

// The first window that ends after a cell.
POOL_FN int pool_first_reader(PoolStarts s, int cell) {
  const float guess =
      pool_quick_divide(float(cell - s.axis.taps + 1), s.pitch > 1.0f ? s.pitch : 1.0f);
  int window = pool_clamp(int(guess), 0, s.axis.out - 1);
  while (window > 0 && pool_start(s, window - 1) + s.axis.taps > cell) window--;
  while (pool_start(s, window) + s.axis.taps <= cell) window++;
  return window;
}

struct PoolFractionalStrip {
  pool_index sample;
  int layer, row, column, channel;
  PoolStarts d, h, w;
};

template <typename K>
POOL_FN bool pool_fractional_strip(thread const PoolFractionalParams& p, PoolFractionalBuffers<K> b,
                                   PoolThread t, thread PoolFractionalStrip& at) {
  at.sample = pool_thread_item(t);
  at.channel = pool_take_digit(at.sample, p.by_channels);
  at.column = pool_take_digit(at.sample, p.by_columns);
  at.row = pool_take_digit(at.sample, p.by_strips) * p.strip;
  at.layer = pool_take_digit(at.sample, p.by_layers);
  if (at.sample >= p.samples) return false;
  const device float* shifts = b.shifts + (at.sample * p.by_channels.value + at.channel) * K::rank;
  at.d = pool_starts(p.d, K::rank == 3 ? shifts[0] : 0.0f);
  at.h = pool_starts(p.h, shifts[1]);
  at.w = pool_starts(p.w, shifts[K::rank == 3 ? 2 : 0]);
  return true;
}

POOL_FN PoolSite pool_full_site(thread const PoolFractionalParams& p, PoolFractionalStrip at, int d,
                                int h, int w) {
  return PoolSite{
      {at.sample, d, h, w, at.channel}, p.d.size, p.h.size, p.w.size, p.by_channels.value};
}

POOL_FN PoolSite pool_pooled_site(thread const PoolFractionalParams& p, PoolFractionalStrip at,
                                  int d, int h, int w) {
  return PoolSite{{at.sample, d, h, w, at.channel}, p.d.out, p.h.out, p.w.out, p.by_channels.value};
}

// The best of some cells, and its tap if it were in a window's first row.
template <typename E>
struct PoolCandidate {
  pool_vec<E, 1> value;
  int tap;
};

// If IN_ORDER, `b` is known to come after `a`.
template <bool IN_ORDER, typename E>
POOL_FN PoolCandidate<E> pool_contest(PoolCandidate<E> a, PoolCandidate<E> b) {
  const float first = float(pool_get(a.value, 0)), second = float(pool_get(b.value, 0));
  const bool wins = IN_ORDER || b.tap > a.tap ? PoolGreatest::displaces(second, first)
                                              : !PoolGreatest::displaces(first, second);
  return PoolCandidate<E>{pool_max(a.value, b.value), wins ? b.tap : a.tap};
}

// Row `h` of a column of windows, in all their layers. `top` is that column's first cell.
template <typename K>
POOL_FN PoolCandidate<typename K::Load::Value> pool_best_of_row(
    thread const PoolFractionalParams& p, PoolFractionalBuffers<K> b, PoolSite top, int h) {
  typedef PoolCandidate<typename K::Load::Value> Candidate;
  const pool_index pitch = pool_index(p.w.size) * top.channels, layer = pitch * p.h.size;
  const device typename K::Source* row = b.source + pool_site_offset(top) + h * pitch;
  Candidate best;
  for (int d = 0; d < p.d.taps; d++) {
    for (int w = 0; w < p.w.taps; w++) {
      PoolSite site = top;
      site.at = pool_moved(top.at, top.at.d + d, h, top.at.w + w);
      const auto cell = pool_load<1>(row + (d * layer + pool_index(w) * top.channels));
      const Candidate next = {K::Load::apply(b.load, site, cell), d * p.h.taps * p.w.taps + w};
      if (d + w == 0) best = next;
      if (d + w > 0) best = pool_contest<true>(best, next);
    }
  }
  return best;
}

template <typename K, typename E>
POOL_FN PoolCandidate<E> pool_best_of_rows(thread const PoolFractionalParams& p,
                                           thread const PoolCandidate<E>* rows) {
  PoolCandidate<E> best = rows[0];
  POOL_UNROLL
  for (int h = 1; h < K::taps_h; h++) {
    best = pool_contest<K::rank == 2>(best,
                                      PoolCandidate<E>{rows[h].value, rows[h].tap + h * p.w.taps});
  }
  return best;
}

template <typename K, typename E>
POOL_FN void pool_store_best(thread const PoolFractionalParams& p, PoolFractionalBuffers<K> b,
                             PoolSite window, pool_index offset, PoolCandidate<E> best, int front,
                             int top, int left) {
  pool_store_through<false>(b.store, window, b.target + offset, best.value);
  if (K::has_taps) b.taps[offset] = typename K::Tap(best.tap);
  if (!K::has_indices) return;
  const int line = best.tap / p.w.taps;
  const int row = (front + line / K::taps_h) * p.h.size + top + line % K::taps_h;
  b.indices[offset] = row * p.w.size + left + best.tap % p.w.taps;
}

// Reads each of K::rows windows in full.
template <typename K>
POOL_FN void pool_fractional(thread const PoolFractionalParams& p, PoolFractionalBuffers<K> b,
                             PoolThread t) {
  PoolFractionalStrip at;
  if (!pool_fractional_strip(p, b, t, at)) return;
  const int front = pool_start(at.d, at.layer), left = pool_start(at.w, at.column);
  const PoolSite column = pool_full_site(p, at, front, 0, left);
  PoolCandidate<typename K::Load::Value> rows[K::rows][K::taps_h];
  POOL_UNROLL
  for (int i = 0; i < K::rows * K::taps_h; i++) {
    const int r = i / K::taps_h, h = i % K::taps_h;
    rows[r][h] = pool_best_of_row(p, b, column, pool_start(at.h, at.row + r) + h);
  }
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) {
    const auto best = pool_best_of_rows<K>(p, rows[r]);
    // Rows past the end repeat the last, so that no branch holds back a load.
    const int row = pool_lesser(at.row + r, p.h.out - 1);
    const PoolSite window = pool_pooled_site(p, at, at.layer, row, at.column);
    pool_store_best(p, b, window, pool_site_offset(window), best, front,
                    pool_start(at.h, at.row + r), left);
  }
}

// Walks down the rows under a strip of windows, so that rows which they share are read once.
template <typename K>
POOL_FN void pool_fractional_walk(thread const PoolFractionalParams& p, PoolFractionalBuffers<K> b,
                                  PoolThread t) {
  typedef PoolCandidate<typename K::Load::Value> Candidate;
  constexpr int KEPT = K::taps_h - 1;
  PoolFractionalStrip at;
  if (!pool_fractional_strip(p, b, t, at)) return;
  const int front = pool_start(at.d, at.layer), left = pool_start(at.w, at.column);
  const int last = pool_lesser(at.row + p.strip, p.h.out) - 1,
            bottom = pool_start(at.h, last) + KEPT;
  const PoolSite column = pool_full_site(p, at, front, 0, left);
  pool_index offset = pool_site_offset(pool_pooled_site(p, at, at.layer, at.row, at.column));
  int window = at.row, top = pool_start(at.h, window);
  Candidate rows[KEPT + K::batch] = {};
  POOL_ROLLED
  for (int first = top; first <= bottom; first += K::batch) {
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      rows[KEPT + i] = pool_best_of_row(p, b, column, pool_lesser(first + i, bottom));
    }
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      // Rounding can give two windows the same start.
      while (first + i == top + KEPT) {
        const PoolSite site = pool_pooled_site(p, at, at.layer, window, at.column);
        pool_store_best(p, b, site, offset, pool_best_of_rows<K>(p, rows + i), front, top, left);
        offset += pool_index(p.w.out) * p.by_channels.value;
        const int next = pool_start(at.h, ++window);
        top = window <= last ? next : -K::taps_h;
      }
    }
    POOL_UNROLL
    for (int i = 0; i < KEPT; i++) rows[i] = rows[K::batch + i];
  }
}

// Adds the cotangents of one column of windows to the rows of the strip that won them. `tap` is
// that of the strip's column in a window's first row.
template <typename K>
POOL_FN void pool_collect_column(thread const PoolFractionalParams& p, PoolFractionalBuffers<K> b,
                                 PoolFractionalStrip at, int layer, PoolRange rows, int column,
                                 int tap, threadgroup float* totals, int pitch) {
  POOL_ROLLED
  for (int first = rows.begin; first < rows.end; first += K::batch) {
    int winner[K::batch];
    float cotangent[K::batch];
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      const PoolSite site =
          pool_pooled_site(p, at, layer, pool_lesser(first + i, rows.end - 1), column);
      const pool_index offset = pool_site_offset(site);
      winner[i] = int(b.key[offset]);
      cotangent[i] =
          float(pool_get(K::Load::apply(b.load, site, pool_load<1>(b.source + offset)), 0));
    }
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      const uint past = uint(winner[i] - tap), down = past / uint(p.w.taps);
      const int row = pool_start(at.h, first + i) - at.row + int(pool_lesser(down, uint(p.h.taps)));
      const bool here = down * uint(p.w.taps) == past && down < uint(p.h.taps);
      if (here && first + i < rows.end && pool_within(row, K::rows))
        totals[row * pitch] += cotangent[i];
    }
  }
}

// Which row receives is known only at run time, so each thread adds in threadgroup memory of its
// own.
template <typename K>
POOL_FN void pool_fractional_backward(thread const PoolFractionalParams& p,
                                      PoolFractionalBuffers<K> b, PoolThread t) {
  PoolFractionalStrip at;
  if (!pool_fractional_strip(p, b, t, at)) return;
  threadgroup float* totals = (threadgroup float*)t.memory + t.index;
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) totals[r * K::threads] = 0.0f;
  const int after = at.row + K::rows - 1 + p.h.taps;
  const PoolRange rows = {pool_first_reader(at.h, at.row),
                          after < p.h.size ? pool_first_reader(at.h, after) : p.h.out};
  const int first_column = pool_first_reader(at.w, at.column);
  for (int layer = pool_first_reader(at.d, at.layer); layer < p.d.out; layer++) {
    const int deep = at.layer - pool_start(at.d, layer);
    if (deep < 0) break;
    for (int column = first_column; column < p.w.out; column++) {
      const int across = at.column - pool_start(at.w, column);
      if (across < 0) break;
      const int tap = deep * p.h.taps * p.w.taps + across;
      pool_collect_column(p, b, at, layer, rows, column, tap, totals, K::threads);
    }
  }
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) {
    if (at.row + r >= p.h.size) continue;
    const PoolSite site = pool_full_site(p, at, at.layer, at.row + r, at.column);
    pool_store_through<false>(b.store, site, b.target + pool_site_offset(site),
                              pool_splat<1>(float(totals[r * K::threads])));
  }
}
