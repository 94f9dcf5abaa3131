// The weighted mean and standard deviation of a run, by Welford's update: no large sums cancel.
// The fixed setting is the correction to the degrees of freedom. The parameter is added to the
// variance, which is then raised to the floor.
#pragma once
#include "common/runs.metal"
#include "dialect_math.metal"

// OF_WEIGHTS asks for the gradient of each cell's weight, in place of its value's.
template <bool OF_WEIGHTS>
struct PoolMoments {
  struct State {
    float mean, squares, mass, squared_weights;  // squares: of the distances from the mean
  };
  struct Share {
    float mean, level, slope, offset, by_weight;
  };
  static POOL_FN State start() { return State{0.0f, 0.0f, 0.0f, 0.0f}; }

  // `b` must have some mass. The first value becomes the mean exactly, so a constant has no spread.
  static POOL_FN State joined(State a, State b) {
    const float mass = a.mass + b.mass, distance = b.mean - a.mean;
    const float ratio = pool_quick_divide(b.mass, mass), part = a.mass == 0.0f ? 1.0f : ratio;
    return State{a.mean + distance * part, a.squares + distance * (distance * (a.mass * part)),
                 mass, a.squared_weights + b.squared_weights};
  }
  static POOL_FN State add(State s, PoolToken token, PoolSettings) {
    return joined(s, State{token.value, 0.0f, token.weight, token.weight * token.weight});
  }
  static POOL_FN State merge(State a, State b) {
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
  static POOL_FN PoolOutcome finish(State s, PoolSettings settings) {
    const bool finite = pool_abs(s.mean) < INFINITY;
    const float raised = variance(s, freedom(s, settings.fixed)) + settings.parameter;
    const float deviation = pool_sqrt(raised < settings.floor ? settings.floor : raised);
    return PoolOutcome{{finite ? s.mean : NAN, finite ? deviation : NAN},
                       {s.mean, s.squares, s.mass, s.squared_weights},
                       0};
  }

  static POOL_FN Share share(PoolOutcome outcome, PoolSettings settings, int) {
    const State s = {outcome.note[0], outcome.note[1], outcome.note[2], outcome.note[3]};
    const float by_mass = s.mass == 0.0f ? 0.0f : pool_quick_divide(1.0f, s.mass);
    const float lost = settings.fixed * by_mass, degrees = s.mass - lost * s.squared_weights;
    const bool flat = degrees <= 0.0f || s.squares == 0.0f;
    const float spread = flat ? 0.0f : pool_quick_divide(s.squares, degrees);
    const float raised = spread + settings.parameter;
    const float slope = flat || raised < settings.floor
                            ? 0.0f
                            : pool_quick_divide(outcome.result[1] * pool_rsqrt(raised), degrees);
    return Share{s.mean, outcome.result[0] * by_mass, slope,
                 spread * (1.0f + lost * s.squared_weights * by_mass), 2.0f * spread * lost};
  }
  static POOL_FN float gradient(Share share, PoolToken token) {
    const float distance = token.value - share.mean;
    if (!OF_WEIGHTS) return token.weight * (share.level + share.slope * distance);
    const float excess = distance * distance - share.offset + share.by_weight * token.weight;
    return share.level * distance + 0.5f * share.slope * excess;
  }
};

// The same for weights of 0 and 1, at half the cost. A thread sums distances from its first value:
// what cancels is then bounded by the few tokens that one thread sees.
struct PoolCountedMoments {
  typedef PoolMoments<false> Moments;
  struct State {
    float origin, sum, squares, count;
  };
  static POOL_FN State start() { return State{0.0f, 0.0f, 0.0f, 0.0f}; }
  static POOL_FN State add(State s, PoolToken token, PoolSettings) {
    const float origin = s.count == 0.0f ? token.value : s.origin, distance = token.value - origin;
    return State{origin, s.sum + distance, s.squares + distance * distance, s.count + 1.0f};
  }
  static POOL_FN Moments::State centred(State s) {
    const float shift = pool_quick_divide(s.sum, s.count > 1.0f ? s.count : 1.0f);
    const float squares = s.squares - s.sum * shift;
    return Moments::State{s.origin + shift, squares < 0.0f ? 0.0f : squares, s.count, s.count};
  }
  static POOL_FN State merge(State a, State b) {
    const Moments::State both = Moments::merge(centred(a), centred(b));
    return State{both.mean, 0.0f, both.squares, both.mass};
  }
  static POOL_FN PoolOutcome finish(State s, PoolSettings settings) {
    return Moments::finish(centred(s), settings);
  }
};
