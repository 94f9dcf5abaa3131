// Bilinear resizing for the ONNX importer: one thread per output blends four cells.
//
// The key has an entry for each output row and then for each output column: the two cells that it
// reads along that axis, and the bits of their weights.

POOL_FN float pool_blend_pair(const device POOL_KEY* entry, float first, float second) {
  return first * pool_from_bits(entry[2]) + second * pool_from_bits(entry[3]);
}

POOL_FN void pool_blend(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  const POOL_ITEM item = pool_thread_item(t);
  const PoolPlace at = pool_place(p, item);
  if (at.sample >= p.samples) return;
  const device POOL_KEY* row = b.key + 4 * at.h;
  const device POOL_KEY* column = b.key + 4 * (p.h.out + at.w);
  float across[2];
  POOL_UNROLL
  for (int i = 0; i < 2; i++) {
    const PoolPlace left = {at.sample, 0, row[i], column[0], at.channel};
    const PoolPlace right = {at.sample, 0, row[i], column[1], at.channel};
    across[i] = pool_blend_pair(column, float(b.source[pool_source_offset(p, left)]),
                                float(b.source[pool_source_offset(p, right)]));
  }
  b.target[item] = POOL_TARGET(pool_blend_pair(row, across[0], across[1]));
}
