// mean(max(x, least) ** p) ** (1 / p). The notes are the result's logarithm and its derivative by p.
// Logarithms have base 2.
#pragma once
#include "dialect_math.metal"
#include "geometry/runs.metal"
#include "reducers/orders.metal"

// Terms are kept relative to the largest so far, so that no power overflows or underflows.
template <bool LEARNS>
struct PoolGeneralizedMean {
  struct State {
    float peak, sum, logarithms, count;  // peak: the largest term's logarithm, or NaN
  };
  struct Share {
    float gradient, slope, offset, least;
  };
  int power_bits, least_bits;
  // Both take the logarithm of a term, which pool_include works out.
  static POOL_FN float neutral() { return -3e38f; }
  static POOL_FN State lift(float term, int, bool real) {
    return State{term, float(real), 0.0f, float(real)};
  }
  static POOL_FN State combine(State a, State b) {
    const float ratio = pool_quick_exp2(-pool_abs(b.peak - a.peak));
    const bool rises = b.peak > a.peak;
    const float of_a = rises ? ratio : 1.0f, of_b = rises ? 1.0f : ratio;
    return State{PoolGreatest::best(a.peak, b.peak), a.sum * of_a + b.sum * of_b,
                 LEARNS ? a.logarithms * of_a + b.logarithms * of_b : 0.0f, a.count + b.count};
  }
  static POOL_FN PoolOutcome finish(PoolGeneralizedMean self, State s) {
    const float power = pool_from_bits(self.power_bits);
    const float mean = s.peak == INFINITY ? 1.0f : pool_quick_divide(s.sum, s.count);
    const float logarithm = (s.peak + pool_quick_log2(mean)) / power,
                result = pool_quick_exp2(logarithm);
    const float excess = 0.69314718f * (s.logarithms / s.sum - logarithm);
    return PoolOutcome{{result}, {logarithm, result * excess / power}, 0};
  }
  static POOL_FN Share share(PoolGeneralizedMean self, PoolOutcome outcome, int tokens) {
    return Share{pool_quick_divide(outcome.result[0], float(tokens)),
                 pool_from_bits(self.power_bits) - 1.0f, outcome.note[0],
                 pool_from_bits(self.least_bits)};
  }
  static POOL_FN float receive(Share share, PoolToken token) {
    const float exponent = share.slope * (pool_quick_log2(token.value) - share.offset);
    return token.value < share.least ? 0.0f : share.gradient * pool_quick_exp2(exponent);
  }
};

template <bool LEARNS>
POOL_FN PoolGeneralizedMean<LEARNS> pool_given(PoolGeneralizedMean<LEARNS> self, float power) {
  return {pool_bits(power), self.least_bits};
}

template <bool LEARNS>
POOL_FN typename PoolGeneralizedMean<LEARNS>::State pool_include(
    PoolGeneralizedMean<LEARNS> self, typename PoolGeneralizedMean<LEARNS>::State s,
    PoolToken token) {
  const float logarithm =
      pool_quick_log2(PoolGreatest::best(token.value, pool_from_bits(self.least_bits)));
  const float term = pool_from_bits(self.power_bits) * logarithm;
  const float ratio = pool_quick_exp2(-pool_abs(term - s.peak));
  const float peak = PoolGreatest::best(s.peak, term);
  if (term > s.peak) {
    return {peak, s.sum * ratio + 1.0f, LEARNS ? s.logarithms * ratio + logarithm : 0.0f,
            s.count + 1.0f};
  }
  return {peak, s.sum + ratio, LEARNS ? s.logarithms + logarithm * ratio : 0.0f, s.count + 1.0f};
}

// For a small whole power of float16 values, which always fits a float.
template <int POWER>
struct PoolWholePowerMean {
  struct State {
    float sum, count;
  };
  int power_bits, least_bits;
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN State lift(float base, int, bool real) {
    float term = base;
    POOL_UNROLL
    for (int i = 1; i < POWER; i++) term *= base;
    return State{term, float(real)};
  }
  static POOL_FN State combine(State a, State b) { return State{a.sum + b.sum, a.count + b.count}; }
  static POOL_FN PoolOutcome finish(PoolWholePowerMean, State s) {
    const float logarithm = pool_quick_log2(pool_quick_divide(s.sum, s.count)) * (1.0f / POWER);
    return PoolOutcome{{pool_quick_exp2(logarithm)}, {logarithm}, 0};
  }
};

template <int POWER>
POOL_FN typename PoolWholePowerMean<POWER>::State pool_include(
    PoolWholePowerMean<POWER> self, typename PoolWholePowerMean<POWER>::State s, PoolToken token) {
  typedef PoolWholePowerMean<POWER> R;
  return R::combine(
      s, R::lift(PoolGreatest::best(token.value, pool_from_bits(self.least_bits)), 0, true));
}
