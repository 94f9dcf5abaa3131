// A thread computes a tile of POOL_TILE_H x POOL_TILE_W target cells, POOL_LANES channels deep,
// from the patch of POOL_SPAN_H x POOL_SPAN_W source cells under it. This file reads patches and
// writes tiles, in one of three ways:
//
//   vector        a cell is one wide load, across channels
//   POOL_CHUNKED  a cell has all the channels, and wide loads run along the row
//   POOL_STAGED   a cell is one element, in threadgroup memory

#define POOL_ROW_LANES (POOL_TILE_W * POOL_LANES)

// `at` counts tiles along h and w. This is the first column of the tile's patch.
POOL_FN int pool_patch_column(thread const PoolParams& p, PoolPlace at) {
  return at.w * POOL_STEP_W - p.shift_w;
}

#if POOL_CHUNKED
// Every patch starts this far into a chunk, because the step is a whole number of chunks.
#define POOL_LEAD ((-(POOL_SHIFT_W) * POOL_LANES) & (POOL_READ_WIDTH - 1))
#define POOL_CHUNKS ((POOL_LEAD + POOL_SPAN_W * POOL_LANES - 1) / POOL_READ_WIDTH + 1)
#endif

POOL_FN int pool_nearest(int position, int size) {
  return pool_clamp(position, 0, size - 1);
}

// One row of a patch. Cells outside the array read as `fill`.
template <typename E>
struct PoolLine {
  int column, width;
  bool real;
#if POOL_CHUNKED
  pool_vec<E, POOL_READ_WIDTH> chunk[POOL_CHUNKS];
#else
  const POOL_SPACE E* data;
  pool_index index;
  int channels;
  E fill;
#endif
};

template <typename E>
POOL_FN PoolLine<E> pool_line(thread const PoolParams& p, const POOL_SPACE E* data, PoolRows rows,
                              PoolPlace at, int d, int h, E fill) {
  PoolLine<E> line;
  line.column = pool_patch_column(p, at);
  line.width = pool_source_size(p.w);
  if (POOL_CLAMPED) h = pool_nearest(h, pool_source_size(p.h));
  line.real = POOL_SKIPS_ROWS || pool_within(h, pool_source_size(p.h));
  const int column = POOL_CLAMPED ? pool_nearest(line.column, line.width) : line.column;
  const POOL_OFFSET element = POOL_OFFSET(column) * p.channels + at.channel;
  const pool_index index = pool_row_index(rows, pool_source_row(p, at.sample, d, h), element);
#if POOL_CHUNKED
  POOL_UNROLL
  for (int i = 0; i < POOL_CHUNKS; i++) {
    const int ahead = i * POOL_READ_WIDTH - POOL_LEAD;
    const bool real = line.real & pool_within(int(element) + ahead, line.width * POOL_LANES);
    line.chunk[i] = pool_read<POOL_READ_WIDTH>(data, index + ahead, real, fill);
  }
#else
  line.data = POOL_CLAMPED ? data + index : data;
  line.index = index;
  line.channels = p.channels;
  line.fill = fill;
#endif
  return line;
}

template <typename E>
POOL_FN bool pool_is_real(thread const PoolLine<E>& line, int j) {
  return line.real & pool_within(line.column + j, line.width);
}

template <typename E>
POOL_FN pool_vec<E, POOL_LANES> pool_line_cell(thread const PoolLine<E>& line, int j) {
#if POOL_CHUNKED
  pool_vec<E, POOL_LANES> cell;
  POOL_UNROLL
  for (int i = 0; i < POOL_LANES; i++) {
    const int e = POOL_LEAD + j * POOL_LANES + i;
    pool_set(cell, i, pool_get(line.chunk[e / POOL_READ_WIDTH], e % POOL_READ_WIDTH));
  }
  return cell;
#elif POOL_CLAMPED
  // A window that overhangs the edge also holds the edge cell, and a maximum does not mind seeing
  // that twice. It saves a test and a select on every load.
  const int ahead = pool_nearest(line.column + j, line.width) - pool_nearest(line.column, line.width);
  return pool_read<POOL_LANES>(line.data, pool_index(ahead) * line.channels, true, line.fill);
#else
  const pool_index index = line.index + pool_index(j) * line.channels;
  return pool_read<POOL_LANES>(line.data, index, pool_is_real(line, j), line.fill);
#endif
}

// Writes row `i` of the tile, less what hangs over the array's edge.
template <typename E>
POOL_FN void pool_write_row(thread const PoolParams& p, POOL_SPACE E* data, PoolRows rows,
                            PoolPlace at, int i, pool_vec<E, POOL_ROW_LANES> values) {
  const int h = at.h * POOL_TILE_H + i, column = at.w * POOL_TILE_W;
  const POOL_OFFSET element = POOL_OFFSET(column) * p.channels + at.channel;
  const pool_index index = pool_row_index(rows, pool_target_row(p, at.sample, at.d, h), element);
  POOL_UNROLL
  for (int lane = 0; lane < POOL_ROW_LANES; lane += POOL_WRITE_WIDTH) {
    const int j = lane / POOL_LANES;
    const pool_index ahead = POOL_CHUNKED ? lane : pool_index(j) * p.channels;
    if (h < pool_target_size(p.h) && column + j < pool_target_size(p.w)) {
      *(POOL_SPACE pool_vec<E, POOL_WRITE_WIDTH>*)(data + (index + ahead)) =
          pool_part<POOL_WRITE_WIDTH>(values, lane);
    }
  }
}
