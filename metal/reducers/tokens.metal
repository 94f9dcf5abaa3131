// Sums and extremes of a run of tokens, with their gradients. An empty run gives 0.
#pragma once
#include "common/runs.metal"

enum { POOL_SUM, POOL_MEAN, POOL_MEAN_SQRT_LEN, POOL_WEIGHTED_MEAN };

// The mass is noted, unless it is the number of tokens in the run.
template <int MODE, bool NOTED>
struct PoolTokenSum {
  struct State {
    float sum, mass;
  };
  typedef float Share;
  static POOL_FN float weight(PoolToken token) {
    return token.weight * (MODE == POOL_WEIGHTED_MEAN ? float(token.position + 1) : 1.0f);
  }
  static POOL_FN float scaled(float value, float mass) {
    if (MODE == POOL_SUM) return value;
    mass = mass == 0.0f ? 1.0f : mass;
    return value / (MODE == POOL_MEAN_SQRT_LEN ? pool_sqrt(mass) : mass);
  }
  static POOL_FN State start() { return State{0.0f, 0.0f}; }
  static POOL_FN State merge(State a, State b) { return State{a.sum + b.sum, a.mass + b.mass}; }
  static POOL_FN State add(State s, PoolToken token, PoolSettings) {
    return merge(s, State{weight(token) * token.value, weight(token)});
  }
  static POOL_FN PoolOutcome finish(State s, PoolSettings) {
    return PoolOutcome{{scaled(s.sum, s.mass)}, {s.mass}, 0};
  }
  static POOL_FN Share share(PoolOutcome outcome, PoolSettings, int tokens) {
    return scaled(outcome.result[0], NOTED ? outcome.note[0] : float(tokens));
  }
  static POOL_FN float gradient(Share share, PoolToken token) { return share * weight(token); }
};

// The best value alone, for when no gradient will be asked for.
template <bool MAX>
struct PoolTokenBest {
  struct State {
    float best, any;
  };
  static POOL_FN State start() { return State{MAX ? -INFINITY : INFINITY, 0.0f}; }
  static POOL_FN float better(float a, float b) {
    const pool_vec<float, 1> first = pool_splat<1>(a), second = pool_splat<1>(b);
    return pool_get(MAX ? pool_max(first, second) : pool_min(first, second), 0);
  }
  static POOL_FN State merge(State a, State b) {
    return State{better(a.best, b.best), a.any + b.any};
  }
  static POOL_FN State add(State s, PoolToken token, PoolSettings) {
    return State{better(s.best, token.value), 1.0f};
  }
  static POOL_FN PoolOutcome finish(State s, PoolSettings) {
    return PoolOutcome{{s.any > 0.0f ? s.best : 0.0f}, {}, 0};
  }
};

// The last NaN wins, or else the first of the best. The gradient goes to the winner.
template <bool MAX>
struct PoolTokenWinner {
  struct State {
    float value;
    int position;
  };
  typedef State Share;
  static POOL_FN State better(State earlier, State later) {
    const bool beats = MAX ? later.value > earlier.value : later.value < earlier.value;
    const bool replaces = beats || pool_is_nan(later.value) || earlier.position < 0;
    return State{replaces ? later.value : earlier.value,
                 replaces ? later.position : earlier.position};
  }
  static POOL_FN State start() { return State{0.0f, -1}; }
  static POOL_FN State add(State s, PoolToken token, PoolSettings) {
    return better(s, State{token.value, token.position});
  }
  static POOL_FN State merge(State a, State b) {
    return a.position < b.position ? better(a, b) : better(b, a);
  }
  static POOL_FN PoolOutcome finish(State s, PoolSettings) {
    return PoolOutcome{{s.value}, {}, s.position};
  }
  static POOL_FN Share share(PoolOutcome outcome, PoolSettings, int) {
    return Share{outcome.result[0], outcome.tag};
  }
  static POOL_FN float gradient(Share share, PoolToken token) {
    return token.position == share.position ? share.value : 0.0f;
  }
};

// Notes the best value and how many tokens have it. They share the gradient.
template <bool MAX>
struct PoolTokenTies {
  struct State {
    float best, count;
  };
  struct Share {
    float best, gradient;
  };
  static POOL_FN bool ties(float value, float best) { return value == best || pool_is_nan(value); }
  static POOL_FN State start() { return State{MAX ? -INFINITY : INFINITY, 0.0f}; }
  static POOL_FN State merge(State a, State b) {
    const float best = PoolTokenBest<MAX>::better(a.best, b.best);
    return State{best,
                 (ties(a.best, best) ? a.count : 0.0f) + (ties(b.best, best) ? b.count : 0.0f)};
  }
  static POOL_FN State add(State s, PoolToken token, PoolSettings) {
    return merge(s, State{token.value, 1.0f});
  }
  static POOL_FN PoolOutcome finish(State s, PoolSettings) {
    const float best = s.count > 0.0f ? s.best : 0.0f;
    return PoolOutcome{{best}, {best, s.count}, 0};
  }
  static POOL_FN Share share(PoolOutcome outcome, PoolSettings, int) {
    const float count = outcome.note[1] > 1.0f ? outcome.note[1] : 1.0f;
    return Share{outcome.note[0], pool_quick_divide(outcome.result[0], count)};
  }
  static POOL_FN float gradient(Share share, PoolToken token) {
    return ties(token.value, share.best) ? share.gradient : 0.0f;
  }
};
