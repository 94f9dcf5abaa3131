// The grid of an affine map: each channel is one coordinate of a cell's image.
#pragma once
#include "geometry/windows.metal"

template <typename E, int RANK, bool ALIGNED>
struct PoolAffine {
  const device E* theta;

  // From -1 to 1. A single cell lies at 0.
  static POOL_FN float centre(int cell, int cells) {
    return float(2 * cell + 1 - cells) / float(cells - int(ALIGNED && cells > 1));
  }

  static POOL_FN E at(PoolAffine self, thread const PoolParams& p, PoolPlace cell, int) {
    const device E* row = self.theta + (cell.sample * RANK + cell.channel) * (RANK + 1);
    float sum = float(row[RANK]) + float(row[0]) * centre(cell.w, p.w.out);
    sum += float(row[1]) * centre(cell.h, p.h.out);
    return E(RANK == 3 ? sum + float(row[2]) * centre(cell.d, p.d.out) : sum);
  }
};
