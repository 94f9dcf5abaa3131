// Bilinear resizing: each output blends four cells.
#pragma once
#include "geometry/windows.metal"

template <typename E>
struct PoolBilinear {
  const device E* source;
  // An entry for each output row and then for each output column: the two cells that it reads
  // along that axis, and the bits of their weights.
  const device int* table;

  static POOL_FN float blend(const device int* entry, float first, float second) {
    return first * pool_from_bits(entry[2]) + second * pool_from_bits(entry[3]);
  }

  static POOL_FN E at(PoolBilinear self, thread const PoolParams& p, PoolPlace cell, int) {
    const device int* row = self.table + 4 * cell.h;
    const device int* column = self.table + 4 * (p.h.out + cell.w);
    float across[2];
    POOL_UNROLL
    for (int i = 0; i < 2; i++) {
      const pool_index left = pool_source_offset(p, pool_moved(cell, 0, row[i], column[0]));
      const pool_index right = pool_source_offset(p, pool_moved(cell, 0, row[i], column[1]));
      across[i] = blend(column, float(self.source[left]), float(self.source[right]));
    }
    return E(blend(row, across[0], across[1]));
  }
};
