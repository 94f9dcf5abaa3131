// The average or the maximum of interpolated samples in a bin.
//
// A sample up to one cell outside the map moves to its edge, and one further out is zero. RATIO is
// the number of samples along a bin's side, or 0 for as many as it has cells.
#pragma once
#include "geometry/regions.metal"

// A sample's two cells along one axis, and the weight of the second.
struct PoolSample {
  bool inside;
  int cell[2];
  float position, part;
};

template <int RATIO, bool ALIGNED>
struct PoolSampling {
  static POOL_FN PoolSide side(float low, float high, int bins, int size) {
    const float start = ALIGNED ? low - 0.5f : low, extent = (ALIGNED ? high - 0.5f : high) - start;
    const float bin = (ALIGNED || extent > 1.0f ? extent : 1.0f) / float(bins);
    const int count = RATIO ? RATIO : bin > 0.0f ? int(pool_ceil(bin)) : 0;
    return PoolSide{start, bin, bins, size, count};
  }

  static POOL_FN float step(PoolSide side) { return side.bin / float(count(side)); }
  static POOL_FN int count(PoolSide side) { return RATIO ? RATIO : side.count; }

  // The samples of a bin that may read some of a range of cells. A box may dwarf the map.
  static POOL_FN PoolRange near(PoolSide side, int bin, int first, int cells) {
    if (RATIO || side.count < 4) return PoolRange{0, count(side)};
    const float start = side.start + float(bin) * side.bin, most = float(side.count);
    const float margin = 2.0f + 1e-6f * (pool_abs(side.start) + side.bin * float(side.bins));
    const float low = (float(first) - margin - start) / step(side);
    const float high = (float(first + cells) + margin - start) / step(side);
    return PoolRange{int(pool_between(low, 0.0f, most)), int(pool_between(high, 0.0f, most))};
  }

  static POOL_FN PoolSample sample(PoolSide side, int bin, int number) {
    const float place = side.start + float(bin) * side.bin + (float(number) + 0.5f) * step(side);
    const float position = pool_between(place, 0.0f, float(side.size - 1)),
                low = pool_floor(position);
    return PoolSample{place >= -1.0f && place <= float(side.size),
                      {int(low), pool_lesser(int(low) + 1, side.size - 1)},
                      position,
                      position - low};
  }

  static POOL_FN float weight(PoolSample sample, int corner) {
    return corner ? sample.part : 1.0f - sample.part;
  }

  static POOL_FN float weight_of(PoolSample sample, int cell) {
    return pool_between(float(sample.inside) - pool_abs(sample.position - float(cell)), 0.0f, 1.0f);
  }

  template <int N, typename K>
  static POOL_FN pool_vec<float, N> interpolate(PoolImage<K> image, PoolSample y, PoolSample x) {
    pool_vec<float, N> total = pool_splat<N>(0.0f);
    POOL_UNROLL
    for (int i = 0; i < 4; i++) {
      const pool_vec<float, N> cell = pool_cell<N>(image, y.cell[i / 2], x.cell[i % 2]);
      const float both = weight(y, i / 2) * weight(x, i % 2);
      POOL_UNROLL
      for (int c = 0; c < N; c++) pool_set(total, c, pool_get(total, c) + both * pool_get(cell, c));
    }
    return total;
  }
};

template <int RATIO, bool ALIGNED>
struct PoolAlignedAverage {
  typedef PoolSampling<RATIO, ALIGNED> Sampling;
  static POOL_FN float share(PoolRegion region) {
    const float samples = float(Sampling::count(region.h)) * float(Sampling::count(region.w));
    return samples > 1.0f ? 1.0f / samples : 1.0f;
  }

  template <int N, typename K>
  static POOL_FN void pool(thread PoolBin<N>& bin, PoolImage<K> image, PoolRegion region, int row,
                           int column) {
    const PoolRange down = Sampling::near(region.h, row, 0, region.h.size);
    const PoolRange across = Sampling::near(region.w, column, 0, region.w.size);
    for (int i = down.begin; i < down.end; i++) {
      const PoolSample y = Sampling::sample(region.h, row, i);
      for (int j = across.begin; j < across.end; j++) {
        const PoolSample x = Sampling::sample(region.w, column, j);
        const pool_vec<float, N> value = Sampling::template interpolate<N>(image, y, x);
        POOL_UNROLL
        for (int c = 0; c < N; c++) {
          const float sum = pool_get(bin.values, c) + share(region) * pool_get(value, c);
          pool_set(bin.values, c, y.inside && x.inside ? sum : pool_get(bin.values, c));
        }
      }
    }
  }

  // What each of CELLS cells weighs in all the samples of a bin, along one axis.
  template <int CELLS>
  static POOL_FN pool_vec<float, CELLS> weights(PoolSide side, int bin, int first) {
    pool_vec<float, CELLS> totals = pool_splat<CELLS>(0.0f);
    const PoolRange samples = Sampling::near(side, bin, first, CELLS);
    for (int number = samples.begin; number < samples.end; number++) {
      const PoolSample sample = Sampling::sample(side, bin, number);
      POOL_UNROLL
      for (int i = 0; i < CELLS; i++) {
        pool_set(totals, i, pool_get(totals, i) + Sampling::weight_of(sample, first + i));
      }
    }
    return totals;
  }

  // The weights are separable, so a column of bins is first added up for each row of the patch.
  template <int ROWS, int COLUMNS, int N, typename K>
  static POOL_FN void collect(thread PoolPatch<ROWS, COLUMNS, N>& patch, PoolBins<K> bins,
                              PoolRegion region, PoolRange rows, PoolRange columns) {
    POOL_ROLLED
    for (int column = columns.begin; column < columns.end; column++) {
      float lines[ROWS][N] = {};
      POOL_ROLLED
      for (int row = rows.begin; row < rows.end; row++) {
        const pool_vec<float, N> cotangents = pool_bin<0, N>(bins, row, column).values;
        const pool_vec<float, ROWS> down = weights<ROWS>(region.h, row, patch.top);
        POOL_UNROLL
        for (int i = 0; i < ROWS * N; i++) {
          const float weight = pool_get(down, i / N);
          if (weight != 0.0f) lines[i / N][i % N] += weight * pool_get(cotangents, i % N);
        }
      }
      const pool_vec<float, COLUMNS> across = weights<COLUMNS>(region.w, column, patch.left);
      POOL_UNROLL
      for (int x = 0; x < COLUMNS; x++) {
        const float weight = pool_get(across, x) * share(region);
        if (weight == 0.0f) continue;
        POOL_UNROLL
        for (int i = 0; i < ROWS * N; i++)
          patch.cell[i / N][x][i % N] += weight * lines[i / N][i % N];
      }
    }
  }
};

// With CORNERS, the candidates are not samples but the weighted cells around them, as in
// onnxruntime. The tags number the winning candidate along each axis, or are -1 if a zero won.
template <int RATIO, bool ALIGNED, bool CORNERS>
struct PoolAlignedMax {
  typedef PoolSampling<RATIO, ALIGNED> Sampling;
  POOL_CONSTANT int each = CORNERS ? 2 : 1;
  static POOL_FN bool all_inside(PoolSide side, int bin) {
    return Sampling::sample(side, bin, 0).inside &&
           Sampling::sample(side, bin, side.count - 1).inside;
  }

  static POOL_FN int corner_cell(PoolSample sample, int tag) {
    return tag % 2 ? sample.cell[1] : sample.cell[0];
  }

  template <int N, typename K>
  static POOL_FN void pool(thread PoolBin<N>& bin, PoolImage<K> image, PoolRegion region, int row,
                           int column) {
    if (region.h.count == 0 || region.w.count == 0) return;
    const PoolRange down = Sampling::near(region.h, row, 0, region.h.size);
    const PoolRange across = Sampling::near(region.w, column, 0, region.w.size);
    POOL_ROLLED
    for (int i = each * down.begin; i < each * down.end; i++) {
      const PoolSample y = Sampling::sample(region.h, row, i / each);
      POOL_ROLLED
      for (int j = each * across.begin; y.inside && j < each * across.end; j++) {
        const PoolSample x = Sampling::sample(region.w, column, j / each);
        if (!x.inside) continue;
        const float weight =
            CORNERS ? Sampling::weight(y, i % 2) * Sampling::weight(x, j % 2) : 1.0f;
        const pool_vec<float, N> values =
            CORNERS ? pool_cell<N>(image, corner_cell(y, i), corner_cell(x, j))
                    : Sampling::template interpolate<N>(image, y, x);
        POOL_UNROLL
        for (int c = 0; c < N; c++) pool_offer(bin, c, weight * pool_get(values, c), i, j);
      }
    }
    if (all_inside(region.h, row) && all_inside(region.w, column)) return;
    POOL_UNROLL
    for (int c = 0; c < N; c++) pool_offer(bin, c, 0.0f, -1, -1);
  }

  static POOL_FN float weight_of(PoolSide side, int bin, int tag, int cell) {
    const PoolSample sample = Sampling::sample(side, bin, tag / each);
    if (!CORNERS) return Sampling::weight_of(sample, cell);
    return corner_cell(sample, tag) == cell ? Sampling::weight(sample, tag % 2) : 0.0f;
  }

  template <int ROWS, int COLUMNS, int N, typename K>
  static POOL_FN void collect(thread PoolPatch<ROWS, COLUMNS, N>& patch, PoolBins<K> bins,
                              PoolRegion region, PoolRange rows, PoolRange columns) {
    POOL_ROLLED
    for (int row = rows.begin; row < rows.end; row++) {
      POOL_ROLLED
      for (int column = columns.begin; column < columns.end; column++) {
        const PoolBin<N> bin = pool_bin<2, N>(bins, row, column);
        POOL_UNROLL
        for (int c = 0; c < N; c++) {
          if (pool_get(bin.tags[0], c) < 0) continue;
          POOL_UNROLL
          for (int i = 0; i < ROWS * COLUMNS; i++) {
            const int y = i / COLUMNS, x = i % COLUMNS;
            const float weight =
                weight_of(region.h, row, pool_get(bin.tags[0], c), patch.top + y) *
                weight_of(region.w, column, pool_get(bin.tags[1], c), patch.left + x);
            if (weight != 0.0f) patch.cell[y][x][c] += weight * pool_get(bin.values, c);
          }
        }
      }
    }
  }
};
