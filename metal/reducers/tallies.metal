// What a sweep can keep of the values that it passes. A tally is `words` adjacent float vectors.
#pragma once
#include "common/vectors.metal"

template <int N>
using PoolWord = pool_vec<float, N>;

struct PoolSumTally {
  template <int N>
  static POOL_FN void start(thread PoolWord<N>* sum) { *sum = pool_splat<N>(0.0f); }
  template <int N>
  static POOL_FN void add(thread PoolWord<N>* sum, PoolWord<N> x) {
    POOL_UNROLL
    for (int i = 0; i < N; i++) sum->lane[i] += x.lane[i];
  }
  template <int N>
  static POOL_FN void merge(thread PoolWord<N>* sum, thread const PoolWord<N>* other) {
    add(sum, *other);
  }
};

template <bool MAX>
struct PoolExtremeTally {
  template <int N>
  static POOL_FN void start(thread PoolWord<N>* best) {
    *best = pool_splat<N>(MAX ? -INFINITY : INFINITY);
  }
  template <int N>
  static POOL_FN void add(thread PoolWord<N>* best, PoolWord<N> x) {
    *best = MAX ? pool_max(*best, x) : pool_min(*best, x);
  }
  template <int N>
  static POOL_FN void merge(thread PoolWord<N>* best, thread const PoolWord<N>* other) {
    add(best, *other);
  }
};

// The sum of squared distances from the mean, by the updates of Welford and of Chan, Golub and
// LeVeque. Unlike a sum of squares, it loses nothing when the mean is far from zero.
struct PoolDeviationTally {
  enum { SQUARES, MEAN, COUNT };
  template <int N>
  static POOL_FN void start(thread PoolWord<N>* s) {
    s[SQUARES] = s[MEAN] = s[COUNT] = pool_splat<N>(0.0f);
  }
  template <int N>
  static POOL_FN void add(thread PoolWord<N>* s, PoolWord<N> x) {
    const float count = s[COUNT].lane[0] + 1.0f, share = pool_quick_divide(1.0f, count);
    POOL_UNROLL
    for (int i = 0; i < N; i++) {
      const float distance = x.lane[i] - s[MEAN].lane[i];
      s[MEAN].lane[i] += distance * share;
      s[SQUARES].lane[i] += distance * (x.lane[i] - s[MEAN].lane[i]);
    }
    s[COUNT] = pool_splat<N>(count);
  }
  template <int N>
  static POOL_FN void merge(thread PoolWord<N>* s, thread const PoolWord<N>* other) {
    const float mine = s[COUNT].lane[0], theirs = other[COUNT].lane[0];
    const float share = theirs > 0.0f ? theirs / (mine + theirs) : 0.0f;
    POOL_UNROLL
    for (int i = 0; i < N; i++) {
      const float distance = other[MEAN].lane[i] - s[MEAN].lane[i];
      s[MEAN].lane[i] += distance * share;
      s[SQUARES].lane[i] += other[SQUARES].lane[i] + distance * share * mine * distance;
    }
    s[COUNT] = pool_splat<N>(mine + theirs);
  }
};
