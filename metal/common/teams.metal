// Merges the states of a team: the threads that share one window, run or item.
#pragma once
#include "common/reducer.metal"
#include "common/threads.metal"

// The launcher defines this for a GPU that lacks shuffles, whose threads then each count as a group.
#ifdef POOL_NO_SHUFFLES
POOL_CONSTANT int pool_simd_width = 1;
#else
POOL_CONSTANT int pool_simd_width = 32;
#endif

// pool_shuffle_word for a value of any type.
template <typename T>
POOL_FN T pool_shuffle_down(T value, int delta) {
  constexpr int WORDS = (sizeof(T) + 3) / 4;
  union {
    uint words[WORDS];
    T value;
  } both = {};
  both.value = value;
  POOL_UNROLL
  for (int i = 0; i < WORDS; i++) both.words[i] = pool_shuffle_word(both.words[i], delta);
  return both.value;
}

// A thread's index is (item, lane in the team, adjacent item), the last running fastest: adjacent
// items are neighbouring channels, so their loads coalesce.
struct PoolTeamMember {
  int item, lane;
};

template <typename Params>
POOL_FN PoolTeamMember pool_team_member(thread const Params& p, PoolThread t) {
  int rest = t.index;
  const int adjacent = pool_take_digit(rest, p.by_adjacent), lane = pool_take_digit(rest, p.by_team);
  return PoolTeamMember{rest * p.by_adjacent.value + adjacent, lane};
}

// A thread whose lane is past the team's size neither gives nor takes.
struct PoolTeam {
  int lane, size;
  int apart;      // slots of threadgroup memory, and threads, from one lane to the next
  bool shuffles;  // whether no team that fits a SIMD group straddles two
};

// Halves the team until its first lane holds the total. Every thread of the group must call this.
//
// A total moves in pieces of WIDTH, `pitch` apart from the thread's `own` slot. If FRUGAL, only the
// first half of a team has slots, which costs a second barrier.
template <bool FRUGAL, typename R, typename E, int WIDTH, int N>
POOL_FN pool_vec<E, N> pool_merge_team(R reducer, PoolTeam team, threadgroup pool_vec<E, WIDTH>* own,
                                       int pitch, pool_vec<E, N> total) {
  for (int lanes = team.size; lanes > 1;) {
    const int kept = (lanes + 1) / 2, away = kept * team.apart;
    const bool gives = team.lane >= kept && team.lane < lanes, takes = team.lane + kept < lanes;
    const bool shuffles =
        pool_simd_width > 1 && team.shuffles && lanes * team.apart <= pool_simd_width;
    pool_vec<E, N> other = total;
    if (shuffles) {
      other = pool_shuffle_down(total, away);
    } else {
      POOL_UNROLL
      for (int i = 0; i < N / WIDTH; i++) {
        if (gives) own[i * pitch - (FRUGAL ? away : 0)] = pool_part<WIDTH>(total, i * WIDTH);
      }
      pool_barrier();
      POOL_UNROLL
      for (int i = 0; i < N / WIDTH; i++) {
        if (takes)
          pool_set_part(other, i * WIDTH, pool_vec<E, WIDTH>(own[i * pitch + (FRUGAL ? 0 : away)]));
      }
    }
    if (takes) total = pool_merge(reducer, total, other);
    if (FRUGAL) pool_barrier();
    lanes = kept;
  }
  return total;
}
