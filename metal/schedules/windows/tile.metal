// A thread computes a tile of K::Down::tile x K::Across::tile target cells, K::lanes channels deep,
// from the patch of K::Down::span x K::Across::span source cells under it. This file reads patches
// and writes tiles, in one of three ways:
//
//   vector   a cell is one wide load, across channels
//   chunked  a cell has all the channels, and wide loads run along the row
//   staged   a cell is one element, in threadgroup memory
//
// A tile's place counts tiles along h and w. Its cells and its patch's are Axis::spacing apart. Above
// 1, so many tiles interleave, and windows of that dilation look undilated to each.
#pragma once
#include "common/kernel.metal"
#include "common/staging.metal"

template <typename K, typename E>
using PoolTileRow = pool_vec<E, K::Across::tile * K::lanes>;

// One row of a patch. Cells outside the array read as `fill` or, if K::clamped, as cells inside it.
template <typename K, typename Rows, typename E>
struct PoolLine {
  // A chunked patch starts this far into a chunk, because its step is a whole number of chunks.
  POOL_CONSTANT int lead = K::lead;
  POOL_CONSTANT int chunks =
      K::chunked ? (lead + K::Across::span * K::lanes - 1) / K::read_width + 1 : 1;

  PoolPlace first;
  int width, channels;
  bool real;
  Rows rows;
  typename Rows::Index index;
  E fill;
  pool_vec<E, K::read_width> chunk[chunks];
};

// The cell that is read for cell `i` of a patch, which lies at `position`. A reflection stops at the
// padding's end, so that it stays among the cells that a group has staged. The first Axis::inside
// cells of any patch lie in the array.
template <typename K, typename Axis>
POOL_FN int pool_clamped(int position, int i, int size) {
  if (!K::clamped || i < Axis::inside) return position;
  if (K::pad_mode != POOL_PAD_REFLECT) return pool_clamp(position, 0, size - 1);
  const int mirrored = 2 * (size - 1) - position, least = size - 1 - Axis::after;
  const int own = i < Axis::before && position < 0 ? -position : position;
  return pool_lesser(own, mirrored > least ? mirrored : least);
}

// Whether a window that is stored can have padding at cell `j` of a chunked patch. A row's last tile
// ends with one of its stores.
template <typename K>
POOL_FN bool pool_may_be_padding(int j) {
  typedef typename K::Across Across;
  bool may = j < Across::before;
  POOL_UNROLL
  for (int last = 0; last < Across::tile; last++) {
    const bool ends = (last + 1) * K::lanes % K::write_width == 0;
    may |= ends && pool_within(last * Across::stride + Across::taps - 1 - j, Across::after);
  }
  return may;
}

template <typename Axis>
POOL_FN int pool_tile_start(int tile, int length) {
  return tile / Axis::spacing * length * Axis::spacing + tile % Axis::spacing;
}

// Where cell `i` of a tile's patch lies in the source.
template <typename Axis>
POOL_FN int pool_patch_cell(int tile, int shift, int i) {
  return pool_tile_start<Axis>(tile, Axis::step) - shift + i * Axis::spacing;
}

// The source cells under a range of tiles that do not interleave.
template <typename Axis>
POOL_FN PoolRange pool_patch_cells(PoolRange tiles, int shift, int size) {
  const int last_start = (tiles.end - 1) * Axis::step - shift;
  return pool_clipped(tiles.begin * Axis::step - shift, last_start + Axis::span, size);
}

// Row `r` of the tile's patch, at depth `d`.
template <typename K, typename Rows, typename E>
POOL_FN PoolLine<K, Rows, E> pool_line(thread const PoolParams& p, Rows rows, PoolPlace tile, int d,
                                       int r, E fill) {
  typedef PoolLine<K, Rows, E> Line;
  const int h = pool_patch_cell<typename K::Down>(tile.h, p.shift_h, r);
  const int w = pool_patch_cell<typename K::Across>(tile.w, p.shift_w, 0);
  Line line;
  line.first = pool_moved(tile, d, pool_clamped<K, typename K::Down>(h, r, p.h.source), w);
  line.width = p.w.source;
  line.channels = p.channels;
  line.real = K::clamped || K::skips_rows || pool_within(h, p.h.source);
  line.rows = rows;
  line.fill = fill;
  const int column = K::chunked ? w : pool_clamped<K, typename K::Across>(w, 0, line.width);
  const pool_index element = pool_index(column) * p.channels + tile.channel;
  line.index = pool_row_index(rows, pool_source_row(p, tile.sample, d, line.first.h), element);
  if (K::clamped) line.rows.data += line.index;
  if (K::chunked) {
    POOL_UNROLL
    for (int i = 0; i < Line::chunks; i++) {
      const int ahead = i * K::read_width - Line::lead;
      const bool real = line.real & pool_within(int(element) + ahead, line.width * K::lanes);
      line.chunk[i] = pool_read_or<K::read_width>(rows, line.index + ahead, real, fill);
    }
  }
  return line;
}

template <typename K>
POOL_FN bool pool_skips_row(thread const PoolParams& p, PoolPlace tile, int r) {
  const int h = pool_patch_cell<typename K::Down>(tile.h, p.shift_h, r);
  return K::skips_rows && !pool_within(h, p.h.source);
}

template <typename K, typename Rows, typename E>
POOL_FN bool pool_is_real(thread const PoolLine<K, Rows, E>& line, int j) {
  return K::clamped || (line.real & pool_within(line.first.w + j * K::Across::spacing, line.width));
}

template <typename K, typename Rows, typename E>
POOL_FN PoolPlace pool_line_place(thread const PoolLine<K, Rows, E>& line, int j) {
  const int w = line.first.w + j * K::Across::spacing;
  const bool reflects = K::pad_mode == POOL_PAD_REFLECT;
  return pool_moved(line.first, line.first.d, line.first.h,
                    reflects ? pool_clamped<K, typename K::Across>(w, j, line.width) : w);
}

template <typename K, typename Rows, typename E>
POOL_FN pool_vec<E, K::lanes> pool_line_cell(thread const PoolLine<K, Rows, E>& line, int j) {
  typedef typename Rows::Index Index;
  if (K::chunked && !(K::clamped && pool_may_be_padding<K>(j))) {
    pool_vec<E, K::lanes> cell;
    POOL_UNROLL
    for (int i = 0; i < K::lanes; i++) {
      const int e = K::lead + j * K::lanes + i;
      pool_set(cell, i, pool_get(line.chunk[e / K::read_width], e % K::read_width));
    }
    return cell;
  }
  if (K::clamped) {
    typedef typename K::Across Across;
    const int w = line.first.w, first = K::chunked ? w : pool_clamped<K, Across>(w, 0, line.width);
    const int ahead = pool_clamped<K, Across>(w + j * Across::spacing, j, line.width) - first;
    return pool_read<K::lanes>(line.rows, Index(ahead) * line.channels);
  }
  const Index index = line.index + Index(j * K::Across::spacing) * line.channels;
  return pool_read_or<K::lanes>(line.rows, index, pool_is_real(line, j), line.fill);
}

// The target cell in row `i` and column `j` of the tile.
template <typename K>
POOL_FN PoolPlace pool_tile_cell(PoolPlace tile, int i, int j) {
  typedef typename K::Down Down;
  typedef typename K::Across Across;
  return pool_moved(tile, tile.d, pool_tile_start<Down>(tile.h, Down::tile) + i * Down::spacing,
                    pool_tile_start<Across>(tile.w, Across::tile) + j * Across::spacing);
}

// Where the piece of a tile's row that starts at `lane` lies, and whether it is inside the target.
template <typename K, typename Rows>
POOL_FN bool pool_row_piece(thread const PoolParams& p, Rows rows, PoolPlace tile, int i, int lane,
                            thread typename Rows::Index& index) {
  typedef typename Rows::Index Index;
  const PoolPlace first = pool_tile_cell<K>(tile, i, 0);
  const pool_index element = pool_index(first.w) * p.channels + first.channel;
  const int ahead = lane / K::lanes * K::Across::spacing;
  index = pool_row_index(rows, pool_target_row(p, first.sample, first.d, first.h), element) +
          (K::chunked ? Index(lane) : Index(ahead) * p.channels);
  return first.h < p.h.target && first.w + ahead < p.w.target;
}

template <typename K, typename Rows>
POOL_FN PoolTileRow<K, typename K::Twin> pool_twin_row(thread const PoolParams& p, Rows rows,
                                                       PoolPlace tile, int i) {
  PoolTileRow<K, typename K::Twin> row;
  POOL_UNROLL
  for (int lane = 0; lane < K::Across::tile * K::lanes; lane += K::write_width) {
    typename Rows::Index index = 0;
    const bool real = K::has_twin && pool_row_piece<K>(p, rows, tile, i, lane, index);
    pool_set_part(row, lane, pool_read_or<K::write_width>(rows, index, real, typename K::Twin(0.0f)));
  }
  return row;
}

template <typename K, typename Rows, typename E, int N>
POOL_FN void pool_write_row(thread const PoolParams& p, Rows rows, PoolPlace tile, int i,
                            pool_vec<E, N> values) {
  POOL_UNROLL
  for (int lane = 0; lane < N; lane += K::write_width) {
    typename Rows::Index index;
    if (pool_row_piece<K>(p, rows, tile, i, lane, index)) {
      pool_write(rows, index, pool_part<K::write_width>(values, lane));
    }
  }
}
