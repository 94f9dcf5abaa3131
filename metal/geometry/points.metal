// Points in maps, and the cells that each one reads.
//
// An image holds the cells of K::levels maps, one after the other, for each of its heads. Each
// query of a head has K::points points in each map, and its result is their sum. A grid has one
// head, one map, and a point to a query. Axes are in the order of a point's coordinates: across
// comes first.
#pragma once
#include "common/threads.metal"
#include "common/vectors.metal"
#include "transforms/identity.metal"
#include "dialect_math.metal"

enum { POOL_ZEROS, POOL_BORDER, POOL_REFLECTION };
// Where a coordinate's range lies: -1 to 1 from edge to edge or from centre to centre, or 0 to 1.
enum { POOL_EDGES, POOL_CENTRES, POOL_FRACTIONS };

struct PoolPointMap {
  int size[3], start;
};

struct PoolPointParams {
  PoolPointMap maps[8];
  int images, cells, queries, channels;
  int rows, columns, block, blocks, tile;
  PoolDivisor by_heads, by_team, by_band, by_bands, by_rows, by_items, by_tiles;
};

template <typename K>
struct PoolPointBuffers {
  const device typename K::Source* source;
  const device typename K::Coordinate* places;
  const device typename K::Weight* weights;
  const device typename K::Source* cotangents;
  const device int* keys;
  const device int* order;
  const device int* starts;
  const device float* parts;
  device typename K::Target* target;
  device typename K::Coordinate* place_gradients;
  device typename K::Weight* weight_gradients;
  device int* marks;
  device float* partial;
  typename K::Store store;
};

// One head of one image.
struct PoolSample {
  pool_index image;
  int head;
};

POOL_FN PoolSample pool_sample(thread const PoolPointParams& p, pool_index number) {
  const int head = pool_take_digit(number, p.by_heads);
  return PoolSample{number, head};
}

// In an array whose images each hold `count` items, which are cells or queries.
template <typename K>
POOL_FN pool_index pool_item_offset(thread const PoolPointParams& p, PoolSample s, int count,
                                    int item, int channel) {
  if (!K::channels_last) return (s.image * p.channels + channel) * count + item;
  return ((s.image * count + item) * p.by_heads.value + s.head) * p.channels + channel;
}

// A sample's points are numbered by (query, level, point).
template <typename K>
POOL_FN pool_index pool_point_offset(thread const PoolPointParams& p, PoolSample s, int point) {
  constexpr uint EACH = K::levels * K::points;
  const pool_index query = s.image * p.queries + int(uint(point) / EACH);
  return (query * p.by_heads.value + s.head) * int(EACH) + int(uint(point) % EACH);
}

template <typename K>
POOL_FN int pool_query_of(int point) {
  return int(uint(point) / uint(K::levels * K::points));
}

// These select, since an index would put the maps in memory.
template <typename K>
POOL_FN PoolPointMap pool_map_of_point(thread const PoolPointParams& p, int point) {
  const int number = int(uint(point) / uint(K::points) % uint(K::levels));
  PoolPointMap map = p.maps[0];
  POOL_UNROLL
  for (int i = 1; i < K::levels; i++) {
    if (number == i) map = p.maps[i];
  }
  return map;
}

template <typename K>
POOL_FN PoolPointMap pool_map_of_cell(thread const PoolPointParams& p, int cell) {
  PoolPointMap map = p.maps[0];
  POOL_UNROLL
  for (int i = 1; i < K::levels; i++) {
    if (cell >= p.maps[i].start) map = p.maps[i];
  }
  return map;
}

// NaN gives `low`.
POOL_FN float pool_between(float x, float low, float high) {
  return pool_lesser(x > low ? x : low, high);
}

// A position in cells, and its derivative by the coordinate.
struct PoolPosition {
  float at, slope;
};

// Where the padding sends a position. A slope ends on the first cell and on the last.
template <typename K>
POOL_FN PoolPosition pool_padded(PoolPosition x, int size) {
  if (K::padding == POOL_ZEROS) return x;
  const float last = float(size - 1);
  if (K::padding == POOL_REFLECTION) {
    const float low = K::range == POOL_CENTRES ? 0.0f : -0.5f, span = last - 2.0f * low;
    const float distance = pool_abs(x.at - low), flips = pool_floor(distance / span);
    const bool back = flips != 2.0f * pool_floor(0.5f * flips);
    const float rest = distance - flips * span;
    x.slope = back != (x.at < low) ? -x.slope : x.slope;
    x.at = (back ? span - rest : rest) + low;
  }
  return PoolPosition{pool_between(x.at, 0.0f, last), x.at > 0.0f && x.at < last ? x.slope : 0.0f};
}

// Any coordinate gives a position that an int holds. NaN counts as minus infinity.
template <typename K>
POOL_FN PoolPosition pool_position(float coordinate, int size) {
  constexpr float FARTHEST = 33554432.0f;
  const float cells = float(K::range == POOL_CENTRES ? size - 1 : size);
  const float scale = K::range == POOL_FRACTIONS ? cells : 0.5f * cells;
  const float shifted = K::range == POOL_FRACTIONS ? coordinate : coordinate + 1.0f;
  // Rounded on its own, as the plain form's is, since it decides which cells are read.
  const float product = pool_get(pool_multiply(pool_splat<1>(shifted), pool_splat<1>(scale)), 0);
  const float at = K::range == POOL_CENTRES ? product : product - 0.5f;
  if (K::padding == POOL_REFLECTION) {
    const bool near = pool_abs(at) < FARTHEST;
    return PoolPosition{near ? at : 0.0f, near ? scale : 0.0f};
  }
  const bool clipped = K::padding == POOL_BORDER && K::taps < 4;
  return PoolPosition{clipped ? at : pool_between(at, -4.0f, float(size + 4)), scale};
}

// A point's taps along one axis. One that is not `real` is padding, and its cell is outside.
template <int TAPS>
struct PoolAxisTaps {
  int cell[TAPS];
  float weight[TAPS], slope[TAPS];
  bool real[TAPS];
};

template <typename K>
POOL_FN PoolAxisTaps<K::taps> pool_axis_taps(float coordinate, int size) {
  constexpr float A = -0.75f;
  PoolPosition x = pool_position<K>(coordinate, size);
  if (K::taps < 4) x = pool_padded<K>(x, size);  // a cubic pads each tap instead
  const float whole = K::taps == 1 ? pool_rint(x.at) : pool_floor(x.at), part = x.at - whole;
  PoolAxisTaps<K::taps> taps;
  POOL_UNROLL
  for (int i = 0; i < K::taps; i++) {
    const bool before = 2 * i < K::taps;
    float weight = K::taps == 1 ? 1.0f : before ? 1.0f - part : part, slope = -1.0f;
    int cell = int(whole) + i;
    if (K::taps == 4) {
      const float d = before ? part + float(1 - i) : float(i - 1) - part;
      const bool inner = i == 1 || i == 2;
      weight = inner ? ((A + 2.0f) * d - (A + 3.0f)) * d * d + 1.0f
                     : ((A * d - 5.0f * A) * d + 8.0f * A) * d - 4.0f * A;
      slope = inner ? (3.0f * (A + 2.0f) * d - 2.0f * (A + 3.0f)) * d
                    : (3.0f * A * d - 10.0f * A) * d + 8.0f * A;
      cell = int(pool_padded<K>(PoolPosition{whole + float(i - 1), 0.0f}, size).at);
    }
    const bool inside = K::padding != POOL_ZEROS && (i == 0 || K::taps == 4);
    taps.real[i] = inside || pool_within(cell, size);
    taps.cell[i] = cell;
    taps.weight[i] = weight;
    taps.slope[i] = (before ? slope : -slope) * x.slope;
  }
  return taps;
}

// What is stored of a point.
template <typename K>
struct PoolPoint {
  float coordinate[K::rank], weight;
};

template <typename K>
POOL_FN PoolPoint<K> pool_read_point(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                                     PoolSample s, int number) {
  const pool_index offset = pool_point_offset<K>(p, s, number);
  PoolPoint<K> point;
  POOL_UNROLL
  for (int a = 0; a < K::rank; a++) point.coordinate[a] = float(b.places[offset * K::rank + a]);
  point.weight = K::weighted ? float(b.weights[offset]) : 1.0f;
  return point;
}

// The K::corners cells that a point reads: each takes one tap along each axis.
template <typename K>
struct PoolFootprint {
  PoolAxisTaps<K::taps> axis[K::rank];
  PoolPointMap map;
};

struct PoolCorner {
  int cell;
  float weight;
  bool real;
};

template <typename K>
POOL_FN PoolFootprint<K> pool_footprint(PoolPoint<K> point, PoolPointMap map) {
  PoolFootprint<K> f;
  f.map = map;
  POOL_UNROLL
  for (int a = 0; a < K::rank; a++) f.axis[a] = pool_axis_taps<K>(point.coordinate[a], map.size[a]);
  return f;
}

template <typename K>
POOL_FN int pool_tap_of(int corner, int axis) {
  return corner >> (K::taps / 2 * axis) & (K::taps - 1);
}

// With `sloped` an axis, the weight is differentiated by that coordinate.
template <typename K>
POOL_FN PoolCorner pool_corner(thread const PoolFootprint<K>& f, int number, int sloped = -1) {
  PoolCorner corner = {0, 1.0f, true};
  POOL_UNROLL
  for (int a = K::rank - 1; a >= 0; a--) {
    const int tap = pool_tap_of<K>(number, a);
    corner.cell = corner.cell * f.map.size[a] + f.axis[a].cell[tap];
    corner.weight *= a == sloped ? f.axis[a].slope[tap] : f.axis[a].weight[tap];
    corner.real = corner.real && f.axis[a].real[tap];
  }
  corner.cell += f.map.start;
  return corner;
}

// The first cell that a point reads and the one after its last, which is 0 if it reads none. Along
// each axis, all that it reads lie within K::taps cells from the first.
template <typename K>
POOL_FN PoolRange pool_cells_read(thread const PoolFootprint<K>& f) {
  PoolRange cells = {0, 0};
  bool reads = true;
  POOL_UNROLL
  for (int a = K::rank - 1; a >= 0; a--) {
    int low = f.axis[a].cell[0], high = low;
    bool any = false;
    POOL_UNROLL
    for (int i = 0; i < K::taps; i++) {
      const int cell = f.axis[a].cell[i];
      low = pool_lesser(low, cell), high = cell > high ? cell : high;
      any = any || f.axis[a].real[i];
    }
    const int size = f.map.size[a];
    cells.begin = cells.begin * size + pool_clamp(low, 0, size - 1);
    cells.end = cells.end * size + pool_clamp(high, 0, size - 1);
    reads = reads && any;
  }
  return PoolRange{f.map.start + cells.begin, reads ? f.map.start + cells.end + 1 : 0};
}

// A thread's share of an array whose items lie in rows and columns. Threads go down bands of
// columns, so that a group covers a patch and its points share cache lines.
struct PoolSeat {
  PoolSample sample;
  int row, column, lane;
  bool real;
};

// A team shares an item's channels. Its threads are neighbours if the channels are.
template <typename K>
POOL_FN PoolSeat pool_seat(thread const PoolPointParams& p, pool_index number,
                           bool has_lane = true) {
  PoolSeat seat = {};
  if (has_lane && K::channels_last) seat.lane = pool_take_digit(number, p.by_team);
  seat.sample.head = pool_take_digit(number, p.by_heads);
  seat.column = pool_take_digit(number, p.by_band);
  seat.row = pool_take_digit(number, p.by_rows) * K::rows;
  seat.column += pool_take_digit(number, p.by_bands) * p.by_band.value;
  if (has_lane && !K::channels_last) seat.lane = pool_take_digit(number, p.by_team);
  seat.sample.image = number;
  seat.real = number < p.images && seat.column < p.columns;
  return seat;
}

// The first channel of a thread's vector number `i`, of K::batch. It may lie beyond the last.
template <typename K>
POOL_FN int pool_own_channel(thread const PoolPointParams& p, int lane, int i) {
  return K::channels_last ? (lane + i * p.by_team.value) * K::lanes : lane * K::batch + i;
}

template <typename K>
struct PoolChannelSums {
  float lane[K::batch][K::lanes];
};

template <typename K>
struct PoolChannels {
  pool_vec<typename K::Source, K::lanes> vector[K::batch];
};

// An item that is not `real` reads as zeros. With K::ragged, the last thread of a team has fewer
// vectors, and reads the last one again.
template <typename K>
POOL_FN PoolChannels<K> pool_read_channels(thread const PoolPointParams& p,
                                           const device typename K::Source* array, PoolSample s,
                                           int count, int item, bool real, int lane,
                                           int skipped = 0) {
  PoolChannels<K> read = {};
  if (!real) return read;
  const int own = skipped + pool_own_channel<K>(p, lane, 0), last = p.channels - K::lanes;
  const int first = K::ragged ? pool_lesser(own, last) : own;
  const device typename K::Source* from = array + pool_item_offset<K>(p, s, count, item, first);
  POOL_UNROLL
  for (int i = 0; i < K::batch; i++) {
    const int further = pool_own_channel<K>(p, 0, i);
    const pool_index channels = K::ragged ? pool_lesser(further, last - first) : further;
    read.vector[i] = pool_load<K::lanes>(from + channels * (K::channels_last ? 1 : count));
  }
  return read;
}

// The channels of each cell that a point reads. All the loads start before any is waited for.
template <typename K>
struct PoolCorners {
  PoolChannels<K> corner[K::corners];
};

template <typename K>
POOL_FN PoolCorners<K> pool_read_corners(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                                         PoolSample s, thread const PoolFootprint<K>& f, int lane,
                                         int skipped = 0) {
  PoolCorners<K> read;
  POOL_UNROLL
  for (int k = 0; k < K::corners; k++) {
    const PoolCorner at = pool_corner(f, k);
    read.corner[k] =
        pool_read_channels<K>(p, b.source, s, p.cells, at.cell, at.real, lane, skipped);
  }
  return read;
}

template <typename K>
POOL_FN void pool_add_channels(thread PoolChannelSums<K>& sums, PoolChannels<K> read,
                               float weight) {
  POOL_UNROLL
  for (int i = 0; i < K::batch; i++) {
    POOL_UNROLL
    for (int c = 0; c < K::lanes; c++)
      sums.lane[i][c] += weight * float(pool_get(read.vector[i], c));
  }
}

template <typename K, typename E>
POOL_FN void pool_store_channels(thread const PoolPointParams& p, PoolPointBuffers<K> b,
                                 device E* array, PoolSeat seat, int count,
                                 thread const PoolChannelSums<K>& sums) {
  const PoolSample s = seat.sample;
  const int item = seat.row * p.columns + seat.column;
  POOL_UNROLL
  for (int i = 0; i < K::batch; i++) {
    const int channel = pool_own_channel<K>(p, seat.lane, i);
    if (K::ragged && channel >= p.channels) continue;
    pool_vec<float, K::lanes> values;
    POOL_UNROLL
    for (int c = 0; c < K::lanes; c++) pool_set(values, c, sums.lane[i][c]);
    PoolSite site = {
        {s.image * p.channels + channel, 0, seat.row, seat.column, 0}, 1, p.rows, p.columns, 1};
    if (K::channels_last) {
      site.at.sample = s.image, site.at.channel = s.head * p.channels + channel;
      site.channels = p.by_heads.value * p.channels;
    }
    pool_store_through<false>(b.store, site,
                              array + pool_item_offset<K>(p, s, count, item, channel), values);
  }
}
