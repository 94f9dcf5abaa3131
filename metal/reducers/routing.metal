// Backward reducers that hand each window's value to the cells that its key picks out.
#pragma once
#include "common/backward.metal"

// The key is the winner's tap or, if BY_POSITION, its position in the plane.
template <typename Key, bool BY_POSITION>
POOL_FN bool pool_is_named(Key key, PoolCell cell) {
  return key == Key(BY_POSITION ? cell.position : cell.tap);
}

template <typename Key, bool BY_POSITION>
struct PoolToWinner {
  struct Share {
    float gradient;
    Key key;
  };
  typedef float Result;
  POOL_CONSTANT bool uniform = false;
  POOL_CONSTANT bool by_position = BY_POSITION;
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN Key no_key() { return Key(-1); }
  template <typename E>
  static POOL_FN Share share(PoolToWinner, thread const PoolParams&, PoolPlace, E value, Key key) {
    return Share{float(value), key};
  }
  template <typename Twin>
  static POOL_FN float receive(float total, Share share, PoolCell cell, Twin) {
    const float more = total + share.gradient;
    return pool_is_named<Key, BY_POSITION>(share.key, cell) ? more : total;
  }
  template <typename Twin>
  static POOL_FN float finish(float total, Twin) { return total; }
};

// The key is the window's best value, the twin is the pool's input, and the source is already
// divided among the ties.
template <typename E>
struct PoolToTies {
  struct Share {
    float gradient, best;
  };
  typedef float Result;
  POOL_CONSTANT bool uniform = false;
  static POOL_FN float neutral() { return 0.0f; }
  static POOL_FN E no_key() { return E(0.0f); }
  static POOL_FN Share share(PoolToTies, thread const PoolParams&, PoolPlace, float value, E best) {
    return Share{value, float(best)};
  }
  // A NaN spoils the gradient of its whole window, as it does in mlx.nn.
  static POOL_FN float receive(float total, Share share, PoolCell, E cell) {
    const float more = total + share.gradient;
    return pool_is_nan(share.best) ? share.best : share.best == float(cell) ? more : total;
  }
  static POOL_FN float finish(float total, E) { return total; }
};
