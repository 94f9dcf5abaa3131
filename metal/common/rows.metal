// Rows of an array, where it lies or copied into threadgroup memory.
//
// Element e of row r, counting rows through the whole array, is at
// origin + (r - first_row) * pitch + e.
#pragma once
#include "geometry/windows.metal"
#include "common/vectors.metal"

template <typename E>
struct PoolDeviceRows {
  typedef pool_index Index;
  device E* data;
  pool_index first_row, origin, pitch;
};

template <typename E>
struct PoolStagedRows {
  typedef int Index;
  threadgroup E* data;
  pool_index first_row, origin;
  int pitch;
};

template <typename E>
POOL_FN PoolDeviceRows<E> pool_device_rows(device E* data, int width, int channels) {
  return PoolDeviceRows<E>{data, 0, 0, pool_index(width) * channels};
}

template <typename Rows>
POOL_FN typename Rows::Index pool_row_index(Rows rows, pool_index row, pool_index element) {
  typedef typename Rows::Index Index;
  return Index(rows.origin + element) + Index(row - rows.first_row) * rows.pitch;
}

template <int N, typename E>
POOL_FN pool_vec<E, N> pool_read(PoolDeviceRows<const E> rows, pool_index index) {
  return pool_load<N>(rows.data + index);
}

template <int N, typename E>
POOL_FN pool_vec<E, N> pool_read(PoolStagedRows<E> rows, int index) {
  return *(const threadgroup pool_vec<E, N>*)(rows.data + index);
}

template <int N, typename Rows, typename E>
POOL_FN pool_vec<E, N> pool_read_or(Rows rows, typename Rows::Index index, bool real, E fill) {
  pool_vec<E, N> v = pool_splat<N>(fill);
  if (real) v = pool_read<N>(rows, index);
  return v;
}

template <typename E, int N>
POOL_FN void pool_write(PoolDeviceRows<E> rows, pool_index index, pool_vec<E, N> v) {
  pool_store(rows.data + index, v);
}

template <typename E, int N>
POOL_FN void pool_write(PoolStagedRows<E> rows, int index, pool_vec<E, N> v) {
  *(threadgroup pool_vec<E, N>*)(rows.data + index) = v;
}
