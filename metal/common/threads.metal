// Which thread this is, and the integer arithmetic that turns its number into a place.
#pragma once
#include "dialect.metal"

// Offsets and counts of threads. 64-bit division is slow on any GPU, so only huge arrays get it.
#ifdef POOL_WIDE_INDEX
typedef pool_long pool_index;
#else
typedef int pool_index;
#endif

struct PoolThread {
  pool_index group, groups;
  int index, group_size;
  threadgroup uint4* memory;
};

// Division by a number that is fixed for the launch, as a multiplication and a shift.
struct PoolDivisor {
  int value, multiplier, shift;
};

struct PoolRange {
  int begin, end;
};

POOL_FN pool_index pool_thread_item(PoolThread t) {
  return t.group * t.group_size + t.index;
}

template <typename I>
POOL_FN I pool_lesser(I a, I b) {
  return a < b ? a : b;
}

POOL_FN int pool_clamp(int x, int low, int high) {
  return pool_lesser(x < low ? low : x, high);
}

POOL_FN bool pool_within(int position, int size) {
  return uint(position) < uint(size);
}

POOL_FN bool pool_holds(PoolRange range, int position) {
  return pool_within(position - range.begin, range.end - range.begin);
}

POOL_FN int pool_quotient(int n, PoolDivisor by) {
  return int((pool_mulhi(uint(n), uint(by.multiplier)) + uint(n)) >> by.shift);
}

POOL_FN pool_long pool_quotient(pool_long n, PoolDivisor by) {
  return n / by.value;
}

// Takes the lowest digit off a mixed-radix number.
template <typename I>
POOL_FN int pool_take_digit(thread I& number, PoolDivisor radix) {
  const I rest = pool_quotient(number, radix);
  const int digit = int(number - rest * radix.value);
  number = rest;
  return digit;
}
