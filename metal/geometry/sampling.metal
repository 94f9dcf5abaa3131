// Where a resize samples an axis, and with what weights. mlxpool/core/windows/resizing.py does the
// same arithmetic, and explains the terms: each point has a few taps on adjacent knots.
#pragma once
#include "common/threads.metal"
#include "dialect_math.metal"

enum { POOL_SAME, POOL_NEAREST, POOL_LINEAR, POOL_CUBIC };

template <int FILTER, bool STRETCHED, bool RENORMALISES, bool SPARING>
struct PoolSampler {
  POOL_CONSTANT int filter = FILTER;
  POOL_CONSTANT int taps = FILTER == POOL_CUBIC ? 4 : FILTER == POOL_LINEAR ? 2 : 1;
  POOL_CONSTANT bool stretched = STRETCHED, renormalises = RENORMALISES, sparing = SPARING;
};

struct PoolSampling {
  int points, knots;
  int taps, ties_to_even;
  int first_total;  // stretched: where its knots start in the array of totals
  // The bits of floats.
  int shift, scale, offset, divisor, nudge, origin, inverse, threshold, coefficient, narrowing;
};

template <int N>
struct PoolTaps {
  int first;  // its knot, which may lie outside the axis
  float weight[N];
};

POOL_FN float pool_bounded(float x, float low, float high) {
  return pool_lesser(x < low ? low : x, high);
}

// Of an output, in the input. Each step rounds once, since a last bit can move a nearest cell.
POOL_FN float pool_sampled_position(thread const PoolSampling& a, int output) {
  float position = pool_fma(float(output) + pool_from_bits(a.shift), pool_from_bits(a.scale),
                            pool_from_bits(a.offset));
  if (a.divisor != pool_bits(1.0f)) position /= pool_from_bits(a.divisor);
  return position + pool_from_bits(a.nudge);
}

// The other way, up to rounding.
POOL_FN float pool_sampling_output(thread const PoolSampling& a, int input) {
  return (float(input) - pool_from_bits(a.origin)) * pool_from_bits(a.inverse);
}

// Keys's cubic, in factors so that it is zero only at a distance of exactly 1 or 2.
POOL_FN float pool_cubic_near(float a, float x) {
  return (x - 1.0f) * (((a + 2.0f) * x - 1.0f) * x - 1.0f);
}

POOL_FN float pool_cubic_far(float a, float x) { return a * (x - 1.0f) * (x - 2.0f) * (x - 2.0f); }

template <typename S>
POOL_FN float pool_stretched_filter(thread const PoolSampling& a, float cells) {
  const float x = pool_lesser(pool_abs(cells * pool_from_bits(a.narrowing)), float(S::taps / 2));
  const float coefficient = pool_from_bits(a.coefficient);
  if (S::filter == POOL_LINEAR) return 1.0f - x;
  return x < 1.0f ? pool_cubic_near(coefficient, x) : pool_cubic_far(coefficient, x);
}

// Before it is divided by the knot's total. Unless the filter is renormalised, a point at the edge
// also stands for all beyond it.
template <typename S>
POOL_FN float pool_stretched_weight(thread const PoolSampling& a, int point, int knot) {
  float centre = pool_sampled_position(a, knot);
  if (S::renormalises) return pool_stretched_filter<S>(a, float(point) - centre);
  centre = pool_bounded(centre, -1.0f, float(a.points));
  const int beyond = int(float(S::taps / 2) / pool_from_bits(a.narrowing)) + 1;
  const int last = point < a.points - 1 ? 0 : beyond;
  float weight = 0.0f;
  POOL_ROLLED
  for (int i = point > 0 ? 0 : -beyond; i <= last; i++) {
    weight += pool_stretched_filter<S>(a, float(point) + float(i) - centre);
  }
  return weight;
}

// The knot of a point's first tap, and how far the point is past the knot before it.
template <typename S>
POOL_FN int pool_first_knot(thread const PoolSampling& a, int point, thread float& fraction) {
  fraction = 0.0f;
  if (S::filter == POOL_SAME) return point;
  if (S::stretched) {
    const float reach = float(a.taps), at = pool_sampling_output(a, point);
    return int(pool_floor(pool_bounded(at, -reach, float(a.knots) + reach))) + 1 - a.taps / 2;
  }
  const float lowest = S::filter == POOL_CUBIC ? -1.0f : 0.0f;
  const float at = pool_bounded(pool_sampled_position(a, point), lowest, float(a.knots));
  const int knot = pool_lesser(int(pool_floor(at)), a.knots - 1);
  fraction = pool_lesser(at - float(knot), 1.0f);
  if (S::filter != POOL_NEAREST) return knot + 1 - S::taps / 2;
  const bool tie_goes_up = fraction == 0.5f && (knot & a.ties_to_even) != 0;
  return pool_lesser(knot + int(fraction > pool_from_bits(a.threshold) || tie_goes_up),
                     a.knots - 1);
}

template <typename S>
POOL_FN int pool_first_knot(thread const PoolSampling& a, int point) {
  float fraction;
  return pool_first_knot<S>(a, point, fraction);
}

// The first point whose taps start at this knot or later. The estimate only saves time.
template <typename S>
POOL_FN int pool_first_point(thread const PoolSampling& a, int knot) {
  if (S::filter == POOL_SAME) return pool_clamp(knot, 0, a.points);
  const int middle = knot + (a.taps - 1) / 2;
  const float estimate =
      S::stretched ? pool_sampled_position(a, middle) : pool_sampling_output(a, middle);
  int point = pool_lesser(int(pool_bounded(estimate + 1.0f, 0.0f, float(a.points))), a.points);
  POOL_ROLLED
  while (point > 0 && pool_first_knot<S>(a, point - 1) >= knot) point--;
  POOL_ROLLED
  while (point < a.points && pool_first_knot<S>(a, point) < knot) point++;
  return point;
}

// `totals` holds the reciprocal of each stretched knot's total weight.
template <typename S>
POOL_FN float pool_stretched_share(thread const PoolSampling& a, const device float* totals,
                                   int point, int knot) {
  const int inside = pool_clamp(knot, 0, a.knots - 1);
  const float share = pool_stretched_weight<S>(a, point, inside) * totals[a.first_total + inside];
  return knot == inside ? share : 0.0f;
}

template <typename S>
POOL_FN float pool_tap_weight(thread const PoolSampling& a, int tap, float fraction) {
  if (S::taps == 1) return 1.0f;
  const int place = tap + 1 - S::taps / 2;
  if (S::taps == 2) return place ? fraction : 1.0f - fraction;
  const float x = place > 0 ? float(place) - fraction : fraction - float(place);
  const float coefficient = pool_from_bits(a.coefficient);
  return tap == 1 || tap == 2 ? pool_cubic_near(coefficient, x) : pool_cubic_far(coefficient, x);
}

// A tap outside the axis reads the knot at its edge.
template <typename S>
POOL_FN PoolTaps<S::taps> pool_point_taps(thread const PoolSampling& a, const device float* totals,
                                          int point) {
  PoolTaps<S::taps> taps;
  float fraction, total = 0.0f;
  taps.first = pool_first_knot<S>(a, point, fraction);
  POOL_UNROLL
  for (int k = 0; k < S::taps; k++) {
    float weight = S::stretched ? pool_stretched_share<S>(a, totals, point, taps.first + k)
                                : pool_tap_weight<S>(a, k, fraction);
    if (S::renormalises && !pool_within(taps.first + k, a.knots)) weight = 0.0f;
    taps.weight[k] = weight;
    total += weight;
  }
  if (S::stretched || !S::renormalises) return taps;
  POOL_UNROLL
  for (int k = 0; k < S::taps; k++) taps.weight[k] *= total != 0.0f ? 1.0f / total : 0.0f;
  return taps;
}
