// Moves a threadgroup's zone of an array to and from threadgroup memory in 16-byte chunks.
//
// Rows of odd length start anywhere, so chunks follow the addresses and not the rows: the copy
// keeps each element's place within its chunk. A zone of whole rows is one long piece.
#pragma once
#include "common/rows.metal"

struct PoolZone {
  PoolRange samples, d, h, w;
};

// `count` pieces of `length` elements. In the array they are `row_length` apart from `start`; in
// threadgroup memory, `pitch` apart from `lead`.
struct PoolCopy {
  pool_index start, row_length, array_length, first_row, skipped;
  int count, length, lead, pitch;
};

// The zone of work items that this threadgroup takes.
POOL_FN PoolZone pool_group_zone(thread const PoolParams& p, pool_index group) {
  PoolZone zone;
  zone.w.begin = pool_take_digit(group, p.w.by_zones) * p.w.by_items.value;
  zone.h.begin = pool_take_digit(group, p.h.by_zones) * p.h.by_items.value;
  zone.d.begin = pool_take_digit(group, p.d.by_zones) * p.d.by_items.value;
  zone.samples.begin = int(pool_lesser(group * p.zone_samples, pool_index(p.samples)));
  zone.w.end = zone.w.begin + p.w.by_items.value;
  zone.h.end = zone.h.begin + p.h.by_items.value;
  zone.d.end = zone.d.begin + p.d.by_items.value;
  zone.samples.end = pool_lesser(zone.samples.begin + p.zone_samples, p.samples);
  return zone;
}

POOL_FN PoolPlace pool_place_in_zone(thread const PoolParams& p, PoolZone zone, int item) {
  PoolPlace at = pool_place<1>(p, item);
  at.sample += zone.samples.begin;
  at.d += zone.d.begin;
  at.h += zone.h.begin;
  at.w += zone.w.begin;
  return at;
}

POOL_FN PoolRange pool_clipped(int begin, int end, int size) {
  return PoolRange{pool_clamp(begin, 0, size), pool_clamp(end, 0, size)};
}

// The source cells that a range of target cells depends on.
template <typename Forward>
POOL_FN PoolRange pool_reach(Forward, thread const PoolAxis& a, PoolRange targets) {
  const int last = pool_lesser(targets.end, a.out) - 1;
  return pool_clipped(pool_first_tap(a, targets.begin), pool_taps(a, last).end, a.size);
}

POOL_FN PoolRange pool_reach(PoolBackward, thread const PoolAxis& a, PoolRange targets) {
  const int last = pool_lesser(targets.end, a.size) - 1;
  return pool_clipped(pool_windows(a, targets.begin).begin, pool_windows(a, last).end, a.out);
}

template <typename Direction>
POOL_FN PoolZone pool_zone_reach(Direction to, thread const PoolParams& p, PoolZone targets) {
  return PoolZone{targets.samples, pool_reach(to, p.d, targets.d), pool_reach(to, p.h, targets.h),
                  pool_reach(to, p.w, targets.w)};
}

// `depth`, `height` and `width` are the array's. A `pitch` of 0 asks for whole rows.
template <typename E>
POOL_FN PoolCopy pool_copy_of(thread const PoolParams& p, const device E* array, PoolZone zone,
                           int depth, int height, int width, int pitch) {
  constexpr int CHUNK = 16 / sizeof(E);
  const pool_index first_row =
      (pool_index(zone.samples.begin) * depth + zone.d.begin) * height + zone.h.begin;
  const pool_index end_row =
      (pool_index(zone.samples.end - 1) * depth + zone.d.end - 1) * height + zone.h.end;
  const int rows =
      zone.d.end > zone.d.begin && zone.h.end > zone.h.begin ? int(end_row - first_row) : 0;
  const pool_index skipped = pitch ? pool_index(zone.w.begin) * p.channels : 0;
  PoolCopy copy;
  copy.row_length = pool_index(width) * p.channels;
  copy.array_length = pool_index(p.samples) * depth * height * copy.row_length;
  copy.start = rows ? first_row * copy.row_length + skipped : 0;
  copy.count = pitch ? rows : 1;
  copy.length = pitch ? (zone.w.end - zone.w.begin) * p.channels : rows * int(copy.row_length);
  copy.lead = int((copy.start + pool_misalignment<CHUNK>(array)) & (CHUNK - 1));
  copy.first_row = first_row;
  copy.skipped = skipped;
  copy.pitch = pitch ? pitch : int(copy.row_length);
  return copy;
}

template <typename E>
POOL_FN PoolCopy pool_source_copy(thread const PoolParams& p, const device E* array, PoolZone zone) {
  return pool_copy_of(p, array, zone, p.d.source, p.h.source, p.w.source, p.source_pitch);
}

template <typename E>
POOL_FN PoolCopy pool_target_copy(thread const PoolParams& p, const device E* array, PoolZone zone) {
  return pool_copy_of(p, array, zone, p.d.target, p.h.target, p.w.target, p.target_pitch);
}

// Room for the copy, `slot` 16-byte chunks into the group's memory.
template <typename E>
POOL_FN PoolStagedRows<E> pool_stage(PoolThread t, int slot, PoolCopy copy) {
  return PoolStagedRows<E>{(threadgroup E*)(t.memory + slot), copy.first_row,
                           copy.lead - copy.skipped, copy.pitch};
}

// Several pieces are shared out among teams of 32 threads; a single piece has the whole group.
template <typename E>
POOL_FN PoolStagedRows<E> pool_stage_in(PoolThread t, int slot, const device E* array,
                                        PoolCopy copy) {
  const PoolStagedRows<E> rows = pool_stage<E>(t, slot, copy);
  threadgroup E* stage = rows.data;
  constexpr int CHUNK = 16 / sizeof(E);
  const bool several = copy.count > 1;
  const int lane = several ? t.index % 32 : t.index, team = several ? 32 : t.group_size;
  for (int piece = several ? t.index / 32 : 0; piece < copy.count; piece += t.group_size / 32) {
    const int to = copy.lead + piece * copy.pitch;
    const pool_index from = copy.start + piece * copy.row_length;
    const int first = lane * CHUNK - (to & (CHUNK - 1));
    if (from >= CHUNK && from + copy.length + CHUNK <= copy.array_length) {
      POOL_ROLLED
      for (int i = first; i < copy.length; i += team * CHUNK) {
        pool_copy_chunk(stage + (to + i), array + (from + i));
      }
    } else {
      // At the array's own ends a whole chunk would read outside it.
      POOL_ROLLED
      for (int i = first; i < copy.length; i += team * CHUNK) {
        if (i >= 0 && i + CHUNK <= copy.length) {
          pool_copy_chunk(stage + (to + i), array + (from + i));
          continue;
        }
        POOL_ROLLED
        for (int e = i; e < i + CHUNK; e++) {
          if (pool_within(e, copy.length)) stage[to + e] = array[from + e];
        }
      }
    }
  }
  return rows;
}

// Chunks at the ends of a piece are shared with other threadgroups, so they go element by element.
template <typename E, typename Staged>
POOL_FN void pool_stage_out(PoolThread t, device E* array, const threadgroup Staged* stage,
                            PoolCopy copy) {
  constexpr int CHUNK = 16 / sizeof(E);
  const bool several = copy.count > 1;
  const int lane = several ? t.index % 32 : t.index, team = several ? 32 : t.group_size;
  for (int piece = several ? t.index / 32 : 0; piece < copy.count; piece += t.group_size / 32) {
    const int from = copy.lead + piece * copy.pitch;
    const pool_index to = copy.start + piece * copy.row_length;
    const int head = pool_lesser(-from & (CHUNK - 1), copy.length);
    const int tail = copy.length - ((copy.length - head) & (CHUNK - 1));
    POOL_ROLLED
    for (int i = head + lane * CHUNK; i < tail; i += team * CHUNK) {
      const pool_vec<Staged, CHUNK> chunk = *(const threadgroup pool_vec<Staged, CHUNK>*)(stage + (from + i));
      pool_store(array + (to + i), pool_convert(chunk, E()));
    }
    const int edge = lane < head ? lane : tail + lane - head;
    if (edge < copy.length) array[to + edge] = E(stage[from + edge]);
  }
}

// Copies in the cells under a zone of windows, and waits for the whole group's copies.
template <typename E>
POOL_FN PoolStagedRows<E> pool_stage_windows(thread const PoolParams& p, PoolThread t,
                                             const device E* source, PoolZone windows) {
  const PoolZone cells = pool_zone_reach(PoolForward(), p, windows);
  const PoolStagedRows<E> rows = pool_stage_in(t, 0, source, pool_source_copy(p, source, cells));
  pool_barrier();
  return rows;
}
