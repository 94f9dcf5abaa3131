// What a compiled kernel and the runner know of each other.
#pragma once

namespace emulator {

// Addresses cross as integers, which can be cast to a pointer in any address space.
typedef unsigned long Address;

enum { kSimdWidth = 32, kEveryLane = 1 << 16, kOrdersDeviceMemory = 1, kOrdersThreadgroupMemory = 2 };

// One GPU thread. Members are named after Metal's attributes.
struct Thread {
  unsigned thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned threads_per_simdgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned threadgroups_per_grid[3];
  unsigned threads_per_grid[3];
  unsigned threads_per_threadgroup[3];
  unsigned dispatch_threads_per_threadgroup[3];
};

}  // namespace emulator

#define EMULATOR_ENTRY_PARAMETERS const emulator::Address *buffers, const emulator::Thread *self

extern "C" {
void emulator_entry(EMULATOR_ENTRY_PARAMETERS);
emulator::Address emulator_threadgroup_memory(int variable, unsigned long bytes);
void emulator_barrier(int flags);
void emulator_negative_modulus();
// By CUDA's rule, if that holds. Otherwise nothing is misaligned.
int emulator_misalignment(emulator::Address address, int width);
void emulator_require_alignment(emulator::Address address, int width);
void emulator_set_wary(bool wary);
bool emulator_is_wary();
unsigned emulator_lane();
// Offers `word` to the SIMD group, waits for its other lanes, and returns what `lane` offered.
// For kEveryLane, that is the bits that any offered.
unsigned emulator_shuffle(unsigned word, unsigned lane);
// Adds to a word of threadgroup memory, or keeps the greater. Returns the word as it was.
unsigned emulator_atomic(emulator::Address address, unsigned value, bool keeps_greater);
}
