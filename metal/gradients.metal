// What a backward pass hands from a window to the cells it holds. POOL_OP picks the policy.

#define POOL_AVG_GRAD 0
#define POOL_MAX_GRAD 1    // the key is the winner's position, perhaps only its low bits
#define POOL_SPLIT_GRAD 2  // the key is the maximum; the source is already divided among its ties

#define POOL_KEYED (POOL_OP != POOL_AVG_GRAD)

typedef pool_vec<float, POOL_LANES> PoolSums;

struct PoolWindow {
  PoolSums gradient;
#if POOL_KEYED
  pool_vec<POOL_KEY, POOL_LANES> key;
#endif
};

// What a cell must match to receive a window's gradient.
struct PoolCell {
#if POOL_OP == POOL_SPLIT_GRAD
  pool_vec<POOL_TARGET, POOL_LANES> value;
#else
  POOL_KEY position;
#endif
};

POOL_FN PoolSums pool_window_gradient(thread const PoolParams& p,
                                      pool_vec<POOL_SOURCE, POOL_LANES> source, int d, int h,
                                      int w) {
  PoolSums gradient;
  POOL_UNROLL
  for (int i = 0; i < POOL_LANES; i++) {
    const float g = float(pool_get(source, i));
    pool_set(gradient, i, POOL_KEYED ? g : pool_divide(g, pool_divisor(p, d, h, w)));
  }
  return gradient;
}

POOL_FN PoolCell pool_cell(thread const PoolParams& p, PoolBuffers b, PoolPlace at) {
  PoolCell cell;
#if POOL_OP == POOL_SPLIT_GRAD
  cell.value = pool_splat<POOL_LANES>(POOL_TARGET(0.0f));
  if (at.h < p.h.size && at.w < p.w.size) {
    const device POOL_TARGET* value = b.cells + pool_target_offset(p, at);
    if (pool_misalignment<POOL_LANES>(b.cells) == 0) {
      cell.value = pool_load<POOL_LANES>(value);
    } else {
      POOL_UNROLL
      for (int i = 0; i < POOL_LANES; i++) pool_set(cell.value, i, value[i]);
    }
  }
#else
  cell.position = POOL_KEY(POOL_KEYED ? pool_position(p, at.d, at.h, at.w) : 0);
#endif
  return cell;
}

POOL_FN void pool_receive(thread PoolSums& sums, PoolWindow window, PoolCell cell) {
  POOL_UNROLL
  for (int i = 0; i < POOL_LANES; i++) {
    const float sum = pool_get(sums, i), more = sum + pool_get(window.gradient, i);
#if POOL_OP == POOL_MAX_GRAD
    pool_set(sums, i, pool_get(window.key, i) == cell.position ? more : sum);
#elif POOL_OP == POOL_SPLIT_GRAD
    // A NaN maximum spoils the gradient of its whole window, as it does in mlx.nn.
    const float top = float(pool_get(window.key, i));
    pool_set(sums, i, pool_is_nan(top) ? top : top == float(pool_get(cell.value, i)) ? more : sum);
#else
    pool_set(sums, i, more);
#endif
  }
}
