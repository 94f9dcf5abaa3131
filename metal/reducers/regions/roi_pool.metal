// The largest cell of a bin, in a box whose corners are rounded to cells. The tag is the winner's
// position in its plane, or -1 if the bin is empty.
#pragma once
#include "geometry/regions.metal"

struct PoolRoundedMax {
  typedef PoolRoundedMax Sampling;

  // Halves go away from zero.
  static POOL_FN int rounded(float corner) {
    const float size = pool_abs(corner), whole = pool_floor(size);
    const int cells = int(whole) + int(size - whole >= 0.5f);
    return corner < 0.0f ? -cells : cells;
  }

  static POOL_FN PoolSide side(float low, float high, int bins, int size) {
    const int first = rounded(low), last = rounded(high),
              count = last > first ? last - first + 1 : 1;
    return PoolSide{float(first), float(count) / float(bins), bins, size, count};
  }

  // Edges are exact integers, rounded outwards, and split so that no product overflows.
  static POOL_FN PoolRange cells(PoolSide side, int bin) {
    const int whole = side.count / side.bins, rest = side.count % side.bins;
    const int begin = int(side.start) + bin * whole, end = begin + whole;
    return PoolRange{
        pool_clamp(begin + bin * rest / side.bins, 0, side.size),
        pool_clamp(end + ((bin + 1) * rest + side.bins - 1) / side.bins, 0, side.size)};
  }

  template <int N, typename K>
  static POOL_FN void pool(thread PoolBin<N>& bin, PoolImage<K> image, PoolRegion region, int row,
                           int column) {
    const PoolRange down = cells(region.h, row), across = cells(region.w, column);
    for (int y = down.begin; y < down.end; y++) {
      for (int x = across.begin; x < across.end; x++) {
        const pool_vec<float, N> values = pool_cell<N>(image, y, x);
        POOL_UNROLL
        for (int c = 0; c < N; c++)
          pool_offer(bin, c, pool_get(values, c), y * region.w.size + x, 0);
      }
    }
  }

  template <int ROWS, int COLUMNS, int N, typename K>
  static POOL_FN void collect(thread PoolPatch<ROWS, COLUMNS, N>& patch, PoolBins<K> bins,
                              PoolRegion region, PoolRange rows, PoolRange columns) {
    POOL_ROLLED
    for (int row = rows.begin; row < rows.end; row++) {
      const PoolRange down = cells(region.h, row);
      if (down.end <= patch.top || down.begin >= patch.top + ROWS) continue;
      POOL_ROLLED
      for (int column = columns.begin; column < columns.end; column++) {
        const PoolRange across = cells(region.w, column);
        if (across.end <= patch.left || across.begin >= patch.left + COLUMNS) continue;
        const PoolBin<N> bin = pool_bin<1, N>(bins, row, column);
        POOL_UNROLL
        for (int i = 0; i < ROWS * COLUMNS; i++) {
          const int y = patch.top + i / COLUMNS, x = patch.left + i % COLUMNS;
          if (y < down.begin || y >= down.end || x < across.begin || x >= across.end) continue;
          POOL_UNROLL
          for (int c = 0; c < N; c++) {
            const bool won = pool_get(bin.tags[0], c) == y * region.w.size + x;
            patch.cell[i / COLUMNS][i % COLUMNS][c] += won ? pool_get(bin.values, c) : 0.0f;
          }
        }
      }
    }
  }
};
