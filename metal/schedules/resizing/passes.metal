// One axis of any resize, with a thread to each target cell; and the totals of stretched filters.
#pragma once
#include "schedules/resizing/ends.metal"

template <typename S>
POOL_FN PoolRange pool_points_on(thread const PoolSampling& a, int knot) {
  return PoolRange{pool_first_point<S>(a, knot + 1 - a.taps), pool_first_point<S>(a, knot + 1)};
}

template <typename S>
POOL_FN void pool_total(thread const PoolSampling& a, device float* totals, pool_index item) {
  if (!S::stretched || item < a.first_total || item - a.first_total >= a.knots) return;
  const int knot = int(item - a.first_total);
  const PoolRange points = pool_points_on<S>(a, knot);
  float total = 0.0f;
  for (int point = points.begin; point < points.end; point++) {
    total += pool_stretched_weight<S>(a, point, knot);
  }
  totals[item] = total != 0.0f ? 1.0f / total : 0.0f;
}

template <typename K>
POOL_FN void pool_totals(thread const PoolResizeParams& p, PoolResizeBuffers<K> b, PoolThread t) {
  pool_total<typename K::D>(p.d, b.target, pool_thread_item(t));
  pool_total<typename K::H>(p.h, b.target, pool_thread_item(t));
  pool_total<typename K::W>(p.w, b.target, pool_thread_item(t));
}

// With all the taps that read the knot.
template <typename S>
POOL_FN float pool_weight_between(thread const PoolSampling& a, const device float* totals,
                                  int point, int knot) {
  if (S::taps == 1) return 1.0f;
  if (S::stretched) return pool_stretched_share<S>(a, totals, point, knot);
  const PoolTaps<S::taps> taps = pool_point_taps<S>(a, totals, point);
  float weight = 0.0f;
  POOL_UNROLL
  for (int k = 0; k < S::taps; k++) {
    if (pool_clamp(taps.first + k, 0, a.knots - 1) == knot) weight += taps.weight[k];
  }
  return weight;
}

// K::axis counts from the depth. Its sampling is in K::W and p.w, whichever it is.
template <typename K>
POOL_FN void pool_resize_pass(thread const PoolResizeParams& p, PoolResizeBuffers<K> b,
                              PoolThread t) {
  typedef typename K::W S;
  PoolPlace at;
  at.sample = pool_thread_item(t);
  at.channel = pool_take_digit(at.sample, p.by_vectors) * K::lanes;
  at.w = pool_take_digit(at.sample, p.by_columns);
  at.h = pool_take_digit(at.sample, p.by_rows);
  at.d = pool_take_digit(at.sample, p.by_depth);
  if (at.sample >= p.samples) return;
  const int own = K::axis == 0 ? at.d : K::axis == 1 ? at.h : at.w;
  PoolRange cells;
  if (K::pulls) {
    const int first = pool_first_knot<S>(p.w, own);
    cells = PoolRange{pool_clamp(first, 0, p.w.knots), pool_clamp(first + p.w.taps, 0, p.w.knots)};
  } else {
    cells = pool_points_on<S>(p.w, own);
  }
  pool_vec<typename K::Value, K::lanes> sum = pool_empty_sum<K::lanes>(typename K::Value());
  if (!K::pulls || S::stretched) sum = pool_splat<K::lanes>(typename K::Value(0.0f));
  for (int cell = cells.begin; cell < cells.end; cell++) {
    const PoolPlace from = pool_moved(at, K::axis == 0 ? cell : at.d, K::axis == 1 ? cell : at.h,
                                      K::axis == 2 ? cell : at.w);
    const auto read = pool_load<K::lanes>(b.source + pool_read_offset(p, from));
    const float weight =
        pool_weight_between<S>(p.w, b.totals, K::pulls ? own : cell, K::pulls ? cell : own);
    sum = pool_with_term<S::sparing>(sum, weight, pool_resize_loaded(p, b, from, read));
  }
  pool_store(b.target + pool_write_offset(p, at), pool_resize_stored(p, b, at, sum));
}
