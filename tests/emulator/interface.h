// What a compiled kernel and the runner know of each other.
#pragma once

namespace emulator {

// Addresses cross as integers, which can be cast to a pointer in any address space.
typedef unsigned long Address;

// One GPU thread. Members are named after Metal's attributes.
struct Thread {
  unsigned thread_index_in_threadgroup;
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
void emulator_barrier(int line);
emulator::Address emulator_threadgroup_memory(int variable, unsigned long bytes);
}
