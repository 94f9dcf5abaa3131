// The ends of each type's range, in the type of the argument.
#pragma once
#include "dialect.metal"

template <typename E>
POOL_FN E pool_highest(E) {
  return E(-1) < E(0) ? E(uint64_t(-1) >> (65 - 8 * sizeof(E))) : E(-1);
}

template <typename E>
POOL_FN E pool_lowest(E like) {
  return E(~pool_highest(like));
}

POOL_FN float pool_highest(float) { return INFINITY; }
POOL_FN float16_t pool_highest(float16_t) { return float16_t(INFINITY); }
POOL_FN bfloat16_t pool_highest(bfloat16_t) { return bfloat16_t(INFINITY); }
POOL_FN float pool_lowest(float) { return -INFINITY; }
POOL_FN float16_t pool_lowest(float16_t) { return float16_t(-INFINITY); }
POOL_FN bfloat16_t pool_lowest(bfloat16_t) { return bfloat16_t(-INFINITY); }
