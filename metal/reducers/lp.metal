// Lp pooling: the root of `gain` times the average power.
#pragma once
#include "reducers/average.metal"

// Metal leaves pow undefined for a negative base.
POOL_FN float pool_power(float x, float power) {
  if (power == 1.0f) return x;
  if (power == 2.0f) return x * x;
  if (power == 0.5f) return pool_sqrt(x);
  const float magnitude = pool_pow(x < 0.0f ? -x : x, power);
  if (!(x < 0.0f)) return magnitude;
  if (float(int(power)) != power) return x == -INFINITY ? magnitude : NAN;
  return int(power) % 2 ? -magnitude : magnitude;
}

// A template cannot take a float, so the power and its reciprocal arrive as bits.
template <typename E, typename Count, int POWER, int ROOT, bool ABSOLUTE>
struct PoolLp {
  typedef float State;
  typedef float Result;
  Count count;
  int gain_bits;
  static POOL_FN float neutral() { return 0.0f; }
  template <typename V>
  static POOL_FN float lift(V value, pool_index, bool) {
    const float x = float(value);
    return pool_power(ABSOLUTE && x < 0.0f ? -x : x, pool_from_bits(POWER));
  }
  static POOL_FN float combine(float a, float b) { return a + b; }
  static POOL_FN float finish(PoolLp self, thread const PoolParams& p, PoolPlace window, float sum) {
    const float mean = pool_divide<E>(sum, Count::of(self.count, p, window));
    return pool_power(mean * pool_from_bits(self.gain_bits), pool_from_bits(ROOT));
  }
};
