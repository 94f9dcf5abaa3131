// Covers the whole target one element at a time, with whatever grid was launched. It runs when a
// slice starts between vector boundaries on a GPU that cannot load from there.

template <int N>
POOL_FN bool pool_handled_misaligned(thread const PoolParams& p, PoolBuffers b, PoolThread t) {
  if (pool_misalignment<N>(b.source) == 0) return false;
  const POOL_OFFSET elements = pool_target_elements(p), threads = t.groups * t.group_size;
  POOL_ROLLED
  for (pool_long element = pool_thread_item(t); element < elements; element += threads) {
    POOL_OFFSET rest = POOL_OFFSET(element);
    PoolPlace at;
    at.channel = int(rest % p.channels), rest /= p.channels;
    at.w = int(rest % pool_target_size(p.w)), rest /= pool_target_size(p.w);
    at.h = int(rest % pool_target_size(p.h)), rest /= pool_target_size(p.h);
    at.d = int(rest % pool_target_size(p.d)), rest /= pool_target_size(p.d);
    at.sample = POOL_ITEM(rest);
    pool_element(p, b, at);
  }
  return true;
}
