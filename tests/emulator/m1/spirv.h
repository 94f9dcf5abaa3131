// The runner's side of shim/interface.h in SPIR-V, whose code is measured and never run.
#pragma once

float __spirv_ocl_tanh(float);
float __spirv_ocl_native_exp2(float);
float __spirv_ocl_native_log2(float);
float __spirv_ocl_native_sqrt(float);
float __spirv_ocl_native_divide(float, float);
#define __builtin_tanhf __spirv_ocl_tanh

#include "../shim/metal_stdlib.h"

__attribute__((const)) ulong __spirv_BuiltInLocalInvocationId(int);
__attribute__((const)) ulong __spirv_BuiltInWorkgroupId(int);
__attribute__((const)) ulong __spirv_BuiltInNumWorkgroups(int);
__attribute__((const)) uint __spirv_BuiltInSubgroupLocalInvocationId();
__attribute__((convergent)) void __spirv_ControlBarrier(int, int, int);
__attribute__((convergent)) uint __spirv_GroupNonUniformShuffle(int, uint, uint);
__attribute__((convergent)) uint4 __spirv_GroupNonUniformBallot(int, bool);

// In place of the shim's `fast` functions, which spend instructions on being inexact.
namespace native {
inline float exp2(float a) { return __spirv_ocl_native_exp2(a); }
inline float log2(float a) { return __spirv_ocl_native_log2(a); }
inline float sqrt(float a) { return __spirv_ocl_native_sqrt(a); }
inline float divide(float a, float b) { return __spirv_ocl_native_divide(a, b); }
}  // namespace native

namespace emulator {

enum { kWorkgroup = 2, kSubgroup = 3, kAcquireRelease = 8, kShared = 0x100, kDevice = 0x200 };

inline Thread this_thread(uint size) {
  const uint index = __spirv_BuiltInLocalInvocationId(0);
  const uint x = __spirv_BuiltInWorkgroupId(0), y = __spirv_BuiltInWorkgroupId(1);
  const uint across = __spirv_BuiltInNumWorkgroups(0), down = __spirv_BuiltInNumWorkgroups(1);
  return {index,
          index % kSimdWidth,
          kSimdWidth,
          index / kSimdWidth,
          size / kSimdWidth,
          {x * size + index, y, 0},
          {index, 0, 0},
          {x, y, 0},
          {across, down, 1},
          {across * size, down, 1},
          {size, 1, 1},
          {size, 1, 1}};
}

}  // namespace emulator

extern "C" {
inline emulator::Address emulator_threadgroup_memory(int, unsigned long) { return 16; }
inline void emulator_negative_modulus() {}
inline unsigned emulator_lane() { return __spirv_BuiltInSubgroupLocalInvocationId(); }

inline void emulator_barrier(int) {
  using namespace emulator;
  __spirv_ControlBarrier(kWorkgroup, kWorkgroup, kAcquireRelease | kShared | kDevice);
}

inline unsigned emulator_atomic(emulator::Address address, unsigned value, bool keeps_greater) {
  threadgroup unsigned* word = (threadgroup unsigned*)address;
  return keeps_greater ? __atomic_fetch_max(word, value, __ATOMIC_RELAXED)
                       : __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

inline unsigned emulator_shuffle(unsigned word, unsigned lane) {
  using namespace emulator;
  if (lane == kEveryLane) return __spirv_GroupNonUniformBallot(kSubgroup, word != 0).x;
  return __spirv_GroupNonUniformShuffle(kSubgroup, word, lane);
}
}
