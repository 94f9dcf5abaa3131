// For large windows that overlap, in one or two axes. A group first works along the rows of its zone,
// K::Across::tile results to a thread, and leaves them in threadgroup memory. It then works down
// their columns, K::Down::tile to a thread. A result costs the sum of the window's sides, or less.
//
// A zone is some samples, tiles and vectors of channels. Going backward, the reducer is uniform or
// ranked.
#pragma once
#include "schedules/windows/tile_backward.metal"
#include "schedules/windows/tile_forward.metal"

// The gradient of a ranked reducer. Windows of one row that have their winners in one column have
// the same winner, so their shares can be added up before they go down that column.
struct PoolRanked {};

// Cells that the first pass leaves, `step` apart: along a row for that pass, and down a column for the
// second.
template <typename Cell>
struct PoolPartials {
  threadgroup Cell* cells;
  threadgroup uint8_t* distances;  // if ranked, of each winner from its windows' first row
  int index, step;
};

// One column of them, from the top of a tile's patch.
template <typename K, typename Cell>
struct PoolColumn {
  PoolPartials<Cell> partials;
  int row, height;
  Cell nothing;
};

template <typename K, typename Cell>
POOL_FN bool pool_has_row(thread const PoolColumn<K, Cell>& column, int r) {
  return r < K::Down::inside || pool_within(column.row + r, column.height);
}

template <typename K, typename Cell>
POOL_FN Cell pool_item(thread const PoolColumn<K, Cell>& column, int r) {
  Cell cell = column.nothing;
  if (pool_has_row(column, r)) cell = column.partials.cells[column.partials.index + r * column.partials.step];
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

// The sum of the shares that cell `i` of a tile gets. They are added outwards from a multiple of the
// overlap, so that the compiler finds most of each sum in its neighbours'.
template <typename Axis, typename Totals>
POOL_FN Totals pool_held_sum(thread const Totals* shares, int i, Totals nothing) {
  constexpr int OVERLAP = (Axis::taps - 1) / Axis::stride + 1;
  const int earliest = Axis::first + i - Axis::taps + Axis::stride;
  const int pivot = (earliest > 0 ? earliest / Axis::stride / OVERLAP + 1 : 1) * OVERLAP;
  Totals before = nothing, after = nothing;
  POOL_UNROLL
  for (int step = 0; step < OVERLAP; step++) {
    const int back = pivot - 1 - step, ahead = pivot + step;
    if (pool_holds<Axis>(back, i)) before = pool_sum(before, shares[back]);
    if (pool_holds<Axis>(ahead, i)) after = pool_sum(after, shares[ahead]);
  }
  return pool_sum(before, after);
}

template <typename K>
POOL_FN PoolRowOfWindows<K> pool_device_windows(thread const PoolParams& p, PoolBuffers<K> b,
                                                PoolPlace tile, int r) {
  return pool_read_windows(p, b, pool_device_rows(b.source, p.w.source, p.channels),
                           pool_device_rows(b.key, p.w.source, p.channels), tile, 0, r);
}

// Leaves what row `r` of the tile's patch comes to.
template <typename K, typename Cell>
POOL_FN void pool_along(PoolForward, thread const PoolParams& p, PoolBuffers<K> b, PoolPlace tile,
                        int r, PoolPartials<Cell> to) {
  const PoolSourcePatch<K, PoolDeviceRows<const typename K::Source>> patch = {
      &p, b, pool_device_rows(b.source, p.w.source, p.channels), tile, 0, 0};
  const PoolTileRow<K, typename K::Reducer::State> row = pool_item(patch, r);
  POOL_UNROLL
  for (int j = 0; j < K::Across::tile; j++) to.cells[to.index + j * to.step] = pool_part<K::lanes>(row, j * K::lanes);
}

template <typename K, typename Cell>
POOL_FN void pool_along(PoolBackward, thread const PoolParams& p, PoolBuffers<K> b, PoolPlace tile,
                        int r, PoolPartials<Cell> to) {
  const PoolRowOfWindows<K> row = pool_device_windows(p, b, tile, r);
  const auto no_twin = pool_splat<K::lanes>(typename K::Twin(0.0f));
  const Cell nothing = pool_splat<K::lanes>(-0.0f);
  Cell held[K::Across::span];
  POOL_UNROLL
  for (int c = 0; c < K::Across::span; c++) {
    const auto shares = pool_row_shares(p, b, pool_patch_window<K>(p, tile, 0, r, c), row, c);
    held[c] = pool_receive(b, nothing, shares, PoolCell(), no_twin);
  }
  POOL_UNROLL
  for (int j = 0; j < K::Across::tile; j++) {
    to.cells[to.index + j * to.step] = pool_held_sum<typename K::Across>(held, j, nothing);
  }
}

// Each window adds to its winner's column, so a large one costs no more than a small one.
template <typename K, typename Cell>
POOL_FN void pool_along(PoolRanked, thread const PoolParams& p, PoolBuffers<K> b, PoolPlace tile,
                        int r, PoolPartials<Cell> to) {
  typedef typename K::Across Across;
  const PoolRowOfWindows<K> row = pool_device_windows(p, b, tile, r);
  POOL_UNROLL
  for (int j = 0; j < Across::tile; j++) to.cells[to.index + j * to.step] = pool_no_totals<1>(b);
  POOL_UNROLL
  for (int c = 0; c < Across::span; c++) {
    const PoolPlace window = pool_patch_window<K>(p, tile, 0, r, c);
    const bool has_winner = pool_get(row.keys[c], 0) != K::Reducer::no_key();
    const pool_index key = has_winner || !K::Reducer::by_position ? pool_index(pool_get(row.keys[c], 0)) : 0;
    const PoolPlace winner = pool_named_cell<typename K::Reducer>(p, window, key);
    const int j = winner.w - tile.w * Across::tile, index = to.index + j * to.step;
    const auto share = pool_row_shares(p, b, window, row, c);
    if (!(has_winner & pool_within(j, Across::tile))) continue;
    const PoolCell named = {key, key};
    to.cells[index] = pool_receive(b, Cell(to.cells[index]), share, named, pool_splat<1>(typename K::Twin(0.0f)));
    to.distances[index] = uint8_t(winner.h - pool_first_tap(p.h, window.h));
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
    // Only the stores stand behind the test, which then needs no branch.
    const PoolPlace window = pool_moved(top, 0, top.h + i, top.w);
    const auto twin = pool_twin<K::lanes>(b, offset + pool_lesser(i, p.h.target - 1 - top.h) * pitch);
    const auto values = pool_convert(pool_finish(p, b, window, states[i], twin), typename K::Target());
    const auto tags = pool_tags(p, b, window, states[i], corner + pool_tap(p, 0, i * K::Down::stride, 0));
    if (window.h < p.h.target) pool_store(b.target + (offset + i * pitch), values);
    if (K::has_tags && window.h < p.h.target) pool_store(b.tags + (offset + i * pitch), tags);
  }
}

template <typename K, typename Cell>
POOL_FN void pool_column_totals(PoolBackward, thread const PoolColumn<K, Cell>& column, thread Cell* totals) {
  Cell shares[K::Down::span];
  POOL_UNROLL
  for (int r = 0; r < K::Down::span; r++) shares[r] = pool_item(column, r);
  POOL_UNROLL
  for (int i = 0; i < K::Down::tile; i++) {
    totals[i] = pool_held_sum<typename K::Down>(shares, i, pool_splat<K::lanes>(-0.0f));
  }
}

template <typename K, typename Cell>
POOL_FN void pool_column_totals(PoolRanked, thread const PoolColumn<K, Cell>& column, thread Cell* totals) {
  typedef typename K::Down Down;
  const PoolPartials<Cell> from = column.partials;
  POOL_UNROLL
  for (int i = 0; i < Down::tile; i++) totals[i] = column.nothing;
  POOL_UNROLL
  for (int r = 0; r < Down::span; r++) {
    // A distance that was never written goes with a share of zero.
    const Cell share = pool_item(column, r);
    const int distance = pool_has_row(column, r) ? from.distances[from.index + r * from.step] : 0;
    POOL_UNROLL
    for (int i = 0; i < Down::tile; i++) {
      const Cell more = pool_sum(totals[i], share);
      if (pool_holds<Down>(r, i) && distance == pool_distance<Down>(r, i)) totals[i] = more;
    }
  }
}

template <typename K, typename Cell>
POOL_FN void pool_down(PoolBackward, thread const PoolParams& p, PoolBuffers<K> b,
                       thread const PoolColumn<K, Cell>& column, PoolPlace top, pool_index) {
  typedef typename K::Down Down;
  const pool_index offset = pool_target_offset(p, top), pitch = pool_index(p.w.target) * p.channels;
  pool_vec<typename K::Twin, K::lanes> twin[Down::tile];
  POOL_UNROLL
  for (int i = 0; i < Down::tile; i++) {
    twin[i] = pool_twin<K::lanes>(b, offset + pool_lesser(i, p.h.target - 1 - top.h) * pitch);
  }
  Cell totals[Down::tile];
  pool_column_totals(typename K::Passes(), column, totals);
  POOL_UNROLL
  for (int i = 0; i < Down::tile; i++) {
    const auto values = pool_settle(p, b, pool_moved(top, 0, top.h + i, top.w), totals[i], twin[i]);
    if (top.h + i < p.h.target) pool_store(b.target + (offset + i * pitch), pool_convert(values, typename K::Target()));
  }
}

// Threadgroup memory holds samples of by_team rows, of by_columns cells of by_adjacent vectors.
template <typename K>
POOL_FN void pool_separable(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  typedef typename K::Down Down;
  typedef typename K::Across Across;
  const typename K::Direction direction = {};
  typedef decltype(pool_nothing(direction, b)) Cell;
  pool_index group = t.group;
  const int vectors = p.by_adjacent.value, first_vector = pool_take_digit(group, p.by_parts) * vectors;
  const PoolZone tiles = pool_group_zone(p, group);
  const int origin = tiles.h.begin * Down::step - p.shift_h, pitch = p.by_columns.value * vectors;
  const PoolRange rows = pool_patch_cells<Down>(tiles.h, p.shift_h, p.h.source);
  threadgroup Cell* cells = (threadgroup Cell*)t.memory;
  const auto distances = (threadgroup uint8_t*)(cells + p.zone_samples * p.by_team.value * pitch);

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
    const PoolPartials<Cell> partials = {cells, distances, index, vectors};
    pool_along(typename K::Passes(), p, b, tile, row - origin, partials);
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
    const PoolColumn<K, Cell> column = {{cells, distances, index, pitch}, row, p.h.source, pool_nothing(direction, b)};
    pool_down(direction, p, b, column, top, pool_tap(p, 0, down * Down::step, w % Across::tile * Across::stride));
  }
}
