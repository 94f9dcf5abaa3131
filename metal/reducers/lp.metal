// Lp pooling, the root of `gain` times the average power, and its gradient.
//
// A template cannot take a float, so powers arrive as bits.
#pragma once
#include "reducers/average.metal"

// Metal leaves pow undefined for a negative base.
POOL_FN float pool_power(float x, float power) {
  if (power == 0.5f) return pool_sqrt(x);
  const int whole = int(power);
  if (float(whole) == power && pool_within(whole, 32)) {
    float product = 1.0f;
    POOL_UNROLL
    for (int bit = 16; bit; bit /= 2) product = whole & bit ? product * product * x : product * product;
    return product;
  }
  const float magnitude = pool_pow(x < 0.0f ? -x : x, power);
  if (!(x < 0.0f)) return magnitude;
  if (float(whole) != power) return x == -INFINITY ? magnitude : NAN;
  return whole % 2 ? -magnitude : magnitude;
}

// pool_sqrt branches, which stalls the work around it. E is the type that the root is rounded to, and
// a float takes one of Newton's steps. That gives NaN at zero and infinity, which need none.
template <typename E>
POOL_FN float pool_root(float x, E) {
  const float root = pool_quick_sqrt(x), better = root + (x - root * root) * pool_quick_divide(0.5f, root);
  return sizeof(E) == 2 || pool_is_nan(better) ? root : better;
}

// Three ways to add up powers. Each has a State, and gives the root of `weight` times the sum.

// For values whose powers are sure to fit a float.
template <int POWER, int ROOT>
struct PoolPlainPowers {
  typedef float State;
  static POOL_FN float of(float x) { return pool_power(x, pool_from_bits(POWER)); }
  static POOL_FN float add(float a, float b) { return a + b; }
  template <typename E>
  static POOL_FN float root(float sum, float weight, E like) {
    if (pool_from_bits(ROOT) == 0.5f) return pool_root(sum * weight, like);
    return pool_power(sum * weight, pool_from_bits(ROOT));
  }
};

// The sum is in units of the largest magnitude so far.
template <int POWER, int ROOT>
struct PoolScaledPowers {
  typedef PoolPlainPowers<POWER, ROOT> Plain;
  struct State {
    float scale, sum;
  };
  static POOL_FN State of(float x) {
    if (pool_is_nan(x)) return State{0.0f, x};
    return State{x < 0.0f ? -x : x, x < 0.0f ? Plain::of(-1.0f) : 1.0f};
  }
  static POOL_FN State add(State a, State b) {
    const bool first = a.scale >= b.scale;
    const float high = first ? a.scale : b.scale, low = first ? b.scale : a.scale;
    const float ratio = Plain::of(low == high ? 1.0f : low / high);
    return State{high, first ? a.sum + b.sum * ratio : b.sum + a.sum * ratio};
  }
  template <typename E>
  static POOL_FN float root(State s, float weight, E like) { return s.scale * Plain::root(s.sum, weight, like); }
};

// Squares at three fixed scales, one of which is always in range (after Blue). It never divides.
template <int POWER, int ROOT>
struct PoolSquares {
  struct State {
    float plain, shrunk, grown;
  };
  static POOL_FN float two_to(int exponent) { return pool_from_bits((127 + exponent) << 23); }
  static POOL_FN State of(float x) {
    const float shrunk = x * two_to(-90), grown = x * two_to(90);
    return State{x * x, shrunk * shrunk, grown * grown};
  }
  static POOL_FN State add(State a, State b) {
    return State{a.plain + b.plain, a.shrunk + b.shrunk, a.grown + b.grown};
  }
  template <typename E>
  static POOL_FN float root(State s, float weight, E like) {
    const bool large = s.plain > two_to(90), small = s.plain < two_to(-90);
    const float sum = large ? s.shrunk : small ? s.grown : s.plain;
    return pool_root(sum * weight, like) * (large ? two_to(90) : small ? two_to(-90) : 1.0f);
  }
};

template <typename Count, typename E, typename Powers, bool ABSOLUTE>
struct PoolLp {
  typedef typename Powers::State State;
  typedef float Result;
  Count count;
  int gain_bits;
  static POOL_FN float neutral() { return 0.0f; }
  template <typename V>
  static POOL_FN State lift(V value, pool_index, bool) {
    const float x = float(value);
    return Powers::of(ABSOLUTE && x < 0.0f ? -x : x);
  }
  static POOL_FN State combine(State a, State b) { return Powers::add(a, b); }
  static POOL_FN float finish(PoolLp self, thread const PoolParams& p, PoolPlace window, State s) {
    return Powers::root(s, pool_divide<E>(pool_from_bits(self.gain_bits), Count::of(self.count, p, window)), E());
  }
};

template <typename E>
POOL_FN bool pool_is_float16(E) { return false; }
POOL_FN bool pool_is_float16(float16_t) { return true; }

// A cell x gets gain / count * (x / y) ** SLOPE of the gradient of each window, whose result y is
// the key. The twin is the pool's input. While SLOPE is at most 1, the powers of x and y fit a
// float on their own, so all cells of a window can share that of y.
template <typename Count, typename Key, int SLOPE, bool ABSOLUTE, bool SHARED>
struct PoolLpGradient {
  struct Share {
    float weight, reciprocal;
  };
  typedef float Result;
  POOL_CONSTANT bool uniform = SHARED;
  Count count;
  int gain_bits;
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN Key no_key() { return Key(0.0f); }
  static POOL_FN float slope(float x) {
    if (!ABSOLUTE) return pool_power(x, pool_from_bits(SLOPE));
    const float magnitude = pool_power(x < 0.0f ? -x : x, pool_from_bits(SLOPE));
    return x == 0.0f ? 0.0f : x < 0.0f ? -magnitude : magnitude;
  }
  template <typename V>
  static POOL_FN Share share(PoolLpGradient self, thread const PoolParams& p, PoolPlace window,
                             V gradient, Key result) {
    const float y = float(result), least = pool_from_bits(1 << 23);
    // A quarter of y has a reciprocal that is never subnormal. A float16 is far from either end.
    const float reciprocal = pool_is_float16(result) ? pool_quick_divide(1.0f, y)
                                                     : pool_quick_divide(0.25f, y * 0.25f < least ? least : y * 0.25f);
    const float gain = pool_divide<Key>(pool_from_bits(self.gain_bits), Count::of(self.count, p, window));
    const float shared = SHARED ? pool_power(reciprocal, pool_from_bits(SLOPE)) : 1.0f;
    return Share{y == 0.0f ? 0.0f : float(gradient) * gain * shared, reciprocal};
  }
  template <typename Twin>
  static POOL_FN float receive(float total, Share share, PoolCell, Twin x) {
    if (SHARED) return total + share.weight;
    const float ratio = share.reciprocal == 0.0f ? 0.0f : float(x) * share.reciprocal;
    return share.weight == 0.0f ? total : total + share.weight * slope(ratio);
  }
  // Zero stays zero even where the slope is infinite, as at x = 0 with a power below 1.
  template <typename Twin>
  static POOL_FN float finish(float total, Twin x) {
    return !SHARED || total == 0.0f ? total : total * slope(float(x));
  }
};
