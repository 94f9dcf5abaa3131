// A thread computes the same place in K::stack samples, p.zone_samples apart. It works out where the
// windows lie once for them all, and has a load in flight for each, however narrow the loads are.
// Neighbouring threads take neighbouring results, in any layout.
#pragma once
#include "schedules/windows/direct.metal"
#include "schedules/windows/gather.metal"

// Only the top of a stack can be past the last sample. It then repeats the one below, unstored.
template <typename K>
struct PoolStack {
  bool full;
  pool_index source_step, target_step;
};

template <typename K>
POOL_FN PoolStack<K> pool_stack(thread const PoolParams& p, PoolPlace at) {
  return PoolStack<K>{at.sample + pool_index(K::stack - 1) * p.zone_samples < p.samples,
                      pool_source_row(p, p.zone_samples, 0, 0) * p.w.source * p.channels,
                      pool_target_row(p, p.zone_samples, 0, 0) * p.w.target * p.channels};
}

template <typename K>
POOL_FN int pool_level(PoolStack<K> stack, int i) {
  return i == K::stack - 1 && i > 0 && !stack.full ? i - 1 : i;
}

template <typename K>
POOL_FN PoolPlace pool_raised(thread const PoolParams& p, PoolStack<K> stack, PoolPlace at, int i) {
  at.sample += pool_index(pool_level(stack, i)) * p.zone_samples;
  return at;
}

// The same element at level `i` of the stack. Stepping a pointer takes one instruction.
template <typename K, typename Pointer>
POOL_FN Pointer pool_stepped(PoolStack<K> stack, Pointer bottom, pool_index step, int i) {
  return bottom + pool_long(step) * pool_level(stack, i);
}

// Adds K::batch taps of one row of the window, from `first` on, to each sample's state.
template <typename K>
POOL_FN void pool_stack_taps(thread const PoolParams& p, PoolBuffers<K> b,
                             PoolStack<K> stack, PoolPlace first, int end,
                             pool_index tap, thread PoolStates<K, K::lanes>* states) {
  const auto bottom = b.source + pool_source_offset(p, first);
  pool_vec<typename K::Source, K::lanes> cells[K::batch][K::stack];
  POOL_UNROLL
  for (int j = 0; j < K::batch; j++) {
    // A tap past the end reads the first again: a load behind a test would wait for the others.
    const int ahead = first.w + j * p.w.dilation < end ? j * p.w.dilation : 0;
    const auto tapped = bottom + pool_index(ahead) * p.channels;
    POOL_UNROLL
    for (int i = 0; i < K::stack; i++) {
      cells[j][i] = pool_load<K::lanes>(pool_stepped(stack, tapped, stack.source_step, i));
    }
  }
  POOL_UNROLL
  for (int j = 0; j < K::batch; j++) {
    const int ahead = j * p.w.dilation;
    const bool real = first.w + ahead < end;
    const PoolPlace cell = pool_moved(first, first.d, first.h, first.w + (real ? ahead : 0));
    POOL_UNROLL
    for (int i = 0; i < K::stack; i++) {
      const PoolStates<K, K::lanes> more = pool_combine(
          b.reducer, states[i], pool_lift(p, b, pool_raised(p, stack, cell, i), cells[j][i], tap + ahead, true));
      if (j == 0 || real) states[i] = more;
    }
  }
}

template <typename K>
POOL_FN void pool_stacked_place(PoolForward, thread const PoolParams& p, PoolBuffers<K> b,
                                PoolPlace at) {
  const PoolStack<K> stack = pool_stack<K>(p, at);
  const PoolRange depth = pool_taps(p.d, at.d), rows = pool_taps(p.h, at.h),
                  columns = pool_taps(p.w, at.w);
  const PoolPlace corner = pool_corner(p, at);
  PoolStates<K, K::lanes> states[K::stack];
  POOL_UNROLL
  for (int i = 0; i < K::stack; i++) states[i] = pool_start<K::lanes>(b.reducer);
  POOL_ROLLED
  for (int d = depth.begin; d < depth.end; d += p.d.dilation) {
    POOL_ROLLED
    for (int h = rows.begin; h < rows.end; h += p.h.dilation) {
      POOL_ROLLED
      for (int w = columns.begin; w < columns.end; w += K::batch * p.w.dilation) {
        const pool_index tap = pool_tap(p, d - corner.d, h - corner.h, w - corner.w);
        pool_stack_taps(p, b, stack, pool_moved(at, d, h, w), columns.end, tap, states);
      }
    }
  }
  POOL_UNROLL
  for (int i = 0; i < K::stack; i++) {
    if (i > 0 && i == K::stack - 1 && !stack.full) continue;
    const pool_index offset = pool_target_offset(p, at) + i * stack.target_step;
    pool_store_window_at(p, b, pool_raised(p, stack, at, i), offset, states[i], 0);
  }
}

template <typename K>
POOL_FN void pool_stacked_place(PoolBackward, thread const PoolParams& p, PoolBuffers<K> b,
                                PoolPlace at) {
  const PoolStack<K> stack = pool_stack<K>(p, at);
  const PoolRange depth = pool_windows(p.d, at.d), rows = pool_windows(p.h, at.h),
                  columns = pool_windows(p.w, at.w);
  const pool_index target = pool_target_offset(p, at);
  PoolTotals<K, K::lanes> totals[K::stack];
  pool_vec<typename K::Twin, K::lanes> twin[K::stack];
  POOL_UNROLL
  for (int i = 0; i < K::stack; i++) {
    totals[i] = pool_no_totals<K::lanes>(b);
    twin[i] = pool_twin<K::lanes>(b, target + pool_level(stack, i) * stack.target_step);
  }
  PoolPlace o = at;
  POOL_ROLLED
  for (o.d = depth.begin; o.d < depth.end; o.d++) {
    POOL_ROLLED
    for (o.h = rows.begin; o.h < rows.end; o.h++) {
      POOL_ROLLED
      for (o.w = columns.begin; o.w < columns.end; o.w++) {
        if (pool_steps_over(p, o, at)) continue;
        const pool_index offset = pool_source_offset(p, o);
        const PoolCell cell = pool_cell_of(p, o, at);
        POOL_UNROLL
        for (int i = 0; i < K::stack; i++) {
          const PoolShares<K, K::lanes> shares = pool_read_shares<K::lanes>(
              p, b, pool_raised(p, stack, o, i), pool_stepped(stack, b.source + offset, stack.source_step, i),
              K::has_key ? pool_stepped(stack, b.key + offset, stack.source_step, i) : b.key, 0);
          totals[i] = pool_receive(b, totals[i], shares, cell, twin[i]);
        }
      }
    }
  }
  POOL_UNROLL
  for (int i = 0; i < K::stack; i++) {
    if (i > 0 && i == K::stack - 1 && !stack.full) continue;
    const auto values = pool_settle(p, b, pool_raised(p, stack, at, i), totals[i], twin[i]);
    pool_store(b.target + target + pool_long(stack.target_step) * i, pool_convert(values, typename K::Target()));
  }
}

template <typename K>
POOL_FN void pool_stacked(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  if (pool_is_wary()) return pool_elements(p, b, t);
  const PoolPlace at = pool_place<K::lanes>(p, pool_thread_item(t));
  if (at.sample < p.zone_samples) pool_stacked_place(typename K::Direction(), p, b, at);
}
