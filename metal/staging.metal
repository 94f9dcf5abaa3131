// Moves a threadgroup's box of an array to and from threadgroup memory in 16-byte chunks.
//
// Rows of odd length start anywhere, so chunks follow the addresses and not the rows: the copy
// keeps each element's place within its chunk. A box of whole rows is one long run.

struct PoolBox {
  PoolRange samples, d, h, w;
};

// `count` runs of `length` elements. In the array they are `row_length` apart from `start`; in
// threadgroup memory, `rows.pitch` apart from `lead`.
struct PoolRuns {
  POOL_OFFSET start, row_length, array_length;
  int count, length, lead;
  PoolRows rows;
};

// The box of work items that this threadgroup takes.
POOL_FN PoolBox pool_group_box(thread const PoolParams& p, POOL_ITEM group) {
  PoolBox box;
  box.w.begin = pool_take_digit(group, p.w.by_boxes) * p.w.by_items.value;
  box.h.begin = pool_take_digit(group, p.h.by_boxes) * p.h.by_items.value;
  box.d.begin = pool_take_digit(group, p.d.by_boxes) * p.d.by_items.value;
  box.samples.begin = int(pool_lesser(group * p.box_samples, POOL_ITEM(p.samples)));
  box.w.end = box.w.begin + p.w.by_items.value;
  box.h.end = box.h.begin + p.h.by_items.value;
  box.d.end = box.d.begin + p.d.by_items.value;
  box.samples.end = pool_lesser(box.samples.begin + p.box_samples, p.samples);
  return box;
}

POOL_FN PoolPlace pool_place_in_box(thread const PoolParams& p, PoolBox box, int item) {
  PoolPlace at = pool_place(p, item);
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
POOL_FN PoolRange pool_reach(thread const PoolAxis& a, PoolRange targets) {
  const int last = pool_lesser(targets.end, pool_target_size(a)) - 1;
#if POOL_BACKWARD
  return pool_clipped(pool_windows(a, targets.begin).begin, pool_windows(a, last).end, a.out);
#else
  const int begin = pool_taps_between(a, targets.begin, -a.before, a.size).begin;
  return pool_clipped(begin, pool_taps(a, last).end, a.size);
#endif
}

// `depth`, `height` and `width` are the array's. A `pitch` of 0 asks for whole rows.
template <typename E>
POOL_FN PoolRuns pool_runs(thread const PoolParams& p, const device E* array, PoolBox box,
                           int depth, int height, int width, int pitch) {
  constexpr int CHUNK = 16 / sizeof(E);
  const POOL_OFFSET first_row =
      (POOL_OFFSET(box.samples.begin) * depth + box.d.begin) * height + box.h.begin;
  const POOL_OFFSET end_row =
      (POOL_OFFSET(box.samples.end - 1) * depth + box.d.end - 1) * height + box.h.end;
  const int rows = box.d.end > box.d.begin && box.h.end > box.h.begin ? int(end_row - first_row) : 0;
  const POOL_OFFSET skipped = pitch ? POOL_OFFSET(box.w.begin) * p.channels : 0;
  PoolRuns runs;
  runs.row_length = POOL_OFFSET(width) * p.channels;
  runs.array_length = POOL_OFFSET(p.samples) * depth * height * runs.row_length;
  runs.start = rows ? first_row * runs.row_length + skipped : 0;
  runs.count = pitch ? rows : 1;
  runs.length = pitch ? (box.w.end - box.w.begin) * p.channels : rows * int(runs.row_length);
  runs.lead = int((runs.start + pool_misalignment<CHUNK>(array)) & (CHUNK - 1));
  runs.rows.first_row = first_row;
  runs.rows.origin = runs.lead - skipped;
  runs.rows.pitch = pitch ? pitch : int(runs.row_length);
  return runs;
}

template <typename E>
POOL_FN PoolRuns pool_source_runs(thread const PoolParams& p, const device E* array, PoolBox box) {
  return pool_runs(p, array, box, pool_source_size(p.d), pool_source_size(p.h),
                   pool_source_size(p.w), p.source_pitch);
}

// Several runs are shared out among teams of 32 threads; a single run has the whole group.
template <typename E>
POOL_FN PoolRows pool_stage_in(threadgroup E* stage, const device E* array, PoolRuns runs,
                               PoolThread t) {
  constexpr int CHUNK = 16 / sizeof(E);
  const bool several = runs.count > 1;
  const int lane = several ? t.index % 32 : t.index, team = several ? 32 : t.group_size;
  for (int run = several ? t.index / 32 : 0; run < runs.count; run += t.group_size / 32) {
    const int to = runs.lead + run * runs.rows.pitch;
    const POOL_OFFSET from = runs.start + run * runs.row_length;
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
  return runs.rows;
}

// Chunks at the ends of a run are shared with other threadgroups, so they go element by element.
template <typename E>
POOL_FN void pool_stage_out(device E* array, const threadgroup E* stage, PoolRuns runs,
                            PoolThread t) {
  constexpr int CHUNK = 16 / sizeof(E);
  const bool several = runs.count > 1;
  const int lane = several ? t.index % 32 : t.index, team = several ? 32 : t.group_size;
  for (int run = several ? t.index / 32 : 0; run < runs.count; run += t.group_size / 32) {
    const int from = runs.lead + run * runs.rows.pitch;
    const POOL_OFFSET to = runs.start + run * runs.row_length;
    const int head = pool_lesser(-from & (CHUNK - 1), runs.length);
    const int tail = runs.length - ((runs.length - head) & (CHUNK - 1));
    POOL_ROLLED
    for (int i = head + lane * CHUNK; i < tail; i += team * CHUNK) {
      pool_store(array + (to + i), *(const threadgroup pool_vec<E, CHUNK>*)(stage + (from + i)));
    }
    const int edge = lane < head ? lane : tail + lane - head;
    if (edge < runs.length) array[to + edge] = stage[from + edge];
  }
}

// Copies in the cells under a box of windows, and waits for the whole group's copies.
POOL_FN PoolViews pool_stage_windows(thread const PoolParams& p, PoolBuffers b, PoolThread t,
                                     PoolBox windows) {
  const PoolBox cells = {windows.samples, pool_reach(p.d, windows.d), pool_reach(p.h, windows.h),
                         pool_reach(p.w, windows.w)};
  threadgroup POOL_SOURCE* stage = (threadgroup POOL_SOURCE*)t.memory;
  PoolViews v = {};
  v.source = stage;
  v.source_rows = pool_stage_in(stage, b.source, pool_source_runs(p, b.source, cells), t);
  pool_barrier();
  return v;
}
