// What kernels that count need from a GPU, in Metal. cuda_fallback/dialect_counting.cuh defines the
// same names. Atomics are of integers only, whose order changes no total.
#pragma once
#include "dialect.metal"

// Returns the word as it was.
POOL_FN uint pool_atomic_add(threadgroup uint* word, uint value) {
  return metal::atomic_fetch_add_explicit((threadgroup metal::atomic_uint*)word, value,
                                          metal::memory_order_relaxed);
}

POOL_FN void pool_atomic_max(threadgroup uint* word, uint value) {
  metal::atomic_fetch_max_explicit((threadgroup metal::atomic_uint*)word, value,
                                   metal::memory_order_relaxed);
}

POOL_FN int pool_count_bits(uint word) { return int(metal::popcount(word)); }

// All 32 threads of a SIMD group must call these two together. A ballot has a bit for each.
POOL_FN uint pool_ballot(bool vote) {
  return uint(metal::simd_vote::vote_t(metal::simd_ballot(vote)));
}

POOL_FN uint pool_word_of_lane(uint word, int lane) {
  return metal::simd_shuffle(word, ushort(lane));
}
