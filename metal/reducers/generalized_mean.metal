// mean(max(x, eps) ** p) ** (1 / p). The parameter is p and the fixed setting is eps. The notes are
// the result's logarithm and its derivative by p. Logarithms have base 2.
#pragma once
#include "common/runs.metal"
#include "dialect_math.metal"

// A NaN stays.
POOL_FN float pool_at_least(float value, float least) {
  return pool_get(pool_max(pool_splat<1>(value), pool_splat<1>(least)), 0);
}

// Terms are kept relative to the largest so far, so that no power overflows or underflows.
template <bool LEARNS>
struct PoolGeneralizedMean {
  struct State {
    float peak, sum, logarithms, count;  // peak: the largest term's logarithm
  };
  struct Share {
    float gradient, slope, offset, least;
  };
  static POOL_FN State start() { return State{-3e38f, 0.0f, 0.0f, 0.0f}; }
  static POOL_FN State merge(State a, State b) {
    const float ratio = pool_quick_exp2(-pool_abs(b.peak - a.peak));
    const bool rises = b.peak > a.peak;
    const float of_a = rises ? ratio : 1.0f, of_b = rises ? 1.0f : ratio;
    return State{rises ? b.peak : a.peak, a.sum * of_a + b.sum * of_b,
                 LEARNS ? a.logarithms * of_a + b.logarithms * of_b : 0.0f, a.count + b.count};
  }
  static POOL_FN State add(State s, PoolToken token, PoolSettings settings) {
    const float logarithm = pool_quick_log2(pool_at_least(token.value, settings.fixed));
    const float term = settings.parameter * logarithm,
                ratio = pool_quick_exp2(-pool_abs(term - s.peak));
    if (term > s.peak) {
      return State{term, s.sum * ratio + 1.0f, LEARNS ? s.logarithms * ratio + logarithm : 0.0f,
                   s.count + 1.0f};
    }
    return State{s.peak, s.sum + ratio, LEARNS ? s.logarithms + logarithm * ratio : 0.0f,
                 s.count + 1.0f};
  }
  static POOL_FN PoolOutcome finish(State s, PoolSettings settings) {
    const float mean = s.peak == INFINITY ? 1.0f : pool_quick_divide(s.sum, s.count);
    const float logarithm = (s.peak + pool_quick_log2(mean)) / settings.parameter;
    const float result = pool_quick_exp2(logarithm);
    const float excess = 0.69314718f * (s.logarithms / s.sum - logarithm);
    return PoolOutcome{{result}, {logarithm, result * excess / settings.parameter}, 0};
  }
  static POOL_FN Share share(PoolOutcome outcome, PoolSettings settings, int tokens) {
    return Share{pool_quick_divide(outcome.result[0], float(tokens)), settings.parameter - 1.0f,
                 outcome.note[0], settings.fixed};
  }
  static POOL_FN float gradient(Share share, PoolToken token) {
    const float exponent = share.slope * (pool_quick_log2(token.value) - share.offset);
    return token.value < share.least ? 0.0f : share.gradient * pool_quick_exp2(exponent);
  }
};

// For a small whole power of float16 values, which always fits a float.
template <int POWER>
struct PoolWholePowerMean {
  struct State {
    float sum, count;
  };
  static POOL_FN State start() { return State{0.0f, 0.0f}; }
  static POOL_FN State merge(State a, State b) { return State{a.sum + b.sum, a.count + b.count}; }
  static POOL_FN State add(State s, PoolToken token, PoolSettings settings) {
    const float base = pool_at_least(token.value, settings.fixed);
    float term = base;
    POOL_UNROLL
    for (int i = 1; i < POWER; i++) term *= base;
    return merge(s, State{term, 1.0f});
  }
  static POOL_FN PoolOutcome finish(State s, PoolSettings) {
    const float logarithm = pool_quick_log2(pool_quick_divide(s.sum, s.count)) * (1.0f / POWER);
    return PoolOutcome{{pool_quick_exp2(logarithm)}, {logarithm}, 0};
  }
};
