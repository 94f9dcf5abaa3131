// For large windows that overlap, in one or two axes. A group first works along the rows of its zone,
// K::Across::tile results to a thread, and leaves them in threadgroup memory. It then works down
// their columns, K::Down::tile to a thread. A result costs the sum of the window's sides, or less.
//
// A zone is some samples, tiles and vectors of channels. Going backward, the reducer is uniform.
#pragma once
#include "schedules/windows/tile_backward.metal"
#include "schedules/windows/tile_forward.metal"

// One column of what the first pass left, from the top of a tile's patch.
template <typename K, typename Cell>
struct PoolColumn {
  const threadgroup Cell* cells;
  int index, pitch, row, height;
  Cell nothing;
};

template <typename K, typename Cell>
POOL_FN Cell pool_item(thread const PoolColumn<K, Cell>& column, int r) {
  Cell cell = column.nothing;
  if (pool_within(column.row + r, column.height)) cell = column.cells[column.index + r * column.pitch];
  return cell;
}

template <typename K>
POOL_FN PoolStates<K, K::lanes> pool_nothing(PoolForward, PoolBuffers<K> b) {
  return pool_start<K::lanes>(b.reducer);
}

template <typename K>
POOL_FN PoolTotals<K, K::lanes> pool_nothing(PoolBackward, PoolBuffers<K> b) {
  return pool_no_totals<K::lanes>(b);
}

// Row `r` of the tile's patch.
template <typename K, typename Cell>
POOL_FN void pool_along(PoolForward, thread const PoolParams& p, PoolBuffers<K> b, PoolPlace tile,
                        int r, thread Cell* cells) {
  const PoolSourcePatch<K, PoolDeviceRows<const typename K::Source>> patch = {
      &p, b, pool_device_rows(b.source, p.w.source, p.channels), tile, 0, 0};
  const PoolTileRow<K, typename K::Reducer::State> row = pool_item(patch, r);
  POOL_UNROLL
  for (int j = 0; j < K::Across::tile; j++) cells[j] = pool_part<K::lanes>(row, j * K::lanes);
}

template <typename K, typename Cell>
POOL_FN void pool_along(PoolBackward, thread const PoolParams& p, PoolBuffers<K> b, PoolPlace tile,
                        int r, thread Cell* cells) {
  const typename K::Key no_key = K::Reducer::no_key();
  const auto sources =
      pool_line<K>(p, pool_device_rows(b.source, p.w.source, p.channels), tile, 0, r, pool_padding(b));
  const auto keys = pool_line<K>(p, pool_device_rows(b.key, p.w.source, p.channels), tile, 0, r, no_key);
  const auto no_twin = pool_splat<K::lanes>(typename K::Twin(0.0f));
  POOL_UNROLL
  for (int j = 0; j < K::Across::tile; j++) cells[j] = pool_no_totals<K::lanes>(b);
  POOL_UNROLL
  for (int c = 0; c < K::Across::span; c++) {
    const PoolShares<K, K::lanes> shares =
        pool_shares(p, b, pool_line_place(sources, c), pool_line_cell(sources, c),
                    K::has_key ? pool_line_cell(keys, c) : pool_splat<K::lanes>(no_key),
                    pool_is_real(sources, c));
    POOL_UNROLL
    for (int j = 0; j < K::Across::tile; j++) {
      if (pool_holds<typename K::Across>(c, j)) cells[j] = pool_receive(b, cells[j], shares, PoolCell(), no_twin);
    }
  }
}

// Stores the results from `top` down. Its window's corner has the tap number `corner`.
template <typename K, typename Cell>
POOL_FN void pool_down(PoolForward, thread const PoolParams& p, PoolBuffers<K> b,
                       thread const PoolColumn<K, Cell>& column, PoolPlace top, pool_index corner) {
  Cell states[K::Down::tile];
  pool_slide<typename K::Down>(b.reducer, column, states);
  const pool_index offset = pool_target_offset(p, top), pitch = pool_index(p.w.target) * p.channels;
  POOL_UNROLL
  for (int i = 0; i < K::Down::tile; i++) {
    if (top.h + i >= p.h.target) continue;
    pool_store_window_at(p, b, pool_moved(top, 0, top.h + i, top.w), offset + i * pitch, states[i],
                         corner + pool_tap(p, 0, i * K::Down::stride, 0));
  }
}

template <typename K, typename Cell>
POOL_FN void pool_down(PoolBackward, thread const PoolParams& p, PoolBuffers<K> b,
                       thread const PoolColumn<K, Cell>& column, PoolPlace top, pool_index) {
  const pool_index offset = pool_target_offset(p, top), pitch = pool_index(p.w.target) * p.channels;
  Cell totals[K::Down::tile];
  pool_vec<typename K::Twin, K::lanes> twin[K::Down::tile];
  POOL_UNROLL
  for (int i = 0; i < K::Down::tile; i++) {
    totals[i] = column.nothing;
    twin[i] = pool_twin<K::lanes>(b, offset + pool_lesser(i, p.h.target - 1 - top.h) * pitch);
  }
  POOL_UNROLL
  for (int r = 0; r < K::Down::span; r++) {
    const Cell along = pool_item(column, r);
    POOL_UNROLL
    for (int i = 0; i < K::Down::tile; i++) {
      if (pool_holds<typename K::Down>(r, i)) totals[i] = pool_sum(totals[i], along);
    }
  }
  POOL_UNROLL
  for (int i = 0; i < K::Down::tile; i++) {
    if (top.h + i >= p.h.target) continue;
    const auto values = pool_settle(p, b, pool_moved(top, 0, top.h + i, top.w), totals[i], twin[i]);
    pool_store(b.target + (offset + i * pitch), pool_convert(values, typename K::Target()));
  }
}

// Threadgroup memory holds samples of by_team rows, of by_columns cells of by_adjacent vectors.
template <typename K>
POOL_FN void pool_separable(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  typedef typename K::Down Down;
  typedef typename K::Across Across;
  const typename K::Direction direction = {};
  typedef decltype(pool_nothing(direction, b)) Cell;
  const Cell nothing = pool_nothing(direction, b);
  pool_index group = t.group;
  const int vectors = p.by_adjacent.value, first_vector = pool_take_digit(group, p.by_parts) * vectors;
  const PoolZone tiles = pool_group_zone(p, group);
  const int origin = tiles.h.begin * Down::step - p.shift_h, pitch = p.by_columns.value * vectors;
  const PoolRange rows = pool_patch_cells<Down>(tiles.h, p.shift_h, p.h.source);
  threadgroup Cell* cells = (threadgroup Cell*)t.memory;

  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    int rest = item;
    const int vector = pool_take_digit(rest, p.by_adjacent), across = pool_take_digit(rest, p.w.by_items);
    const int index = rest * pitch + across * Across::tile * vectors + vector;
    const int row = rows.begin + pool_take_digit(rest, p.by_team);
    const PoolPlace tile = {tiles.samples.begin + rest, 0, tiles.h.begin, tiles.w.begin + across,
                            (first_vector + vector) * K::lanes};
    if (tile.sample >= tiles.samples.end) break;
    if (row >= rows.end || tile.w * Across::tile >= p.w.target || tile.channel >= p.channels) continue;
    Cell along[Across::tile];
    pool_along(direction, p, b, tile, row - origin, along);
    POOL_UNROLL
    for (int j = 0; j < Across::tile; j++) cells[index + j * vectors] = along[j];
  }
  pool_barrier();

  POOL_ROLLED
  for (int item = t.index;; item += t.group_size) {
    int rest = item;
    const int vector = pool_take_digit(rest, p.by_adjacent), w = pool_take_digit(rest, p.by_columns);
    const int down = pool_take_digit(rest, p.h.by_items), row = origin + down * Down::step;
    const PoolPlace top = {tiles.samples.begin + rest, 0, (tiles.h.begin + down) * Down::tile,
                           tiles.w.begin * Across::tile + w, (first_vector + vector) * K::lanes};
    if (top.sample >= tiles.samples.end) break;
    if (top.h >= p.h.target || top.w >= p.w.target || top.channel >= p.channels) continue;
    const int index = (rest * p.by_team.value + row - rows.begin) * pitch + w * vectors + vector;
    const PoolColumn<K, Cell> column = {cells, index, pitch, row, p.h.source, nothing};
    pool_down(direction, p, b, column, top, pool_tap(p, 0, down * Down::step, w % Across::tile * Across::stride));
  }
}
