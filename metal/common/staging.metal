// Moves a threadgroup's box of an array to and from threadgroup memory in 16-byte chunks.
//
// Rows of odd length start anywhere, so chunks follow the addresses and not the rows: the copy
// keeps each element's place within its chunk. A box of whole rows is one long run.
#pragma once
#include "common/rows.metal"

struct PoolBox {
  PoolRange samples, d, h, w;
};

// `count` runs of `length` elements. In the array they are `row_length` apart from `start`; in
// threadgroup memory, `pitch` apart from `lead`.
struct PoolRuns {
  pool_index start, row_length, array_length, first_row, skipped;
  int count, length, lead, pitch;
};

// The box of work items that this threadgroup takes.
POOL_FN PoolBox pool_group_box(thread const PoolParams& p, pool_index group) {
  PoolBox box;
  box.w.begin = pool_take_digit(group, p.w.by_boxes) * p.w.by_items.value;
  box.h.begin = pool_take_digit(group, p.h.by_boxes) * p.h.by_items.value;
  box.d.begin = pool_take_digit(group, p.d.by_boxes) * p.d.by_items.value;
  box.samples.begin = int(pool_lesser(group * p.box_samples, pool_index(p.samples)));
  box.w.end = box.w.begin + p.w.by_items.value;
  box.h.end = box.h.begin + p.h.by_items.value;
  box.d.end = box.d.begin + p.d.by_items.value;
  box.samples.end = pool_lesser(box.samples.begin + p.box_samples, p.samples);
  return box;
}

POOL_FN PoolPlace pool_place_in_box(thread const PoolParams& p, PoolBox box, int item) {
  PoolPlace at = pool_place<1>(p, item);
  at.sample += box.samples.begin;
  at.d += box.d.begin;
  at.h += box.h.begin;
  at.w += box.w.begin;
  return at;
}

POOL_FN PoolRange pool_clipped(int begin, int end, int size) {
  const PoolRange range = {pool_clamp(begin, 0, size), pool_clamp(end, 0, size)};
  return range;
}

// The source cells that a range of target cells depends on.
POOL_FN PoolRange pool_reach(PoolForward, thread const PoolAxis& a, PoolRange targets) {
  const int last = pool_lesser(targets.end, a.out) - 1;
  return pool_clipped(pool_first_tap(a, targets.begin), pool_taps(a, last).end, a.size);
}

POOL_FN PoolRange pool_reach(PoolBackward, thread const PoolAxis& a, PoolRange targets) {
  const int last = pool_lesser(targets.end, a.size) - 1;
  return pool_clipped(pool_windows(a, targets.begin).begin, pool_windows(a, last).end, a.out);
}

// `depth`, `height` and `width` are the array's. A `pitch` of 0 asks for whole rows.
template <typename E>
POOL_FN PoolRuns pool_runs(thread const PoolParams& p, const device E* array, PoolBox box,
                           int depth, int height, int width, int pitch) {
  constexpr int CHUNK = 16 / sizeof(E);
  const pool_index first_row =
      (pool_index(box.samples.begin) * depth + box.d.begin) * height + box.h.begin;
  const pool_index end_row =
      (pool_index(box.samples.end - 1) * depth + box.d.end - 1) * height + box.h.end;
  const int rows = box.d.end > box.d.begin && box.h.end > box.h.begin ? int(end_row - first_row) : 0;
  const pool_index skipped = pitch ? pool_index(box.w.begin) * p.channels : 0;
  PoolRuns runs;
  runs.row_length = pool_index(width) * p.channels;
  runs.array_length = pool_index(p.samples) * depth * height * runs.row_length;
  runs.start = rows ? first_row * runs.row_length + skipped : 0;
  runs.count = pitch ? rows : 1;
  runs.length = pitch ? (box.w.end - box.w.begin) * p.channels : rows * int(runs.row_length);
  runs.lead = int((runs.start + pool_misalignment<CHUNK>(array)) & (CHUNK - 1));
  runs.first_row = first_row;
  runs.skipped = skipped;
  runs.pitch = pitch ? pitch : int(runs.row_length);
  return runs;
}

template <typename E>
POOL_FN PoolRuns pool_source_runs(thread const PoolParams& p, const device E* array, PoolBox box) {
  return pool_runs(p, array, box, p.d.source, p.h.source, p.w.source, p.source_pitch);
}

template <typename E>
POOL_FN PoolRuns pool_target_runs(thread const PoolParams& p, const device E* array, PoolBox box) {
  return pool_runs(p, array, box, p.d.target, p.h.target, p.w.target, p.target_pitch);
}

// Room for the runs, `slot` 16-byte chunks into the group's memory.
template <typename E>
POOL_FN PoolStagedRows<E> pool_stage(PoolThread t, int slot, PoolRuns runs) {
  const PoolStagedRows<E> rows = {(threadgroup E*)(t.memory + slot), runs.first_row,
                                  runs.lead - runs.skipped, runs.pitch};
  return rows;
}

// Several runs are shared out among teams of 32 threads; a single run has the whole group.
template <typename E>
POOL_FN PoolStagedRows<E> pool_stage_in(PoolThread t, int slot, const device E* array,
                                        PoolRuns runs) {
  const PoolStagedRows<E> rows = pool_stage<E>(t, slot, runs);
  threadgroup E* stage = rows.data;
  constexpr int CHUNK = 16 / sizeof(E);
  const bool several = runs.count > 1;
  const int lane = several ? t.index % 32 : t.index, team = several ? 32 : t.group_size;
  for (int run = several ? t.index / 32 : 0; run < runs.count; run += t.group_size / 32) {
    const int to = runs.lead + run * runs.pitch;
    const pool_index from = runs.start + run * runs.row_length;
    const int first = lane * CHUNK - (to & (CHUNK - 1));
    if (from >= CHUNK && from + runs.length + CHUNK <= runs.array_length) {
      POOL_ROLLED
      for (int i = first; i < runs.length; i += team * CHUNK) {
        pool_copy_chunk(stage + (to + i), array + (from + i));
      }
    } else {
      // At the array's own ends a whole chunk would read outside it.
      POOL_ROLLED
      for (int i = first; i < runs.length; i += team * CHUNK) {
        if (i >= 0 && i + CHUNK <= runs.length) {
          pool_copy_chunk(stage + (to + i), array + (from + i));
          continue;
        }
        POOL_ROLLED
        for (int e = i; e < i + CHUNK; e++) {
          if (pool_within(e, runs.length)) stage[to + e] = array[from + e];
        }
      }
    }
  }
  return rows;
}

// Chunks at the ends of a run are shared with other threadgroups, so they go element by element.
template <typename E, typename Staged>
POOL_FN void pool_stage_out(PoolThread t, device E* array, const threadgroup Staged* stage,
                            PoolRuns runs) {
  constexpr int CHUNK = 16 / sizeof(E);
  const bool several = runs.count > 1;
  const int lane = several ? t.index % 32 : t.index, team = several ? 32 : t.group_size;
  for (int run = several ? t.index / 32 : 0; run < runs.count; run += t.group_size / 32) {
    const int from = runs.lead + run * runs.pitch;
    const pool_index to = runs.start + run * runs.row_length;
    const int head = pool_lesser(-from & (CHUNK - 1), runs.length);
    const int tail = runs.length - ((runs.length - head) & (CHUNK - 1));
    POOL_ROLLED
    for (int i = head + lane * CHUNK; i < tail; i += team * CHUNK) {
      const pool_vec<Staged, CHUNK> chunk = *(const threadgroup pool_vec<Staged, CHUNK>*)(stage + (from + i));
      pool_store(array + (to + i), pool_convert(chunk, E()));
    }
    const int edge = lane < head ? lane : tail + lane - head;
    if (edge < runs.length) array[to + edge] = E(stage[from + edge]);
  }
}

// Copies in the cells under a box of windows, and waits for the whole group's copies.
template <typename E>
POOL_FN PoolStagedRows<E> pool_stage_windows(thread const PoolParams& p, PoolThread t,
                                             const device E* source, PoolBox windows) {
  const PoolForward forward = {};
  const PoolBox cells = {windows.samples, pool_reach(forward, p.d, windows.d),
                         pool_reach(forward, p.h, windows.h), pool_reach(forward, p.w, windows.w)};
  const PoolStagedRows<E> rows = pool_stage_in(t, 0, source, pool_source_runs(p, source, cells));
  pool_barrier();
  return rows;
}
