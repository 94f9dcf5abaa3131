// The average and its gradient, with the three things that a sum can be divided by.
#pragma once
#include "common/backward.metal"
#include "common/forward.metal"

struct PoolFixedCount {
  int bits;  // a float's
  static POOL_FN float of(PoolFixedCount count, thread const PoolParams&, PoolPlace) {
    return pool_from_bits(count.bits);
  }
};

// The cells of the array in a window: at least 1, so that a window in the padding averages to 0.
struct PoolCellCount {
  static POOL_FN float along(thread const PoolAxis& a, int o) {
    const PoolRange taps = pool_taps(a, o);
    return float(taps.end > taps.begin ? (taps.end - taps.begin - 1) / a.dilation + 1 : 1);
  }
  static POOL_FN float of(PoolCellCount, thread const PoolParams& p, PoolPlace window) {
    return along(p.d, window.d) * along(p.h, window.h) * along(p.w, window.w);
  }
};

// Cells and padding. Only the last window of an axis can overhang both.
struct PoolPaddedCount {
  int full[3], last[3];
  static POOL_FN float of(PoolPaddedCount count, thread const PoolParams& p, PoolPlace window) {
    return float(window.d == p.d.out - 1 ? count.last[0] : count.full[0]) *
           float(window.h == p.h.out - 1 ? count.last[1] : count.full[1]) *
           float(window.w == p.w.out - 1 ? count.last[2] : count.full[2]);
  }
};

// A result that is rounded to 16 bits cannot tell a reciprocal from a division.
template <typename E>
POOL_FN float pool_divide(float x, float y) {
  return sizeof(E) == 2 ? pool_quick_divide(x, y) : x / y;
}

// E is the type that the result will be rounded to.
template <typename E, typename Count>
struct PoolAverage {
  typedef float State;
  typedef float Result;
  Count count;
  static POOL_FN float neutral() { return 0.0f; }
  template <typename V>
  static POOL_FN float lift(V value, pool_index, bool) { return float(value); }
  static POOL_FN float combine(float a, float b) { return a + b; }
  static POOL_FN float finish(PoolAverage self, thread const PoolParams& p, PoolPlace window, float sum) {
    return pool_divide<E>(sum, Count::of(self.count, p, window));
  }
};

template <typename E, typename Count>
struct PoolAverageGradient {
  typedef float Share;
  typedef float Result;
  POOL_CONSTANT bool uniform = true;
  Count count;
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN int no_key() { return 0; }
  template <typename V>
  static POOL_FN float share(PoolAverageGradient self, thread const PoolParams& p, PoolPlace window,
                             V gradient, int) {
    const float x = float(gradient), cells = Count::of(self.count, p, window);
    return sizeof(E) == 2 ? pool_quick_divide(x, cells) : pool_share_of(x, cells);
  }
  template <typename Twin>
  static POOL_FN float receive(float total, float share, PoolCell, Twin) { return total + share; }
  template <typename Twin>
  static POOL_FN float finish(float total, Twin) { return total; }
};
