// The arguments of every variant, and where windows lie.
//
// An array is samples of (d, h, w, channels). Channels-first arrays have one channel and a sample
// for each plane; 1-D and 2-D arrays have unit axes in front. Going forward the source is the full
// array and the target is the pooled one; going backward they swap.
//
// The planner's types: POOL_OFFSET (an element offset), POOL_ITEM (a count of threads) and
// POOL_POSITION (a place in one plane) are each int, or pool_long when the problem needs it.

#define POOL_SLIDING 0
#define POOL_ADAPTIVE 1
#define POOL_WHOLE 2

// Division by a number that is fixed for the launch, as a multiplication and a shift.
struct PoolDivisor {
  int value, multiplier, shift;
};

struct PoolAxis {
  int kind, size, out, taps, stride, dilation, before;
  int counted_begin, counted_end;  // what an average's divisor counts
  PoolDivisor by_size, by_out;
  PoolDivisor by_items;  // the work items along this axis, in the grid or in one box
  PoolDivisor by_boxes;
};

// The launcher assigns the fields that a variant reads. Those it assigns from literals are
// compile-time constants once everything is inlined.
struct PoolParams {
  PoolAxis d, h, w;
  int samples, channels;
  PoolDivisor by_vectors;       // channels / POOL_LANES
  int divisor_bits, gain_bits;  // floats

  // Direct: the source's strides in elements. Its samples may lie along two axes.
  pool_long stride_outer, stride_inner, stride_d, stride_h, stride_w, stride_channel;
  PoolDivisor by_inner;

  // Tiles: the source row and column of the first tile are minus these.
  int shift_h, shift_w;

  // Boxes: offsets in threadgroup memory count 16-byte chunks, pitches count elements.
  int box_samples, source_pitch, target_pitch, key_offset, target_offset, tags_offset;

  // Reduce: see reduce.metal.
  PoolDivisor by_adjacent, by_team, by_columns, by_parts;
  int items_per_group, row_lanes;
};

struct PoolBuffers {
  const device POOL_SOURCE* source;
  const device POOL_KEY* key;     // shaped like the source: indices, maxima or partial tags
  const device POOL_TARGET* cells;  // the pool's input, when the gradient of ties is split
  device POOL_TARGET* target;
  device POOL_TAG* tags;  // shaped like the target: indices or counts of ties
};

struct PoolThread {
  POOL_ITEM group, groups;
  int index, group_size;
  threadgroup uint4* memory;
};

struct PoolPlace {
  POOL_ITEM sample;
  int d, h, w, channel;
};

struct PoolRange {
  int begin, end;
};

template <typename I>
POOL_FN I pool_lesser(I a, I b) {
  return a < b ? a : b;
}

POOL_FN int pool_clamp(int x, int low, int high) {
  return pool_lesser(x < low ? low : x, high);
}

POOL_FN bool pool_within(int position, int size) {
  return uint(position) < uint(size);
}

POOL_FN int pool_quotient(int n, PoolDivisor by) {
  return int((pool_mulhi(uint(n), uint(by.multiplier)) + uint(n)) >> by.shift);
}

POOL_FN pool_long pool_quotient(pool_long n, PoolDivisor by) {
  return n / by.value;
}

// Takes the lowest digit off a mixed-radix number.
template <typename I>
POOL_FN int pool_take_digit(thread I& number, PoolDivisor radix) {
  const I rest = pool_quotient(number, radix);
  const int digit = int(number - rest * radix.value);
  number = rest;
  return digit;
}

template <typename I>
POOL_FN PoolPlace pool_place(thread const PoolParams& p, I item) {
  PoolPlace at;
  at.channel = pool_take_digit(item, p.by_vectors) * POOL_LANES;
  at.w = pool_take_digit(item, p.w.by_items);
  at.h = pool_take_digit(item, p.h.by_items);
  at.d = pool_take_digit(item, p.d.by_items);
  at.sample = item;
  return at;
}

POOL_FN POOL_ITEM pool_thread_item(PoolThread t) {
  return t.group * t.group_size + t.index;
}

POOL_FN int pool_source_size(thread const PoolAxis& a) { return POOL_BACKWARD ? a.out : a.size; }
POOL_FN int pool_target_size(thread const PoolAxis& a) { return POOL_BACKWARD ? a.size : a.out; }

POOL_FN POOL_OFFSET pool_source_row(thread const PoolParams& p, POOL_ITEM sample, int d, int h) {
  return (POOL_OFFSET(sample) * pool_source_size(p.d) + d) * pool_source_size(p.h) + h;
}

POOL_FN POOL_OFFSET pool_target_row(thread const PoolParams& p, POOL_ITEM sample, int d, int h) {
  return (POOL_OFFSET(sample) * pool_target_size(p.d) + d) * pool_target_size(p.h) + h;
}

POOL_FN POOL_OFFSET pool_source_offset(thread const PoolParams& p, PoolPlace at) {
  const POOL_OFFSET row = pool_source_row(p, at.sample, at.d, at.h);
  return (row * pool_source_size(p.w) + at.w) * p.channels + at.channel;
}

POOL_FN POOL_OFFSET pool_target_offset(thread const PoolParams& p, PoolPlace at) {
  const POOL_OFFSET row = pool_target_row(p, at.sample, at.d, at.h);
  return (row * pool_target_size(p.w) + at.w) * p.channels + at.channel;
}

POOL_FN POOL_OFFSET pool_target_elements(thread const PoolParams& p) {
  return pool_target_row(p, p.samples, 0, 0) * pool_target_size(p.w) * p.channels;
}

POOL_FN POOL_POSITION pool_position(thread const PoolParams& p, int d, int h, int w) {
  return (POOL_POSITION(d) * p.h.size + h) * p.w.size + w;
}

// Share `i` of `whole` things cut into `parts`, rounded outwards.
POOL_FN PoolRange pool_share(int i, int whole, PoolDivisor parts) {
  const POOL_ITEM begin = POOL_ITEM(i) * whole;
  const PoolRange share = {int(pool_quotient(begin, parts)),
                           int(pool_quotient(begin + whole + parts.value - 1, parts))};
  return share;
}

// The taps of window `o` that lie in [low, high): from `begin`, every `dilation`, below `end`.
POOL_FN PoolRange pool_taps_between(thread const PoolAxis& a, int o, int low, int high) {
  if (a.kind == POOL_ADAPTIVE) return pool_share(o, a.size, a.by_out);
  PoolRange taps = {0, a.size};
  if (a.kind == POOL_WHOLE) return taps;
  const int start = o * a.stride - a.before;
  const int skipped = start < low ? (low - start + a.dilation - 1) / a.dilation : 0;
  taps.begin = start + skipped * a.dilation;
  taps.end = pool_lesser(start + (a.taps - 1) * a.dilation + 1, high);
  return taps;
}

POOL_FN PoolRange pool_taps(thread const PoolAxis& a, int o) {
  return pool_taps_between(a, o, 0, a.size);
}

// At least 1, so that a window wholly in padding averages to 0.
POOL_FN float pool_counted_taps(thread const PoolAxis& a, int o) {
  const PoolRange taps = pool_taps_between(a, o, a.counted_begin, a.counted_end);
  return float(taps.end > taps.begin ? (taps.end - taps.begin - 1) / a.dilation + 1 : 1);
}

POOL_FN float pool_divisor(thread const PoolParams& p, int d, int h, int w) {
  if (POOL_FIXED_DIVISOR) return pool_from_bits(p.divisor_bits);
  return pool_counted_taps(p.d, d) * pool_counted_taps(p.h, h) * pool_counted_taps(p.w, w);
}

// The windows whose span holds cell `i`. With dilation, some of them step over it.
POOL_FN PoolRange pool_windows(thread const PoolAxis& a, int i) {
  if (a.kind == POOL_ADAPTIVE) return pool_share(i, a.out, a.by_size);
  PoolRange windows = {0, 1};
  if (a.kind == POOL_WHOLE) return windows;
  const int earliest_start = i + a.before - (a.taps - 1) * a.dilation;
  windows.begin = earliest_start > 0 ? (earliest_start + a.stride - 1) / a.stride : 0;
  windows.end = pool_lesser((i + a.before) / a.stride + 1, a.out);
  return windows;
}

POOL_FN bool pool_steps_over(thread const PoolAxis& a, int o, int i) {
  return a.dilation > 1 && (i + a.before - o * a.stride) % a.dilation != 0;
}
