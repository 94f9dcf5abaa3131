// Rows of an array, in device memory or (POOL_STAGED) copied into threadgroup memory.

#if POOL_STAGED
#define POOL_SPACE threadgroup
typedef int pool_index;
#else
#define POOL_SPACE device
typedef POOL_OFFSET pool_index;
#endif

// Element e of row r, counting rows through the whole array, is at
// origin + (r - first_row) * pitch + e.
struct PoolRows {
  POOL_OFFSET first_row, origin;
  pool_index pitch;
};

struct PoolViews {
  const POOL_SPACE POOL_SOURCE* source;
  const POOL_SPACE POOL_KEY* key;
  POOL_SPACE POOL_TARGET* target;
  POOL_SPACE POOL_TAG* tags;
  PoolRows source_rows, key_rows, target_rows, tags_rows;
};

POOL_FN pool_index pool_row_index(PoolRows rows, POOL_OFFSET row, POOL_OFFSET element) {
  return pool_index(rows.origin + element) + pool_index(row - rows.first_row) * rows.pitch;
}

template <int N, typename E>
POOL_FN pool_vec<E, N> pool_read(const POOL_SPACE E* data, pool_index index, bool real, E fill) {
  pool_vec<E, N> v = pool_splat<N>(fill);
  if (real) v = *(const POOL_SPACE pool_vec<E, N>*)(data + index);
  return v;
}

#if !POOL_STAGED
POOL_FN PoolViews pool_device_views(thread const PoolParams& p, PoolBuffers b) {
  const PoolRows source = {0, 0, pool_index(pool_source_size(p.w)) * p.channels};
  const PoolRows target = {0, 0, pool_index(pool_target_size(p.w)) * p.channels};
  const PoolViews views = {b.source, b.key, b.target, b.tags, source, source, target, target};
  return views;
}
#endif
