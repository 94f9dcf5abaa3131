// Boxes over a pyramid of feature maps, and the bins that a box is cut into.
//
// A box is five floats: its image, left, top, right and bottom. A single map is a pyramid of one.
#pragma once
#include "dialect_math.metal"
#include "reducers/orders.metal"
#include "transforms/identity.metal"

enum { POOL_MOST_LEVELS = 8 };

struct PoolLevel {
  int height, width, scale_bits;
  int least_area_bits;  // of the boxes that this level, or a coarser one, takes
};

struct PoolRegionParams {
  PoolLevel level[POOL_MOST_LEVELS];
  int images, channels, boxes;
  int wanted, words;  // going backward: the level, and the words in a line of marks
  PoolDivisor by_vectors, by_tiles_h, by_tiles_w, by_lines;
};

// A box along one axis of its map.
struct PoolSide {
  float start, bin;
  int bins, size;
  int count;  // the samples in a bin or, if the box is rounded to cells, those in the box
};

struct PoolRegion {
  bool valid;
  int image, level;
  PoolSide h, w;
};

// Floats stop numbering cells here. NaN fails the test too.
POOL_FN bool pool_is_near(float corner) { return pool_abs(corner) <= 16777216.0f; }

template <typename K>
POOL_FN PoolRegion pool_region(thread const PoolRegionParams& p, const device float* boxes,
                               pool_index number) {
  const device float* box = boxes + 5 * number;
  const float area = (box[3] - box[1]) * (box[4] - box[2]);
  PoolRegion region = {};
  PoolLevel level = p.level[0];
  POOL_UNROLL
  for (int i = 1; i < K::levels; i++) {
    if (area >= pool_from_bits(p.level[i].least_area_bits)) region.level = i, level = p.level[i];
  }
  const float scale = pool_from_bits(level.scale_bits);
  const float left = box[1] * scale, top = box[2] * scale, right = box[3] * scale,
              bottom = box[4] * scale;
  region.valid = box[0] >= 0.0f && box[0] < float(p.images) && pool_is_near(left) &&
                 pool_is_near(top) && pool_is_near(right) && pool_is_near(bottom) &&
                 (K::levels == 1 || area >= 0.0f);
  if (!region.valid) return region;
  region.image = pool_lesser(int(box[0]), p.images - 1);
  region.h = K::Rule::Sampling::side(top, bottom, K::bins_h, level.height);
  region.w = K::Rule::Sampling::side(left, right, K::bins_w, level.width);
  return region;
}

POOL_FN float pool_between(float x, float low, float high) {
  return x > low ? pool_lesser(x, high) : low;
}

// The bins that may read some of a range of cells. Rounding can only widen the answer.
POOL_FN PoolRange pool_bins_near(PoolSide side, int first, int count) {
  const float bin = pool_abs(side.bin), extent = bin * float(side.bins);
  const float margin = 1.01f + 1e-6f * (pool_abs(side.start) + extent);
  const float from = float(first) - margin - side.start,
              to = float(first + count - 1) + margin - side.start;
  const float low = side.bin < 0.0f ? -to : from, high = side.bin < 0.0f ? -from : to;
  if (high < 0.0f || low > extent) return PoolRange{0, 0};
  const float per_cell = pool_quick_divide(1.0f, bin > 1e-20f ? bin : 1e-20f),
              last = float(side.bins - 1);
  return PoolRange{int(pool_between(low * per_cell, 0.0f, last)),
                   int(pool_between(high * per_cell, 0.0f, last)) + 1};
}

// Some channels of one image or, going backward, of one box's cotangents.
template <typename K>
struct PoolImage {
  const device typename K::Source* cells;
  pool_index row_step;
  int column_step;
  typename K::Load load;
  PoolSite site;
};

template <int N, typename K>
POOL_FN pool_vec<float, N> pool_cell(PoolImage<K> image, int row, int column, pool_index offset) {
  image.site.at = pool_moved(image.site.at, 0, row, column);
  return pool_convert(K::Load::apply(image.load, image.site, pool_load<N>(image.cells + offset)),
                      0.0f);
}

template <int N, typename K>
POOL_FN pool_vec<float, N> pool_cell(PoolImage<K> image, int row, int column) {
  return pool_cell<N>(image, row, column,
                      row * image.row_step + pool_index(column) * image.column_step);
}

// What a rule makes of N channels of a bin. Tags name the winner of a maximum.
template <int N>
struct PoolBin {
  pool_vec<float, N> values;
  pool_vec<int, N> tags[2];
};

template <int N>
POOL_FN void pool_offer(thread PoolBin<N>& bin, int lane, float value, int tag, int second_tag) {
  const bool wins = PoolGreatest::displaces(value, pool_get(bin.values, lane));
  if (!wins && pool_get(bin.tags[0], lane) >= 0) return;
  pool_set(bin.values, lane, value);
  pool_set(bin.tags[0], lane, tag);
  pool_set(bin.tags[1], lane, second_tag);
}

// The gradients of N channels of a few neighbouring cells.
template <int ROWS, int COLUMNS, int N>
struct PoolPatch {
  int top, left;
  float cell[ROWS][COLUMNS][N];
};

// The cotangents and tags of some channels of one box, channels last.
template <typename K>
struct PoolBins {
  PoolImage<K> cotangents;
  const device int* tags;
  pool_index first, tag_plane;
};

template <int TAGS, int N, typename K>
POOL_FN PoolBin<N> pool_bin(PoolBins<K> bins, int row, int column) {
  const pool_index offset =
      bins.first + pool_index(row * K::bins_w + column) * bins.cotangents.column_step;
  PoolBin<N> bin = {};
  bin.values = pool_cell<N>(bins.cotangents, row, column, offset);
  POOL_UNROLL
  for (int i = 0; i < TAGS; i++)
    bin.tags[i] = pool_load<N>(bins.tags + (i * bins.tag_plane + offset));
  return bin;
}
