// A pool whose source is a convolution that is never stored.
//
// A thread takes K::tile windows along a row, K::lanes channels deep. It convolves the cells under
// them row by row, in float registers, and rounds each as a stored convolution would be. Weights
// are (height, width, input channel, output channel), so that a vector of them is one load.
#pragma once
#include "common/forward.metal"

// The load: the source is the convolution's input, and `after` transforms its output.
template <typename E, typename After>
struct PoolConvolving {
  typedef typename After::Value Value;
  POOL_CONSTANT bool identity = After::identity;
  const device E* weights;
  int height, width;  // of the input
  After after;

  template <int N>
  static POOL_FN pool_vec<Value, N> apply(PoolConvolving self, PoolSite site, pool_vec<E, N> cells) {
    return After::apply(self.after, site, cells);
  }
};

// K::Down and K::Across describe the convolution, and an output reads K::depth channels.
// K::span cells lie under a row of the tile.
//
// The row of cells from `first` on. Those beyond the convolution's output hold anything.
template <typename K, int N>
POOL_FN void pool_convolve(thread const PoolParams& p, PoolBuffers<K> b, PoolPlace first,
                           thread pool_vec<float, N>* row) {
  typedef typename K::Down Down;
  typedef typename K::Across Across;
  constexpr int READ = K::depthwise ? N : 1;
  constexpr int REACH = (K::span - 1) * Across::stride + (Across::taps - 1) * Across::dilation + 1;
  const int channels = K::depthwise ? p.channels : K::depth;
  const int left = first.w * Across::stride - Across::before;
  POOL_UNROLL
  for (int j = 0; j < K::span; j++) row[j] = pool_splat<N>(0.0f);
  POOL_ROLLED
  for (int tap = 0; tap < Down::taps; tap++) {
    const int h = first.h * Down::stride - Down::before + tap * Down::dilation;
    if (!pool_within(h, b.load.height)) continue;
    const pool_index line = ((first.sample * b.load.height + h) * b.load.width + left) * channels;
    POOL_ROLLED
    for (int c = 0; c < K::depth; c++) {
      pool_vec<float, READ> x[REACH];
      POOL_UNROLL
      for (int j = 0; j < REACH; j++) {
        const pool_index offset = line + j * channels + (K::depthwise ? first.channel : c);
        x[j] = pool_splat<READ>(0.0f);
        if (pool_within(left + j, b.load.width)) {
          x[j] = pool_convert(pool_load<READ>(b.source + offset), 0.0f);
        }
      }
      POOL_UNROLL
      for (int k = 0; k < Across::taps; k++) {
        const int filter = ((tap * Across::taps + k) * K::depth + c) * p.channels + first.channel;
        const auto weight = pool_convert(pool_load<N>(b.load.weights + filter), 0.0f);
        POOL_UNROLL
        for (int j = 0; j < K::span; j++) {
          const pool_vec<float, READ> cell = x[j * Across::stride + k * Across::dilation];
          POOL_UNROLL
          for (int i = 0; i < N; i++) {
            row[j].lane[i] += cell.lane[i % READ] * weight.lane[i];
          }
        }
      }
    }
  }
}

template <typename K, int N>
POOL_FN void pool_convolved_tile(thread const PoolParams& p, PoolBuffers<K> b,
                                 PoolPlace window) {
  const PoolRange rows = pool_taps(p.h, window.h);
  const int left = pool_first_tap(p.w, window.w);
  PoolStates<K, N> states[K::tile];
  POOL_UNROLL
  for (int i = 0; i < K::tile; i++) states[i] = pool_start<N>(b.reducer);
  POOL_ROLLED
  for (int h = rows.begin; h < rows.end; h++) {
    pool_vec<float, N> row[K::span];
    pool_convolve(p, b, pool_moved(window, 0, h, left), row);
    POOL_UNROLL
    for (int j = 0; j < K::span; j++) {
      if (!pool_within(left + j, p.w.size)) continue;
      const auto cells = pool_convert(row[j], typename K::Source());
      const auto lifted = pool_lift(p, b, pool_moved(window, 0, h, left + j), cells, 0, true);
      POOL_UNROLL
      for (int i = 0; i < K::tile; i++) {
        if (pool_within(j - i * p.w.stride, p.w.taps)) {
          states[i] = pool_combine(b.reducer, states[i], lifted);
        }
      }
    }
  }
  POOL_UNROLL
  for (int i = 0; i < K::tile; i++, window.w++) {
    if (window.w < p.w.out) pool_store_window(p, b, window, states[i]);
  }
}

template <typename K>
POOL_FN void pool_convolved(thread const PoolParams& p, PoolBuffers<K> b, PoolThread t) {
  PoolPlace window = pool_place<K::lanes>(p, pool_thread_item(t));
  if (window.sample >= p.samples) return;
  window.w *= K::tile;
  if (!pool_is_wary()) return pool_convolved_tile<K, K::lanes>(p, b, window);
  POOL_ROLLED
  for (int lane = 0; lane < K::lanes; lane++, window.channel++) {
    pool_convolved_tile<K, 1>(p, b, window);
  }
}
