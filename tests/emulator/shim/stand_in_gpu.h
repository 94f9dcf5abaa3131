// The runner's side of interface.h on an AMD GPU, whose code is measured and never run.
#pragma once

// There is no library to call, so this stands for the few instructions of an inlined one.
#define __builtin_tanhf(x) (1.0f - 2.0f / (__builtin_expf(2.0f * (x)) + 1.0f))

#include "metal_stdlib.h"

namespace emulator {

inline Thread this_thread() {
  const unsigned index = __builtin_amdgcn_workitem_id_x();
  const unsigned size = __builtin_amdgcn_workgroup_size_x();
  const unsigned x = __builtin_amdgcn_workgroup_id_x(), y = __builtin_amdgcn_workgroup_id_y();
  const unsigned width = __builtin_amdgcn_grid_size_x(), height = __builtin_amdgcn_grid_size_y();
  return {index,           index % kSimdWidth,       kSimdWidth,
          index / kSimdWidth, size / kSimdWidth,     {x * size + index, y, 0},
          {index, 0, 0},   {x, y, 0},                {width / size, height, 1},
          {width, height, 1}, {size, 1, 1},          {size, 1, 1}};
}

}  // namespace emulator

extern "C" {
emulator::Address emulator_threadgroup_memory(int, unsigned long) { return 16; }
void emulator_negative_modulus() {}
unsigned emulator_lane() { return __builtin_amdgcn_workitem_id_x() % emulator::kSimdWidth; }

void emulator_barrier(int) {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  __builtin_amdgcn_s_barrier();
}

unsigned emulator_atomic(emulator::Address address, unsigned value, bool keeps_greater) {
  threadgroup unsigned* word = (threadgroup unsigned*)address;
  return keeps_greater ? __atomic_fetch_max(word, value, __ATOMIC_RELAXED)
                       : __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

unsigned emulator_shuffle(unsigned word, unsigned lane) {
  if (lane == emulator::kEveryLane) return __builtin_amdgcn_uicmp(word, 0, 33);  // not equal
  return __builtin_amdgcn_ds_bpermute(lane * 4, word);
}
}
