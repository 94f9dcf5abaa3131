// Max pooling over windows whose places differ from plane to plane, and its gradient.
//
// Neighbouring channels read different cells, so a thread takes K::rows rows of one column of one
// channel. A tap numbers the cells of a window in row-major order.
#pragma once
#include "common/threads.metal"
#include "common/vectors.metal"

struct PoolFractionalAxis {
  int size, out, taps, pitch_bits;
};

struct PoolFractionalParams {
  PoolFractionalAxis d, h, w;
  int samples;
  PoolDivisor by_channels, by_columns, by_strips, by_layers;
};

template <typename K>
struct PoolFractionalBuffers {
  const device typename K::Element* source;
  const device float* shifts;  // for each plane, from 0 to 1: (w, h), or (d, h, w), as in PyTorch
  const device typename K::Tap* key;
  device typename K::Element* target;
  device typename K::Tap* taps;
  device int* indices;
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
  const float guess = pool_quick_divide(float(cell - s.axis.taps + 1), s.pitch > 1.0f ? s.pitch : 1.0f);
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
  at.row = pool_take_digit(at.sample, p.by_strips) * K::rows;
  at.layer = pool_take_digit(at.sample, p.by_layers);
  if (at.sample >= p.samples) return false;
  const device float* shifts = b.shifts + (at.sample * p.by_channels.value + at.channel) * K::rank;
  at.d = pool_starts(p.d, K::rank == 3 ? shifts[0] : 0.0f);
  at.h = pool_starts(p.h, shifts[1]);
  at.w = pool_starts(p.w, shifts[K::rank == 3 ? 2 : 0]);
  return true;
}

POOL_FN pool_index pool_full_cell(thread const PoolFractionalParams& p, PoolFractionalStrip at, int d,
                                  int h, int w) {
  return (((at.sample * p.d.size + d) * p.h.size + h) * p.w.size + w) * p.by_channels.value + at.channel;
}

POOL_FN pool_index pool_pooled_cell(thread const PoolFractionalParams& p, PoolFractionalStrip at,
                                    int d, int h, int w) {
  return (((at.sample * p.d.out + d) * p.h.out + h) * p.w.out + w) * p.by_channels.value + at.channel;
}

template <typename K>
POOL_FN void pool_fractional(thread const PoolFractionalParams& p, PoolFractionalBuffers<K> b,
                             PoolThread t) {
  typedef typename K::Element Element;
  PoolFractionalStrip at;
  if (!pool_fractional_strip(p, b, t, at)) return;
  const int front = pool_start(at.d, at.layer), left = pool_start(at.w, at.column);
  pool_vec<Element, 1> best[K::rows];
  int tap[K::rows], top[K::rows];
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) {
    top[r] = pool_start(at.h, at.row + r), tap[r] = 0;
    const device Element* corner = b.source + pool_full_cell(p, at, front, top[r], left);
    best[r] = pool_load<1>(corner);
    for (int d = 0; d < p.d.taps; d++) {
      for (int h = 0; h < p.h.taps; h++) {
        const device Element* row = corner + (pool_index(d) * p.h.size + h) * p.w.size * p.by_channels.value;
        for (int w = 0; w < p.w.taps; w++) {
          const pool_vec<Element, 1> cell = pool_load<1>(row + pool_index(w) * p.by_channels.value);
          const float value = float(pool_get(cell, 0));
          if (value > float(pool_get(best[r], 0)) || pool_is_nan(value)) {
            tap[r] = (d * p.h.taps + h) * p.w.taps + w;
          }
          best[r] = pool_max(best[r], cell);
        }
      }
    }
  }
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) {
    if (at.row + r >= p.h.out) continue;
    const pool_index offset = pool_pooled_cell(p, at, at.layer, at.row + r, at.column);
    pool_store(b.target + offset, best[r]);
    if (K::has_taps) b.taps[offset] = typename K::Tap(tap[r]);
    if (!K::has_indices) continue;
    const int line = tap[r] / p.w.taps;
    const int row = (front + line / p.h.taps) * p.h.size + top[r] + line % p.h.taps;
    b.indices[offset] = row * p.w.size + left + tap[r] % p.w.taps;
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
      const pool_index offset = pool_pooled_cell(p, at, layer, pool_lesser(first + i, rows.end - 1), column);
      winner[i] = int(b.key[offset]), cotangent[i] = float(b.source[offset]);
    }
    POOL_UNROLL
    for (int i = 0; i < K::batch; i++) {
      const uint past = uint(winner[i] - tap), down = past / uint(p.w.taps);
      const int row = pool_start(at.h, first + i) - at.row + int(pool_lesser(down, uint(p.h.taps)));
      const bool here = down * uint(p.w.taps) == past && down < uint(p.h.taps);
      if (here && first + i < rows.end && pool_within(row, K::rows)) totals[row * pitch] += cotangent[i];
    }
  }
}

// Which row receives is known only at run time, so each thread adds in threadgroup memory of its own.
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
    b.target[pool_full_cell(p, at, at.layer, at.row + r, at.column)] =
        typename K::Element(totals[r * K::threads]);
  }
}
