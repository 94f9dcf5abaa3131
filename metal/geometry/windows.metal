// Where sliding and adaptive windows lie.
//
// An array is samples of (d, h, w, channels). Channels-first arrays have one channel and a sample
// for each plane; 1-D and 2-D arrays have unit axes in front. Going forward the source is the full
// array and the target is the pooled one; going backward they swap.
#pragma once
#include "common/places.metal"

enum { POOL_SLIDING, POOL_ADAPTIVE, POOL_WHOLE };

struct PoolForward {};
struct PoolBackward {};

struct PoolAxis {
  int kind, size, out, taps, stride, dilation, before;
  int source, target;  // size and out, in the order of the pass
  PoolDivisor by_size, by_out, by_stride;
  PoolDivisor by_span;   // the cells from a window's first tap to its last
  PoolDivisor by_items;  // the work items along this axis, in the grid or in one zone
  PoolDivisor by_zones;
  int colours;  // see schedules/windows/scatter.metal
  PoolDivisor by_windows;
};

// The launcher assigns the fields that a schedule reads. Those it assigns from literals are
// compile-time constants once everything is inlined.
struct PoolParams {
  PoolAxis d, h, w;
  int rank, samples, channels;
  PoolDivisor by_vectors;  // channels over lanes

  // Direct: the source's strides in elements. Its samples may lie along two axes.
  pool_long stride_outer, stride_inner, stride_d, stride_h, stride_w, stride_channel;
  PoolDivisor by_inner;

  // Tiles: the source row and column of the first tile are minus these.
  int shift_h, shift_w;
  int tile_depth;

  // Zones: slots in threadgroup memory count 16-byte chunks, pitches count elements.
  int zone_samples, source_pitch, target_pitch;
  int key_slot, twin_slot, target_slot, tags_slot, scratch_slot;

  // Teams: see schedules/windows/reduce.metal.
  PoolDivisor by_adjacent, by_team, by_columns, by_parts;
  int items_per_group, row_lanes;
};

template <int LANES, typename I>
POOL_FN PoolPlace pool_place(thread const PoolParams& p, I item) {
  PoolPlace at;
  at.channel = pool_take_digit(item, p.by_vectors) * LANES;
  at.w = pool_take_digit(item, p.w.by_items);
  at.h = pool_take_digit(item, p.h.by_items);
  at.d = pool_take_digit(item, p.d.by_items);
  at.sample = item;
  return at;
}

POOL_FN PoolSite pool_source_site(thread const PoolParams& p, PoolPlace at) {
  return PoolSite{at, p.d.source, p.h.source, p.w.source, p.channels};
}

POOL_FN pool_index pool_source_row(thread const PoolParams& p, pool_index sample, int d, int h) {
  return (sample * p.d.source + d) * p.h.source + h;
}

POOL_FN pool_index pool_target_row(thread const PoolParams& p, pool_index sample, int d, int h) {
  return (sample * p.d.target + d) * p.h.target + h;
}

POOL_FN pool_index pool_source_offset(thread const PoolParams& p, PoolPlace at) {
  return (pool_source_row(p, at.sample, at.d, at.h) * p.w.source + at.w) * p.channels + at.channel;
}

POOL_FN pool_index pool_target_offset(thread const PoolParams& p, PoolPlace at) {
  return (pool_target_row(p, at.sample, at.d, at.h) * p.w.target + at.w) * p.channels + at.channel;
}

POOL_FN pool_index pool_target_elements(thread const PoolParams& p) {
  return pool_target_row(p, p.samples, 0, 0) * p.w.target * p.channels;
}

// A cell's flat position in its plane of the full array.
POOL_FN pool_index pool_position(thread const PoolParams& p, int d, int h, int w) {
  return (pool_index(d) * p.h.size + h) * p.w.size + w;
}

// Numbers the cells of a window in row-major order, given their distance from its first corner.
// Measured from another corner, all the numbers of a window differ by the same amount.
POOL_FN pool_index pool_tap(thread const PoolParams& p, int d, int h, int w) {
  return (pool_index(d) * p.h.by_span.value + h) * p.w.by_span.value + w;
}

// Share `i` of `whole` things cut into `parts`, rounded outwards.
POOL_FN PoolRange pool_share(int i, int whole, PoolDivisor parts) {
  const pool_index begin = pool_index(i) * whole;
  return PoolRange{int(pool_quotient(begin, parts)),
                   int(pool_quotient(begin + whole + parts.value - 1, parts))};
}

// Where window `o` starts, which may be in the padding.
POOL_FN int pool_first_tap(thread const PoolAxis& a, int o) {
  if (a.kind == POOL_ADAPTIVE) return pool_share(o, a.size, a.by_out).begin;
  return a.kind == POOL_WHOLE ? 0 : o * a.stride - a.before;
}

// The first corner of a window.
POOL_FN PoolPlace pool_corner(thread const PoolParams& p, PoolPlace window) {
  return pool_moved(window, pool_first_tap(p.d, window.d), pool_first_tap(p.h, window.h),
                    pool_first_tap(p.w, window.w));
}

// The cell that has this tap number in a window.
template <typename I>
POOL_FN PoolPlace pool_tapped(thread const PoolParams& p, PoolPlace window, I tap) {
  PoolPlace cell = pool_corner(p, window);
  cell.w += p.rank > 1 ? pool_take_digit(tap, p.w.by_span) : int(tap);
  cell.h += p.rank > 2 ? pool_take_digit(tap, p.h.by_span) : p.rank > 1 ? int(tap) : 0;
  cell.d += p.rank > 2 ? int(tap) : 0;
  return cell;
}

template <int MODE>
POOL_FN PoolPlace pool_standing_cell(thread const PoolParams& p, PoolPlace at) {
  return pool_moved(at, at.d, pool_standing<MODE>(at.h, p.h.size),
                    pool_standing<MODE>(at.w, p.w.size));
}

// The cell that has this position in the same plane.
POOL_FN PoolPlace pool_positioned(thread const PoolParams& p, PoolPlace at, pool_index position) {
  at.w = p.rank > 1 ? pool_take_digit(position, p.w.by_size) : int(position);
  at.h = p.rank > 2 ? pool_take_digit(position, p.h.by_size) : p.rank > 1 ? int(position) : 0;
  at.d = p.rank > 2 ? int(position) : 0;
  return at;
}

// The taps of window `o` that lie on the array: from `begin`, every `dilation`, below `end`.
POOL_FN PoolRange pool_taps(thread const PoolAxis& a, int o) {
  if (a.kind == POOL_ADAPTIVE) return pool_share(o, a.size, a.by_out);
  PoolRange taps = {0, a.size};
  if (a.kind == POOL_WHOLE) return taps;
  const int start = o * a.stride - a.before;
  const int skipped = start < 0 ? (a.dilation - 1 - start) / a.dilation : 0;
  taps.begin = start + skipped * a.dilation;
  taps.end = pool_lesser(start + (a.taps - 1) * a.dilation + 1, a.size);
  return taps;
}

// The windows whose span holds cell `i`. With dilation, some of them step over it.
POOL_FN PoolRange pool_windows(thread const PoolAxis& a, int i) {
  if (a.kind == POOL_ADAPTIVE) return pool_share(i, a.out, a.by_size);
  PoolRange windows = {0, 1};
  if (a.kind == POOL_WHOLE) return windows;
  const int earliest_start = i + a.before - (a.taps - 1) * a.dilation;
  windows.begin = earliest_start > 0 ? pool_quotient(earliest_start + a.stride - 1, a.by_stride) : 0;
  windows.end = pool_lesser(pool_quotient(i + a.before, a.by_stride) + 1, a.out);
  return windows;
}

POOL_FN bool pool_steps_over(thread const PoolAxis& a, int o, int i) {
  return a.dilation > 1 && (i + a.before - o * a.stride) % a.dilation != 0;
}

POOL_FN bool pool_steps_over(thread const PoolParams& p, PoolPlace window, PoolPlace cell) {
  return pool_steps_over(p.d, window.d, cell.d) | pool_steps_over(p.h, window.h, cell.h) |
         pool_steps_over(p.w, window.w, cell.w);
}
