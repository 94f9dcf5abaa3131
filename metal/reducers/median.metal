// The lower middle value of ROWS x COLUMNS cells, from a network of minima and maxima. Both pass a
// NaN on. Only one output of the network is read, so the compiler drops much of it.
#pragma once
#include "common/forward.metal"

// Batcher's odd-even merge sort of `count` cells, at most MOST, which lie `step` apart.
template <int MOST, typename V>
POOL_FN void pool_sort(thread V* cells, int count, int step) {
  if (count == 3) {  // each result on its own is as short as it can be
    const V low = pool_min(cells[0], cells[step]), high = pool_max(cells[0], cells[step]);
    const V last = cells[2 * step];
    cells[0] = pool_min(low, last);
    cells[step] = pool_max(low, pool_min(high, last));
    cells[2 * step] = pool_max(high, last);
    return;
  }
  constexpr int LEVELS =
      1 + (MOST > 2) + (MOST > 4) + (MOST > 8) + (MOST > 16) + (MOST > 32) + (MOST > 64);
  POOL_UNROLL
  for (int level = 0; level < LEVELS; level++) {
    POOL_UNROLL
    for (int pass = 0; pass < LEVELS; pass++) {
      const int gap = (1 << level) >> pass;
      POOL_UNROLL
      for (int i = 0; i < MOST; i++) {
        const int j = i + gap;
        if (!gap || j >= count || (i ^ j) >> (level + 1) || ((i & gap) > 0) != (pass > 0)) continue;
        const V lesser = pool_min(cells[i * step], cells[j * step]);
        cells[j * step] = pool_max(cells[i * step], cells[j * step]);
        cells[i * step] = lesser;
      }
    }
  }
}

template <typename E, int ROWS, int COLUMNS>
struct PoolMedian {
  typedef E State;
  typedef E Result;
  POOL_CONSTANT int taps = ROWS * COLUMNS;
  POOL_CONSTANT int middle = (taps - 1) / 2;
  static POOL_FN E neutral() { return E(0.0f); }
  static POOL_FN E finish(PoolMedian, thread const PoolParams&, PoolPlace, E s) { return s; }

  // Rows go first, since windows that lie one above another share them. Once the columns are sorted
  // too, a cell is at least all those above and left of it, which rules out those near two corners.
  template <int N>
  static POOL_FN pool_vec<E, N> whole(thread pool_vec<E, N>* cells) {
    POOL_UNROLL
    for (int i = 0; i < ROWS; i++) pool_sort<COLUMNS>(cells + i * COLUMNS, COLUMNS, 1);
    POOL_UNROLL
    for (int j = 0; j < COLUMNS; j++) pool_sort<ROWS>(cells + j, ROWS, COLUMNS);
    int left = 0, below = 0;
    POOL_UNROLL
    for (int tap = 0; tap < taps; tap++) {
      const int i = tap / COLUMNS, j = tap % COLUMNS;
      const bool low = (ROWS - i) * (COLUMNS - j) > taps - middle;
      below += low;
      if (!low && (i + 1) * (j + 1) <= middle + 1) cells[left++] = cells[tap];
    }
    pool_sort<taps>(cells, left, 1);
    return cells[middle - below];
  }
};

// The median and its cell: the one that a stable sort leaves in the middle, or the first NaN.
template <typename E, int ROWS, int COLUMNS, int PAD_MODE>
struct PoolMedianCell {
  typedef PoolMedian<E, ROWS, COLUMNS> Median;
  struct State {
    E value;
    int tap;
  };
  typedef E Result;
  static POOL_FN E neutral() { return Median::neutral(); }
  static POOL_FN E finish(PoolMedianCell, thread const PoolParams&, PoolPlace, State s) {
    return s.value;
  }

  template <int N>
  static POOL_FN pool_vec<State, N> whole(thread pool_vec<E, N>* cells) {
    pool_vec<E, N> moved[Median::taps];
    POOL_UNROLL
    for (int tap = 0; tap < Median::taps; tap++) moved[tap] = cells[tap];
    const pool_vec<E, N> medians = Median::whole(moved);
    pool_vec<State, N> s;
    POOL_UNROLL
    for (int lane = 0; lane < N; lane++) {
      const float median = float(pool_get(medians, lane));
      int skipped = pool_is_nan(median) ? 0 : int(Median::middle), chosen = 0;
      POOL_UNROLL
      for (int tap = 0; tap < Median::taps; tap++)
        skipped -= float(pool_get(cells[tap], lane)) < median;
      POOL_UNROLL
      for (int tap = 0; tap < Median::taps - 1; tap++) {
        const float cell = float(pool_get(cells[tap], lane));
        skipped -= (cell == median) | pool_is_nan(cell);
        chosen += skipped >= 0;
      }
      pool_set(s, lane, State{pool_get(medians, lane), chosen});
    }
    return s;
  }
};

// The position of the cell that stands at the chosen tap, or -1 for a zero of the padding.
template <typename E, int ROWS, int COLUMNS, int PAD_MODE, typename State>
POOL_FN pool_index pool_tag(PoolMedianCell<E, ROWS, COLUMNS, PAD_MODE>, thread const PoolParams& p,
                            PoolPlace window, State s, pool_index) {
  const PoolPlace place = pool_tapped(p, window, s.tap), at = pool_standing_cell<PAD_MODE>(p, place);
  const bool real = PAD_MODE != POOL_PAD_CONSTANT || (at.h == place.h && at.w == place.w);
  return real ? pool_position(p, 0, at.h, at.w) : -1;
}
