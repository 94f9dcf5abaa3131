// Reads a slice where it lies in its array.
#pragma once
#include "common/threads.metal"

// Along one axis: the cells before the slice's first, from each to the next, and after its last.
struct PoolCut {
  int before, step, after;
};

// Appends an axis to an offset, as `outer * size + at` does for an array that is whole.
POOL_FN pool_index pool_cut_offset(PoolCut cut, pool_index outer, int size, int at) {
  return outer * (cut.before + (size - 1) * cut.step + 1 + cut.after) + cut.before + at * cut.step;
}
