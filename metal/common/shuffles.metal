// Passes values between the threads of a SIMD group, with no memory and no barrier.
#pragma once
#include "dialect.metal"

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
