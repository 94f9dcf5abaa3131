// Sums and extremes of a run of tokens, with their gradients. An empty run gives 0.
#pragma once
#include "geometry/runs.metal"
#include "reducers/extreme.metal"

enum { POOL_SUM, POOL_MEAN, POOL_MEAN_SQRT_LEN, POOL_WEIGHTED_MEAN };

// The mass is noted, unless it is the number of tokens in the run.
template <int MODE, bool NOTED>
struct PoolTokenSum {
  struct State {
    float sum, mass;
  };
  typedef float Share;
  static POOL_FN float ramped(float weight, int position) {
    return weight * (MODE == POOL_WEIGHTED_MEAN ? float(position + 1) : 1.0f);
  }
  static POOL_FN float scaled(float value, float mass) {
    if (MODE == POOL_SUM) return value;
    mass = mass == 0.0f ? 1.0f : mass;
    return value / (MODE == POOL_MEAN_SQRT_LEN ? pool_sqrt(mass) : mass);
  }
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN State lift(float value, int position, float weight) {
    return State{ramped(weight, position) * value, ramped(weight, position)};
  }
  static POOL_FN State combine(State a, State b) { return State{a.sum + b.sum, a.mass + b.mass}; }
  static POOL_FN PoolOutcome finish(PoolTokenSum, State s) {
    return PoolOutcome{{scaled(s.sum, s.mass)}, {s.mass}, 0};
  }
  static POOL_FN Share share(PoolTokenSum, PoolOutcome outcome, int tokens) {
    return scaled(outcome.result[0], NOTED ? outcome.note[0] : float(tokens));
  }
  static POOL_FN float receive(Share share, PoolToken token) {
    return share * ramped(token.weight, token.position);
  }
};

// The best value alone, for when no gradient will be asked for.
template <typename Order>
struct PoolTokenBest {
  struct State {
    float best;
    int any;
  };
  static POOL_FN float neutral() { return Order::worst(0.0f); }
  static POOL_FN State lift(float value, int, bool real) { return State{value, real}; }
  static POOL_FN State combine(State a, State b) {
    return State{Order::best(a.best, b.best), b.any ? 1 : a.any};
  }
  static POOL_FN PoolOutcome finish(PoolTokenBest, State s) {
    return PoolOutcome{{s.any ? s.best : 0.0f}, {}, 0};
  }
};

template <typename Order>
using PoolTokenWinner = PoolWinner<Order, float, int, PoolByTap>;

template <typename Order>
POOL_FN PoolOutcome pool_outcome(PoolTokenWinner<Order>, typename PoolTokenWinner<Order>::State s) {
  return PoolOutcome{{s.tap < 0 ? 0.0f : s.value}, {}, s.tap};
}

struct PoolToWinningToken {
  typedef PoolToken Share;
  static POOL_FN Share share(PoolToWinningToken, PoolOutcome outcome, int) {
    return Share{outcome.result[0], 1.0f, outcome.tag};
  }
  static POOL_FN float receive(Share share, PoolToken token) {
    return token.position == share.position ? share.value : 0.0f;
  }
};

// Notes the best value and how many tokens have it. They share the gradient, and NaNs tie.
template <typename Order>
struct PoolTokenTies {
  struct State {
    float best, count;
  };
  struct Share {
    float best, gradient;
  };
  static POOL_FN bool ties(float value, float best) { return value == best || pool_is_nan(value); }
  static POOL_FN float neutral() { return Order::worst(0.0f); }
  static POOL_FN State lift(float value, int, bool real) { return State{value, float(real)}; }
  static POOL_FN State combine(State a, State b) {
    const float best = Order::best(a.best, b.best);
    return State{best,
                 (ties(a.best, best) ? a.count : 0.0f) + (ties(b.best, best) ? b.count : 0.0f)};
  }
  static POOL_FN PoolOutcome finish(PoolTokenTies, State s) {
    const float best = s.count > 0.0f ? s.best : 0.0f;
    return PoolOutcome{{best}, {best, s.count}, 0};
  }
  static POOL_FN Share share(PoolTokenTies, PoolOutcome outcome, int) {
    const float count = outcome.note[1] > 1.0f ? outcome.note[1] : 1.0f;
    return Share{outcome.note[0], pool_quick_divide(outcome.result[0], count)};
  }
  static POOL_FN float receive(Share share, PoolToken token) {
    return ties(token.value, share.best) ? share.gradient : 0.0f;
  }
};
