// Softmaxes over a run of tokens, in one read. A run with no finite logit gives 0.
//
// The notes are the largest logit, one over the sum of the weights relative to it, and the result.
#pragma once
#include "dialect_math.metal"
#include "geometry/runs.metal"

// Of a number that is not positive. NaN stays.
POOL_FN float pool_decay(float x) {
  return pool_quick_exp2(1.44269504f * (x < -100.0f ? -100.0f : x));
}

enum { POOL_TO_VALUES, POOL_TO_LOGITS };

// The mean of the values, weighted by the softmax of the tokens' weights.
template <int GRADIENT>
struct PoolSoftmaxMean {
  struct State {
    float peak, mass, sum;
  };
  struct Share {
    float peak, gradient, mean;
  };
  static POOL_FN float neutral() { return 0.0f; }
  // Only pool_start weighs a token false. Its peak is finite, so two such states differ by 0.
  static POOL_FN State lift(float, int, bool) { return State{-3.40282347e38f, 0.0f, 0.0f}; }
  static POOL_FN State lift(float value, int, float logit) { return State{logit, 1.0f, value}; }
  static POOL_FN State combine(State a, State b) {
    const float ratio = pool_decay(-pool_abs(b.peak - a.peak));
    const bool rises = b.peak > a.peak;
    const float of_a = rises ? ratio : 1.0f, of_b = rises ? 1.0f : ratio;
    return State{rises ? b.peak : a.peak, a.mass * of_a + b.mass * of_b,
                 a.sum * of_a + b.sum * of_b};
  }
  static POOL_FN PoolOutcome finish(PoolSoftmaxMean, State s) {
    const float scale = s.peak == INFINITY ? NAN
                        : s.mass == 0.0f   ? 0.0f
                                           : pool_quick_divide(1.0f, s.mass);
    return PoolOutcome{{s.sum * scale}, {s.peak, scale, s.sum * scale}, 0};
  }
  static POOL_FN Share share(PoolSoftmaxMean, PoolOutcome outcome, int) {
    return Share{outcome.note[0], outcome.result[0] * outcome.note[1], outcome.note[2]};
  }
  static POOL_FN float receive(Share share, PoolToken token) {
    const float gradient = share.gradient * pool_decay(token.weight - share.peak);
    return GRADIENT == POOL_TO_LOGITS ? gradient * (token.value - share.mean) : gradient;
  }
};

// Channels that share their logits have the same peak and mass, which are then worked out once.
template <int GRADIENT, typename State, int N>
POOL_FN void pool_share_weights(PoolSoftmaxMean<GRADIENT>, thread pool_vec<State, N>& s) {
  POOL_UNROLL
  for (int i = 1; i < N; i++) s.lane[i].peak = s.lane[0].peak, s.lane[i].mass = s.lane[0].mass;
}

// The values are the logits. The result is 1, and its "gradient" gives each token its softmax.
struct PoolSoftmax {
  typedef PoolSoftmaxMean<POOL_TO_VALUES> Mean;
  typedef Mean::State State;
  typedef Mean::Share Share;
  static POOL_FN float neutral() { return -INFINITY; }
  static POOL_FN State lift(float value, int position, bool) {
    if (value == -INFINITY) return Mean::lift(0.0f, position, false);
    return Mean::lift(0.0f, position, value);
  }
  static POOL_FN State combine(State a, State b) { return Mean::combine(a, b); }
  static POOL_FN PoolOutcome finish(PoolSoftmax, State s) {
    const PoolOutcome mean = Mean::finish(Mean(), s);
    return PoolOutcome{{1.0f}, {mean.note[0], mean.note[1]}, 0};
  }
  static POOL_FN Share share(PoolSoftmax, PoolOutcome outcome, int tokens) {
    return Mean::share(Mean(), outcome, tokens);
  }
  static POOL_FN float receive(Share share, PoolToken token) {
    return token.value == -INFINITY ? 0.0f : Mean::receive(share, PoolToken{0.0f, token.value, 0});
  }
};
