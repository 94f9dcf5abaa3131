// Pools the bins of boxes with K::Rule, and gathers their gradient without atomics.
//
//   static PoolSide Sampling::side(float low, float high, int bins, int size);
//   static void pool(thread PoolBin&, PoolImage, PoolRegion, int row, int column);
//   static void collect(thread PoolPatch&, PoolBins, PoolRegion, PoolRange rows, PoolRange
//   columns);
//
// Going backward, a thread owns a patch of a map. A first launch marks, one bit a box, which boxes
// reach each row of patches and each column of them. The thread then visits, in order, the boxes
// that are marked in both its row and its column.
#pragma once
#include "geometry/regions.metal"

template <typename K>
struct PoolRegionBuffers {
  const device typename K::Source* maps[POOL_MOST_LEVELS];
  const device float* boxes;
  const device typename K::Source* source;  // going backward: the cotangents
  const device int* key;
  const device uint* marks;
  device typename K::Target* target;
  device int* tags;
  device uint* marking;
  typename K::Load load;
  typename K::Store store;
};

// In a batch of images, or of boxes. Channels first, each plane is a sample.
template <typename K>
POOL_FN PoolSite pool_plane_site(thread const PoolRegionParams& p, PoolPlace at, int height,
                                 int width) {
  if (K::channels_last) return PoolSite{at, 1, height, width, p.channels};
  return PoolSite{{at.sample * p.channels + at.channel, 0, at.h, at.w, 0}, 1, height, width, 1};
}

template <int N, typename K>
POOL_FN void pool_store_bin(thread const PoolRegionParams& p, PoolRegionBuffers<K> b,
                            PoolImage<K> image, PoolRegion region, PoolPlace bin,
                            pool_index offset) {
  image.site = pool_plane_site<K>(p, PoolPlace{region.image, 0, 0, 0, bin.channel}, region.h.size,
                                  region.w.size);
  PoolBin<N> pooled = {pool_splat<N>(0.0f), {pool_splat<N>(-1), pool_splat<N>(-1)}};
  if (region.valid) K::Rule::pool(pooled, image, region, bin.h, bin.w);
  const PoolSite site = pool_plane_site<K>(p, bin, K::bins_h, K::bins_w);
  pool_store_through<false>(b.store, site, b.target + offset, pooled.values);
  const pool_index plane = pool_index(p.boxes) * p.channels * (K::bins_h * K::bins_w);
  POOL_UNROLL
  for (int i = 0; i < K::tags; i++) pool_store(b.tags + (i * plane + offset), pooled.tags[i]);
}

// A thread takes K::lanes neighbouring elements of the target.
template <typename K>
POOL_FN void pool_regions(thread const PoolRegionParams& p, PoolRegionBuffers<K> b, PoolThread t) {
  constexpr int BINS = K::bins_h * K::bins_w;
  const pool_index item = pool_thread_item(t);
  pool_index box = K::channels_last ? item : item / BINS;
  const int channel = pool_take_digit(box, p.by_vectors) * K::lanes;
  const int bin = int((K::channels_last ? box : item) % BINS);
  if (K::channels_last) box /= BINS;
  if (box >= p.boxes) return;

  const PoolRegion region = pool_region<K>(p, b.boxes, box);
  PoolImage<K> image = {b.maps[0], region.w.size, 1, b.load, {}};
  POOL_UNROLL
  for (int i = 1; i < K::levels; i++) image.cells = region.level == i ? b.maps[i] : image.cells;
  const pool_index plane = pool_index(region.h.size) * region.w.size;
  image.cells += region.image * plane * p.channels + (K::channels_last ? channel : channel * plane);
  if (K::channels_last) image.row_step *= p.channels, image.column_step = p.channels;

  PoolPlace at = {box, 0, bin / K::bins_w, bin % K::bins_w, channel};
  if (!pool_is_wary()) return pool_store_bin<K::lanes>(p, b, image, region, at, item * K::lanes);
  POOL_ROLLED
  for (int c = 0; c < K::lanes; c++, image.cells++, at.channel++) {
    pool_store_bin<1>(p, b, image, region, at, item * K::lanes + c);
  }
}

// Lines of marks: one for each row of patches in each image, and then one for each column.
template <typename K>
POOL_FN void pool_mark_regions(thread const PoolRegionParams& p, PoolRegionBuffers<K> b,
                               PoolThread t) {
  pool_index word = pool_thread_item(t);
  const int line = pool_take_digit(word, p.by_lines), column = line - p.images * p.by_tiles_h.value;
  if (word >= p.words) return;
  int image = line;
  const int row = pool_take_digit(image, p.by_tiles_h);
  uint marks = 0;
  POOL_ROLLED
  for (int bit = 0; bit < 32 && 32 * word + bit < p.boxes; bit++) {
    const pool_index box = 32 * word + bit;
    if (column < 0 && pool_floor(b.boxes[5 * box]) != float(image)) continue;
    const PoolRegion region = pool_region<K>(p, b.boxes, box);
    if (!region.valid || region.level != p.wanted) continue;
    const PoolRange bins = column < 0 ? pool_bins_near(region.h, row * K::patch_h, K::patch_h)
                                      : pool_bins_near(region.w, column * K::patch_w, K::patch_w);
    marks |= uint(bins.begin < bins.end) << bit;
  }
  b.marking[pool_index(line) * p.words + word] = marks;
}

// Clears the lowest bit that is set, and returns its number: the exponent of that power of two.
POOL_FN int pool_take_bit(thread uint& bits) {
  const uint rest = bits & (bits - 1), lowest = bits ^ rest;
  bits = rest;
  return (pool_bits(float(lowest)) >> 23) - 127;
}

template <typename K>
POOL_FN void pool_gather_regions(thread const PoolRegionParams& p, PoolRegionBuffers<K> b,
                                 PoolThread t) {
  constexpr int BINS = K::bins_h * K::bins_w;
  pool_index image = pool_thread_item(t);
  const int channel = pool_take_digit(image, p.by_vectors) * K::lanes;
  const int column = pool_take_digit(image, p.by_tiles_w),
            row = pool_take_digit(image, p.by_tiles_h);
  if (image >= p.images) return;
  const device uint* in_row = b.marks + (image * p.by_tiles_h.value + row) * p.words;
  const device uint* in_column =
      b.marks + (pool_index(p.images) * p.by_tiles_h.value + column) * p.words;
  PoolPatch<K::patch_h, K::patch_w, K::lanes> patch = {row * K::patch_h, column * K::patch_w, {}};
  PoolBins<K> bins = {
      {b.source, 0, p.channels, b.load, {}}, b.key, 0, pool_index(p.boxes) * BINS * p.channels};
  POOL_ROLLED
  for (int first = 0; first < p.words; first += 4) {
    const pool_vec<uint, 4> rows = pool_load<4>(in_row + first),
                            columns = pool_load<4>(in_column + first);
    uint any = 0;
    POOL_UNROLL
    for (int i = 0; i < 4; i++) any |= uint((pool_get(rows, i) & pool_get(columns, i)) != 0) << i;
    while (any) {
      const int word = first + pool_take_bit(any);
      for (uint marks = in_row[word] & in_column[word]; marks;) {
        const pool_index box = pool_index(32) * word + pool_take_bit(marks);
        const PoolRegion region = pool_region<K>(p, b.boxes, box);
        bins.first = box * BINS * p.channels + channel;
        bins.cotangents.site =
            pool_plane_site<K>(p, PoolPlace{box, 0, 0, 0, channel}, K::bins_h, K::bins_w);
        K::Rule::collect(patch, bins, region, pool_bins_near(region.h, patch.top, K::patch_h),
                         pool_bins_near(region.w, patch.left, K::patch_w));
      }
    }
  }

  PoolLevel level = p.level[0];
  POOL_UNROLL
  for (int i = 1; i < K::levels; i++) {
    // With `?:`, clang would choose between addresses, and keep all of `p` out of registers.
    if (p.wanted == i) level = p.level[i];
  }
  POOL_UNROLL
  for (int y = 0; y < K::patch_h; y++) {
    POOL_UNROLL
    for (int x = 0; x < K::patch_w; x++) {
      if (patch.top + y >= level.height || patch.left + x >= level.width) continue;
      pool_vec<float, K::lanes> gradients;
      POOL_UNROLL
      for (int c = 0; c < K::lanes; c++) pool_set(gradients, c, patch.cell[y][x][c]);
      const PoolPlace at = {image, 0, patch.top + y, patch.left + x, channel};
      const PoolSite site = pool_plane_site<K>(p, at, level.height, level.width);
      pool_store_through<false>(b.store, site, b.target + pool_site_offset(site), gradients);
    }
  }
}
