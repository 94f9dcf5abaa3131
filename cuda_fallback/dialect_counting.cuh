// The names that metal/dialect_counting.metal defines, for NVRTC.
#pragma once
#include "dialect.metal"

POOL_FN uint pool_atomic_add(uint* word, uint value) { return atomicAdd(word, value); }
POOL_FN void pool_atomic_max(uint* word, uint value) { atomicMax(word, value); }
POOL_FN int pool_count_bits(uint word) { return __popc(word); }
POOL_FN uint pool_ballot(bool vote) { return __ballot_sync(0xffffffff, vote); }
POOL_FN uint pool_word_of_lane(uint word, int lane) { return __shfl_sync(0xffffffff, word, lane); }
