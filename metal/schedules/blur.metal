// A binomial filter over samples of (h, w, channels), and its transpose.
//
// A thread takes K::rows rows of K::lanes elements of the target. It filters each source row across
// once, and adds the result to the rows that it belongs to. K::H and K::W are PoolFilters.
#pragma once
#include "transforms/identity.metal"

struct PoolBlurParams {
  int samples, channels, height, width, out_height, out_width;
  int clean_begin, clean_end;  // the rows that padding never repeats
  PoolDivisor by_vectors, by_columns, by_strips;
};

template <typename K>
struct PoolBlurBuffers {
  const device typename K::Source* source;
  device typename K::Target* target;
  typename K::Load load;
  typename K::Store store;
};

template <int TAPS, int STRIDE, int BEFORE, int AFTER, int MODE>
struct PoolFilter {
  POOL_CONSTANT int taps = TAPS;
  POOL_CONSTANT int stride = STRIDE;
  POOL_CONSTANT int before = BEFORE;
  POOL_CONSTANT bool zeros = MODE == POOL_PAD_CONSTANT;
  // How far a padded tap can reach past its window's first and last cell.
  POOL_CONSTANT int back = zeros || 2 * AFTER < TAPS ? 0 : 2 * AFTER - TAPS + 1;
  POOL_CONSTANT int ahead = zeros || 2 * BEFORE < TAPS ? 0 : 2 * BEFORE - TAPS + 1;
  POOL_CONSTANT int lag = BEFORE + back;
  POOL_CONSTANT int readers = (back + TAPS + ahead + STRIDE - 1) / STRIDE;

  static POOL_FN float weight(int tap) {
    int ways = 1;
    POOL_UNROLL
    for (int i = 1; i < TAPS; i++) ways = i <= tap ? ways * (TAPS - i) / i : ways;
    return float(ways) / float(1 << (TAPS - 1));
  }

  static POOL_FN int cell(int place, int size) { return pool_standing<MODE>(place, size); }

  // Of the `readers` windows up to this one, some read cell `i`, and no others do.
  static POOL_FN int last_reader(int i) { return int(uint(i + lag) / STRIDE); }

  static POOL_FN float weight_in(int window, int i, int size, int out) {
    float total = 0.0f;
    POOL_UNROLL
    for (int tap = 0; tap < TAPS; tap++) {
      const int place = window * STRIDE - BEFORE + tap;
      total += (zeros ? place : cell(place, size)) == i ? weight(tap) : 0.0f;
    }
    return pool_within(window, out) ? total : 0.0f;
  }
};

// In the pooled array or else the full one. If K::rows_are_samples, a strip runs across the samples.
template <typename K>
POOL_FN PoolSite pool_strip_site(thread const PoolBlurParams& p, PoolPlace at, int row,
                                 bool pooled) {
  const int height = pooled ? p.out_height : p.height, width = pooled ? p.out_width : p.width;
  if (K::rows_are_samples) return PoolSite{{row, 0, 0, at.w, 0}, 1, 1, width, 1};
  return PoolSite{pool_moved(at, 0, row, at.w), 1, height, width, p.channels};
}

// Filters any row of the source across, for LANES neighbouring elements of the target: channels or,
// if ALONG, columns. Columns read their own cells in one load, and those on either side singly.
template <typename W, bool BACKWARD, int LANES, bool ALONG>
struct PoolAcross {
  POOL_CONSTANT int terms = BACKWARD ? W::readers : W::taps;
  POOL_CONSTANT int columns = ALONG ? LANES : 1;
  POOL_CONSTANT int wide = !ALONG ? LANES : BACKWARD ? LANES / W::stride : LANES * W::stride;
  // Cells are numbered from the first that any term reads, which is `lead` before the own ones.
  POOL_CONSTANT int lead = BACKWARD ? terms - 1 - W::lag / W::stride : W::before;
  POOL_CONSTANT int cells =
      terms + (BACKWARD ? (columns - 1 + W::lag) / W::stride - W::lag / W::stride
                        : (columns - 1) * W::stride);
  pool_index own, offset[cells];
  int column[cells];
  float weight[columns][terms];

  static POOL_FN int first_cell(int column) {
    return BACKWARD ? W::last_reader(column) - (terms - 1) : column * W::stride - W::before;
  }

  static POOL_FN PoolAcross of(thread const PoolBlurParams& p, PoolPlace at) {
    PoolAcross across;
    across.own = BACKWARD ? at.w / W::stride : at.w * W::stride;
    POOL_UNROLL
    for (int i = 0; i < cells; i++) {
      const int place = first_cell(at.w) + i;
      const int cell = BACKWARD ? pool_clamp(place, 0, p.out_width - 1) : W::cell(place, p.width);
      across.column[i] = cell;
      across.offset[i] = pool_index(cell) * p.channels + at.channel;
    }
    POOL_UNROLL
    for (int i = 0; i < columns * terms; i++) {
      const int column = at.w + i / terms, term = i % terms, place = first_cell(column) + term;
      const float forward = W::zeros && !pool_within(place, p.width) ? 0.0f : W::weight(term);
      across.weight[i / terms][term] =
          BACKWARD ? W::weight_in(place, column, p.width, p.out_width) : forward;
    }
    return across;
  }

  template <typename Load, typename E>
  static POOL_FN pool_vec<float, LANES> line(thread const PoolAcross& across, Load load,
                                             PoolSite site, const device E* row) {
    pool_vec<typename Load::Value, ALONG ? 1 : LANES> read[cells];
    pool_vec<E, wide> body = {};
    if (ALONG) body = pool_load<wide>(row + across.own);
    POOL_UNROLL
    for (int i = 0; i < cells; i++) {
      site.at.w = across.column[i];
      read[i] = Load::apply(load, site,
                            ALONG && pool_within(i - lead, wide)
                                ? pool_part<ALONG ? 1 : LANES>(body, i - lead)
                                : pool_load<ALONG ? 1 : LANES>(row + across.offset[i]));
    }
    pool_vec<float, LANES> line;
    POOL_UNROLL
    for (int c = 0; c < LANES; c++) {
      const int column = ALONG ? c : 0, first = first_cell(column) - first_cell(0);
      float total = 0.0f;
      POOL_UNROLL
      for (int term = 0; term < terms; term++) {
        // A cell that weighs nothing may be NaN.
        const float weight = across.weight[column][term];
        if (weight != 0.0f) total += weight * float(pool_get(read[first + term], ALONG ? 0 : c));
      }
      pool_set(line, c, total);
    }
    return line;
  }
};

template <int LANES>
POOL_FN void pool_add_line(thread pool_vec<float, LANES>& total, float weight,
                           pool_vec<float, LANES> line, bool counts) {
  POOL_UNROLL
  for (int c = 0; c < LANES; c++) {
    pool_set(total, c,
             counts ? pool_get(total, c) + weight * pool_get(line, c) : pool_get(total, c));
  }
}

// K::rows is a multiple of the stride, so every strip meets its windows at the same taps.
template <int LANES, typename K>
POOL_FN void pool_unblur_strip(thread const PoolBlurParams& p, PoolBlurBuffers<K> b, PoolPlace at) {
  typedef typename K::H H;
  typedef PoolAcross<typename K::W, true, LANES, K::along && (LANES > 1)> Across;
  const Across across = Across::of(p, at);
  const pool_index pitch = pool_index(p.out_width) * p.channels,
                   step = pool_index(p.width) * p.channels;
  const device typename K::Source* source = b.source + at.sample * p.out_height * pitch;
  device typename K::Target* target =
      b.target + (at.sample * p.height * step + pool_index(at.w) * p.channels + at.channel);

  pool_vec<float, LANES> totals[K::rows];
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) totals[r] = pool_splat<LANES>(0.0f);
  constexpr int EARLIER = H::before < H::taps ? (H::taps - 1 - H::before) / H::stride : 0;
  POOL_UNROLL
  for (int i = -EARLIER; i <= (K::rows - 1 + H::before) / H::stride; i++) {
    const int window = at.h / H::stride + i, row = pool_clamp(window, 0, p.out_height - 1);
    const auto line =
        Across::line(across, b.load, pool_strip_site<K>(p, at, row, true), source + row * pitch);
    POOL_UNROLL
    for (int r = 0; r < K::rows; r++) {
      const int tap = r + H::before - i * H::stride;
      if (!pool_within(tap, H::taps)) continue;
      pool_add_line(totals[r], H::weight(tap), line, pool_within(window, p.out_height));
    }
  }
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) {
    if (!pool_within(at.h + r - p.clean_begin, p.clean_end - p.clean_begin)) continue;
    pool_store_through<K::along>(b.store, pool_strip_site<K>(p, at, at.h + r, false),
                                 target + (at.h + r) * step, totals[r]);
  }

  // The few rows that padding repeats have weights of their own.
  POOL_ROLLED
  for (int row = at.h;; row++) {
    if (row >= p.clean_begin && row < p.clean_end) row = p.clean_end;
    if (row >= pool_lesser(at.h + K::rows, p.height)) break;
    pool_vec<float, LANES> total = pool_splat<LANES>(0.0f);
    POOL_ROLLED
    for (int window = H::last_reader(row), i = 0; i < H::readers; window--, i++) {
      const float weight = H::weight_in(window, row, p.height, p.out_height);
      if (weight == 0.0f) continue;
      const PoolSite site = pool_strip_site<K>(p, at, window, true);
      pool_add_line(total, weight, Across::line(across, b.load, site, source + window * pitch),
                    true);
    }
    pool_store_through<K::along>(b.store, pool_strip_site<K>(p, at, row, false),
                                 target + row * step, total);
  }
}

template <int LANES, typename K>
POOL_FN void pool_blur_strip(thread const PoolBlurParams& p, PoolBlurBuffers<K> b, PoolPlace at) {
  if (K::backward) return pool_unblur_strip<LANES>(p, b, at);
  typedef typename K::H H;
  typedef PoolAcross<typename K::W, false, LANES, K::along && (LANES > 1)> Across;
  const Across across = Across::of(p, at);
  pool_vec<float, LANES> totals[K::rows];
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) totals[r] = pool_splat<LANES>(0.0f);
  POOL_UNROLL
  for (int i = 0; i < (K::rows - 1) * H::stride + H::taps; i++) {
    const int place = at.h * H::stride - H::before + i, cell = H::cell(place, p.height);
    const pool_index row = (at.sample * p.height + cell) * p.width * p.channels;
    const auto line =
        Across::line(across, b.load, pool_strip_site<K>(p, at, cell, false), b.source + row);
    POOL_UNROLL
    for (int r = 0; r < K::rows; r++) {
      const int tap = i - r * H::stride;
      if (!pool_within(tap, H::taps)) continue;
      pool_add_line(totals[r], H::weight(tap), line, !H::zeros || pool_within(place, p.height));
    }
  }
  POOL_UNROLL
  for (int r = 0; r < K::rows; r++) {
    if (at.h + r >= p.out_height) continue;
    const pool_index cell = (at.sample * p.out_height + at.h + r) * p.out_width + at.w;
    pool_store_through<K::along>(b.store, pool_strip_site<K>(p, at, at.h + r, true),
                                 b.target + (cell * p.channels + at.channel), totals[r]);
  }
}

template <typename K>
POOL_FN void pool_blur(thread const PoolBlurParams& p, PoolBlurBuffers<K> b, PoolThread t) {
  PoolPlace at = {};
  at.sample = pool_thread_item(t);
  at.channel = pool_take_digit(at.sample, p.by_vectors) * K::lanes;
  at.w = pool_take_digit(at.sample, p.by_columns) * (K::along ? K::lanes : 1);
  at.h = pool_take_digit(at.sample, p.by_strips) * K::rows;
  if (at.sample >= p.samples) return;
  if (!pool_is_wary()) return pool_blur_strip<K::lanes>(p, b, at);
  POOL_ROLLED
  for (int c = 0; c < K::lanes; c++) {
    pool_blur_strip<1>(p, b, at);
    at.w += int(K::along), at.channel += int(!K::along);
  }
}
