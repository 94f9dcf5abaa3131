// The weighted mean and standard deviation of a run.
#pragma once
#include "dialect_math.metal"
#include "geometry/runs.metal"
#include "reducers/moments.metal"

// As bits: the correction to the degrees of freedom, what is added to the variance, and the least
// that the variance may then be.
struct PoolVarianceRule {
  int correction, eps, least;
};

// OF_WEIGHTS asks for the gradient of each cell's weight, in place of its value's.
template <bool OF_WEIGHTS>
struct PoolMoments {
  struct State {
    float mean, squares, mass, squared_weights;  // squares: of the distances from the mean
  };
  struct Share {
    float mean, level, slope, offset, by_weight;
  };
  PoolVarianceRule rule;
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN State lift(float value, int, float weight) {
    return State{value, 0.0f, weight, weight * weight};
  }

  // `b` must have some mass. The first value becomes the mean exactly, so a constant has no spread.
  static POOL_FN State joined(State a, State b) {
    const float ratio = pool_quick_divide(b.mass, a.mass + b.mass);
    const PoolSpread both = pool_join<POOL_WEIGHED_CELLS>(PoolSpread{a.squares, a.mean, a.mass},
                                                          PoolSpread{0.0f, b.mean, b.mass},
                                                          a.mass == 0.0f ? 1.0f : ratio);
    return State{both.mean, both.squares, both.mass, a.squared_weights + b.squared_weights};
  }
  static POOL_FN State combine(State a, State b) {
    if (b.mass == 0.0f) return a;
    a.squares += b.squares;
    return joined(a, b);
  }

  static POOL_FN float freedom(State s, float correction) {
    return s.mass == 0.0f ? 0.0f : s.mass - correction * (s.squared_weights / s.mass);
  }
  static POOL_FN float variance(State s, float freedom) {
    return freedom > 0.0f ? s.squares / freedom : 0.0f;
  }
  static POOL_FN PoolOutcome finish(PoolMoments self, State s) {
    const bool finite = pool_abs(s.mean) < INFINITY;
    const float eps = pool_from_bits(self.rule.eps), least = pool_from_bits(self.rule.least);
    const float raised = variance(s, freedom(s, pool_from_bits(self.rule.correction))) + eps;
    const float deviation = pool_sqrt(raised < least ? least : raised);
    return PoolOutcome{{finite ? s.mean : NAN, finite ? deviation : NAN},
                       {s.mean, s.squares, s.mass, s.squared_weights},
                       0};
  }

  static POOL_FN Share share(PoolMoments self, PoolOutcome outcome, int) {
    const State s = {outcome.note[0], outcome.note[1], outcome.note[2], outcome.note[3]};
    const float by_mass = s.mass == 0.0f ? 0.0f : pool_quick_divide(1.0f, s.mass);
    const float lost = pool_from_bits(self.rule.correction) * by_mass;
    const float degrees = s.mass - lost * s.squared_weights;
    const bool flat = degrees <= 0.0f || s.squares == 0.0f;
    const float spread = flat ? 0.0f : pool_quick_divide(s.squares, degrees);
    const float raised = spread + pool_from_bits(self.rule.eps);
    const float slope = flat || raised < pool_from_bits(self.rule.least)
                            ? 0.0f
                            : pool_quick_divide(outcome.result[1] * pool_rsqrt(raised), degrees);
    return Share{s.mean, outcome.result[0] * by_mass, slope,
                 spread * (1.0f + lost * s.squared_weights * by_mass), 2.0f * spread * lost};
  }
  static POOL_FN float receive(Share share, PoolToken token) {
    const float distance = token.value - share.mean;
    if (!OF_WEIGHTS) return token.weight * (share.level + share.slope * distance);
    const float excess = distance * distance - share.offset + share.by_weight * token.weight;
    return share.level * distance + 0.5f * share.slope * excess;
  }
};

template <bool OF_WEIGHTS>
POOL_FN typename PoolMoments<OF_WEIGHTS>::State pool_include(
    PoolMoments<OF_WEIGHTS>, typename PoolMoments<OF_WEIGHTS>::State s, PoolToken token) {
  typedef PoolMoments<OF_WEIGHTS> R;
  return R::joined(s, R::lift(token.value, token.position, token.weight));
}

// The same for weights of 0 and 1, at half the cost. A thread sums distances from its first value:
// what cancels is then bounded by the few tokens that one thread sees.
struct PoolCountedMoments {
  typedef PoolMoments<false> Moments;
  struct State {
    float origin, sum, squares, count;
  };
  PoolVarianceRule rule;
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN State lift(float value, int, bool real) {
    return State{value, 0.0f, 0.0f, float(real)};
  }
  static POOL_FN Moments::State centred(State s) {
    const float shift = pool_quick_divide(s.sum, s.count > 1.0f ? s.count : 1.0f);
    const float squares = s.squares - s.sum * shift;
    return Moments::State{s.origin + shift, squares < 0.0f ? 0.0f : squares, s.count, s.count};
  }
  static POOL_FN State combine(State a, State b) {
    const Moments::State both = Moments::combine(centred(a), centred(b));
    return State{both.mean, 0.0f, both.squares, both.mass};
  }
  static POOL_FN PoolOutcome finish(PoolCountedMoments self, State s) {
    return Moments::finish(Moments{self.rule}, centred(s));
  }
};

POOL_FN PoolCountedMoments::State pool_include(PoolCountedMoments, PoolCountedMoments::State s,
                                               PoolToken token) {
  const float origin = s.count == 0.0f ? token.value : s.origin, distance = token.value - origin;
  return {origin, s.sum + distance, s.squares + distance * distance, s.count + 1.0f};
}
