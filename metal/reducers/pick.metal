// The cell of the full array at each index, or zero if the index is out of range.
#pragma once
#include "reducers/unpool.metal"

template <typename E, bool WHOLE>
struct PoolPick {
  const device E* full;
  template <typename Key>
  static POOL_FN E at(PoolPick self, thread const PoolParams& p, PoolPlace cell, Key index) {
    E value = E(0.0f);
    if (PoolIndexing<WHOLE>::valid(p, index)) value = self.full[PoolIndexing<WHOLE>::offset(p, cell, index)];
    return value;
  }
};
