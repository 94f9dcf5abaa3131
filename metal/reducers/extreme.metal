// Reducers that keep the best cell under an Order, such as PoolGreatest. NaN beats everything.
#pragma once
#include "common/forward.metal"
#include "reducers/orders.metal"

template <typename Order, typename E>
struct PoolExtreme {
  typedef E State;
  typedef E Result;
  static POOL_FN E neutral() { return Order::worst(E()); }
  static POOL_FN E lift(E value, pool_index, bool) { return value; }
  static POOL_FN E finish(PoolExtreme, thread const PoolParams&, PoolPlace, E s) { return s; }
};

// One instruction serves two 16-bit lanes.
template <typename Order, typename E, int N>
POOL_FN pool_vec<E, N> pool_combine(PoolExtreme<Order, E>, pool_vec<E, N> a, pool_vec<E, N> b) {
  return Order::best(a, b);
}

// The two ways to name a window's winner. Either is -1, in its type, if the window is empty.
struct PoolByTap {
  template <typename I>
  static POOL_FN I name(thread const PoolParams&, PoolPlace, I tap) { return tap; }
};

struct PoolByPosition {
  template <typename I>
  static POOL_FN pool_index name(thread const PoolParams& p, PoolPlace window, I tap) {
    const PoolPlace cell = pool_tapped(p, window, tap);
    return pool_position(p, cell.d, cell.h, cell.w);
  }
};

// The best cell and where it is. Values are compared as V.
template <typename Order, typename V, typename I, typename Naming>
struct PoolWinner {
  struct State {
    V value;
    I tap;  // -1 before any cell
  };
  typedef V Result;
  static POOL_FN V neutral() { return Order::worst(V()); }
  template <typename E>
  static POOL_FN State lift(E value, pool_index tap, bool real) {
    return State{V(value), I(real ? tap : -1)};
  }
  static POOL_FN State combine(State earlier, State later) {
    const bool wins = Order::displaces(later.value, earlier.value) | (earlier.tap < 0);
    return State{wins ? later.value : earlier.value, wins ? later.tap : earlier.tap};
  }
  static POOL_FN V finish(PoolWinner, thread const PoolParams&, PoolPlace, State s) { return s.value; }
};

template <typename Order, typename V, typename I, typename Naming, typename State, int N>
POOL_FN pool_vec<State, N> pool_merge(PoolWinner<Order, V, I, Naming>, pool_vec<State, N> a,
                                      pool_vec<State, N> b) {
  typedef PoolWinner<Order, V, I, Naming> R;
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    const State x = pool_get(a, i), y = pool_get(b, i);
    pool_set(a, i, x.tap < y.tap ? R::combine(x, y) : R::combine(y, x));
  }
  return a;
}

template <typename Order, typename V, typename I, typename Naming, typename State>
POOL_FN pool_index pool_tag(PoolWinner<Order, V, I, Naming>, thread const PoolParams& p,
                            PoolPlace window, State s, pool_index corner) {
  return s.tap < 0 ? -1 : Naming::name(p, window, I(s.tap - corner));
}

// PoolWinner for 16-bit floats and fewer than 8191 taps. As a float such a value leaves 13 bits
// free for its tap, so one integer maximum settles both. Taps count down, so that the first of
// equals is greatest; the bits of a NaN are all set and flip them, so that the last NaN is.
template <typename Order, typename E, typename Naming>
struct PoolPackedWinner {
  typedef int State;
  typedef float Result;
  POOL_CONSTANT int taps = 0x1fff;
  POOL_CONSTANT int magnitude = 0x7fffe000;
  static POOL_FN float neutral() { return Order::worst(0.0f); }
  // Turns the bits of a float into an integer of the same order, and back.
  static POOL_FN int ordered(int bits) { return bits ^ ((bits >> 31) & magnitude); }
  template <typename V>
  static POOL_FN int lift(V value, pool_index tap, bool real) {
    const float x = float(E(value));
    return ordered(pool_canonical_bits(Order::beats(1, 0) ? x : -x)) ^ (real ? taps - int(tap) : 0);
  }
  static POOL_FN int combine(int a, int b) { return a > b ? a : b; }
  static POOL_FN float finish(PoolPackedWinner, thread const PoolParams&, PoolPlace, int s) {
    const float x = pool_from_bits(ordered(s & ~taps));
    return Order::beats(1, 0) ? x : 0.0f - x;
  }
};

template <typename Order, typename E, typename Naming>
POOL_FN pool_index pool_tag(PoolPackedWinner<Order, E, Naming>, thread const PoolParams& p,
                            PoolPlace window, int s, pool_index corner) {
  typedef PoolPackedWinner<Order, E, Naming> R;
  const int tap = (s >= R::magnitude ? s : ~s) & R::taps;
  return tap == R::taps ? -1 : Naming::name(p, window, int(tap - corner));
}

// The best value, and how many cells have it.
template <typename Order, typename I>
struct PoolTies {
  struct State {
    float value;
    I count;
  };
  typedef float Result;
  static POOL_FN float neutral() { return Order::worst(0.0f); }
  template <typename E>
  static POOL_FN State lift(E value, pool_index, bool real) {
    return State{float(value), I(real)};
  }
  static POOL_FN State combine(State a, State b) {
    const float best = Order::best(a.value, b.value);
    return State{best, I((a.value == best ? a.count : 0) + (b.value == best ? b.count : 0))};
  }
  static POOL_FN float finish(PoolTies, thread const PoolParams&, PoolPlace, State s) { return s.value; }
};

template <typename Order, typename I, typename State>
POOL_FN I pool_tag(PoolTies<Order, I>, thread const PoolParams&, PoolPlace, State s, pool_index) {
  return s.count;
}
