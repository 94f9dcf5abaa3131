// Sums of squared distances from a mean. Unlike sums of squares, they lose nothing when the mean is
// far from zero.
#pragma once
#include "common/reducer.metal"

struct PoolSpread {
  float squares, mean, mass;
};

// What is joined to a spread. The three forms differ only in the order in which they round.
enum { POOL_WEIGHED_CELLS, POOL_ONE_CELL, POOL_COUNTED_CELLS };

// The update of Welford, and of Chan, Golub and LeVeque. `part` is the share of `b` in the mass.
template <int FORM>
POOL_FN PoolSpread pool_join(PoolSpread a, PoolSpread b, float part) {
  const float distance = b.mean - a.mean, mean = a.mean + distance * part;
  const float rest = FORM == POOL_ONE_CELL        ? b.mean - mean
                     : FORM == POOL_WEIGHED_CELLS ? distance * (a.mass * part)
                                                  : distance * part * a.mass;
  const float squares = FORM == POOL_COUNTED_CELLS ? a.squares + (b.squares + rest * distance)
                                                   : a.squares + distance * rest;
  return PoolSpread{squares, mean, a.mass + b.mass};
}

// For cells that all weigh 1, and as many in every lane, so that the lanes share each division.
struct PoolDeviation {
  typedef PoolSpread State;
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN State lift(float value, int, bool real) { return State{0.0f, value, float(real)}; }
};

template <int FORM, int N>
POOL_FN pool_vec<PoolSpread, N> pool_join_lanes(pool_vec<PoolSpread, N> a,
                                                pool_vec<PoolSpread, N> b) {
  const float mine = a.lane[0].mass, theirs = b.lane[0].mass;
  const float part = FORM == POOL_ONE_CELL ? pool_quick_divide(1.0f, mine + 1.0f)
                     : theirs > 0.0f       ? theirs / (mine + theirs)
                                           : 0.0f;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    a.lane[i].mass = mine, b.lane[i].mass = theirs;
    a.lane[i] = pool_join<FORM>(a.lane[i], b.lane[i], part);
  }
  return a;
}

template <int N>
POOL_FN pool_vec<PoolSpread, N> pool_combine(PoolDeviation, pool_vec<PoolSpread, N> a,
                                             pool_vec<PoolSpread, N> b) {
  return pool_join_lanes<POOL_COUNTED_CELLS>(a, b);
}

template <int N>
POOL_FN pool_vec<PoolSpread, N> pool_include(PoolDeviation, pool_vec<PoolSpread, N> s,
                                             pool_vec<PoolSpread, N> cells) {
  return pool_join_lanes<POOL_ONE_CELL>(s, cells);
}
