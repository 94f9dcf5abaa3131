// Runs compiled kernels for runner.py. It lives across launches, because starting a sanitized
// process costs more than most launches do, and exits with a report on stderr at the first fault.
//
// stdin:  Request, the library's path, then a BufferHeader and the contents of each buffer.
// stdout: the contents of each output buffer, then how far into each buffer the kernel reached.

#include <limits.h>
#include <sanitizer/asan_interface.h>
#include <sys/time.h>

#include "memory.h"
#include "threadgroup.h"

using emulator::Address;

namespace {

constexpr unsigned kMaxBuffers = 31;

struct Request {
  uint64_t grid[3], threadgroup[3];
  uint64_t backwards, poison;
  uint64_t edge_groups;  // If not 0, only this many threadgroups run at each end of the grid.
  uint64_t flushes_subnormals, has_simd, reports_faults, needs_alignment;
  uint64_t cpu_seconds, buffer_count, path_bytes;
};

struct BufferHeader {
  char name[64];
  uint64_t bytes;
  uint64_t sent;     // How many of them follow, and go back if it is an output. The rest are 0.
  uint64_t padding;  // Unused bytes ahead of the contents, which misalign them.
  uint64_t origin;   // Where in the contents the kernel's pointer points.
  uint64_t is_output;
};

Request request;
bool is_wary;  // The same for every thread of a launch.
decltype(&emulator_entry) entry;
Address buffers[kMaxBuffers];
Memory memory;
Threadgroup threadgroup(memory);

void receive(void* destination, size_t bytes) {
  if (fread(destination, 1, bytes, stdin) != bytes) _exit(0);
}

void run_grid() {
  Thread group = {};
  uint64_t count = 1, edge = request.edge_groups;
  for (int axis = 0; axis < 3; axis++) {
    uint64_t threads = request.grid[axis], wanted = request.threadgroup[axis];
    group.threads_per_grid[axis] = threads;
    group.dispatch_threads_per_threadgroup[axis] = wanted < threads ? wanted : threads;
    group.threadgroups_per_grid[axis] = (threads + wanted - 1) / wanted;
    count *= group.threadgroups_per_grid[axis];
  }
  threadgroup.kernel = [](const Thread* self) { entry(buffers, self); };
  threadgroup.backwards = request.backwards;
  threadgroup.poison = request.poison;
  for (uint64_t step = 0; step < count; step++) {
    if (edge && step == edge && count > 2 * edge) step = count - edge;
    uint64_t index = request.backwards ? count - 1 - step : step;
    unravel(index, group.threadgroups_per_grid, group.threadgroup_position_in_grid);
    threadgroup.run(group);
  }
}

void load_kernel() {
  char path[PATH_MAX] = {};
  receive(path, request.path_bytes);
  void* library = dlopen(path, RTLD_NOW);
  if (!library) fail({}, "%s", dlerror());
  entry = (decltype(entry))dlsym(library, "emulator_entry");
}

// Counts CPU time, so that a busy machine is not mistaken for an endless loop.
void limit_cpu_time(long seconds) {
  itimerval timer = {{0, 0}, {seconds, 0}};
  setitimer(ITIMER_VIRTUAL, &timer, nullptr);
}

// Arithmetic and comparisons then read a subnormal float or bfloat as zero, and never make one.
void flush_subnormals(bool flush) {
#ifdef __x86_64__
  constexpr unsigned kMode = 0x8040;
  __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~kMode) | (flush ? kMode : 0));
#else
  constexpr uint64_t kMode = 1 << 24;
  __builtin_arm_wsr64("fpcr", (__builtin_arm_rsr64("fpcr") & ~kMode) | (flush ? kMode : 0));
#endif
}

size_t shadow_scale, shadow_offset;

// Reads ASan's shadow, which is quicker than asking. An entry is 0, or counts the good bytes.
bool is_addressable(Address address, size_t bytes) {
  Address last = address + bytes - 1;
  const int8_t* entry = (int8_t*)((address >> shadow_scale) + shadow_offset);
  const int8_t* end = (int8_t*)((last >> shadow_scale) + shadow_offset);
  while (entry < end && !*entry) entry++;
  return entry == end && (!*end || int(last & ((1ul << shadow_scale) - 1)) < *end);
}

void serve_launch() {
  receive(&request, sizeof request);
  load_kernel();
  BufferHeader headers[kMaxBuffers];
  Region* regions[kMaxBuffers];
  for (unsigned index = 0; index < request.buffer_count; index++) {
    BufferHeader& header = headers[index];
    receive(&header, sizeof header);
    regions[index] = &memory.add(header.name, header.bytes, header.padding);
    receive(regions[index]->start, header.sent);
    buffers[index] = Address(regions[index]->start + header.origin);
  }

  is_wary = false;
  memory.reports_faults = request.reports_faults;
  flush_subnormals(request.flushes_subnormals);
  limit_cpu_time(request.cpu_seconds);
  run_grid();
  limit_cpu_time(0);

  for (unsigned index = 0; index < request.buffer_count; index++) {
    if (headers[index].is_output) fwrite(regions[index]->start, 1, headers[index].sent, stdout);
  }
  for (unsigned index = 0; index < request.buffer_count; index++) {
    fwrite(&regions[index]->reach, sizeof(size_t), 1, stdout);
  }
  fflush(stdout);
  memory.release_all();
}

}  // namespace

extern "C" {

Address emulator_threadgroup_memory(int variable, unsigned long bytes) {
  return Address(threadgroup.variable(variable, bytes));
}

void emulator_barrier(int flags) { threadgroup.barrier(flags); }

void emulator_negative_modulus() { fail(here(), "%% is undefined for a negative operand"); }

int emulator_misalignment(Address address, int width) {
  return request.needs_alignment ? address % width : 0;
}

void emulator_require_alignment(Address address, int width) {
  if (int past = emulator_misalignment(address, width)) {
    fail(here(), "misaligned address on CUDA: an access of %d bytes, %d past a boundary, in %s",
         width, past, memory.name_at(address));
  }
}

void emulator_set_wary(bool wary) { is_wary = wary; }

bool emulator_is_wary() { return is_wary; }

unsigned emulator_lane() { return threadgroup.lane(); }

unsigned emulator_shuffle(unsigned word, unsigned lane) {
  if (!request.has_simd) fail(here(), "this device has no SIMD-group functions");
  return threadgroup.shuffle(word, lane);
}

unsigned emulator_atomic(Address address, unsigned value, bool keeps_greater) {
  if (!memory.check(address, sizeof value, true, true)) fail(here(), "an atomic on a local");
  unsigned &word = *(unsigned*)address, before = word;
  word = !keeps_greater ? before + value : before > value ? before : value;
  return before;
}

// build.py has the compiler call these, in place of ASan's own, around every load and store.
void __asan_loadN(Address, size_t);
void __asan_storeN(Address, size_t);

void emulator_loadN(Address address, size_t bytes) {
  if (!memory.check(address, bytes, false) && !is_addressable(address, bytes)) {
    __asan_loadN(address, bytes);
  }
}

void emulator_storeN(Address address, size_t bytes) {
  if (!memory.check(address, bytes, true) && !is_addressable(address, bytes)) {
    __asan_storeN(address, bytes);
  }
}

#define EMULATOR_HOOKS(bytes)                                                   \
  void __asan_load##bytes(Address);                                             \
  void __asan_store##bytes(Address);                                            \
  void emulator_load##bytes(Address address) {                                  \
    if (!memory.check(address, bytes, false)) __asan_load##bytes(address);      \
  }                                                                             \
  void emulator_store##bytes(Address address) {                                 \
    if (!memory.check(address, bytes, true)) __asan_store##bytes(address);      \
  }
EMULATOR_HOOKS(1)
EMULATOR_HOOKS(2)
EMULATOR_HOOKS(4)
EMULATOR_HOOKS(8)
EMULATOR_HOOKS(16)

// Most copies are of a few bytes, for which ASan's own memmove is slow to start.
void* emulator_memmove(void* to, const void* from, size_t bytes) {
  emulator_loadN(Address(from), bytes);
  emulator_storeN(Address(to), bytes);
  switch (bytes) {
    case 2: return __builtin_memmove(to, from, 2);
    case 4: return __builtin_memmove(to, from, 4);
    case 8: return __builtin_memmove(to, from, 8);
    case 12: return __builtin_memmove(to, from, 12);
    case 16: return __builtin_memmove(to, from, 16);
    case 32: return __builtin_memmove(to, from, 32);
    default: return memmove(to, from, bytes);
  }
}

void* emulator_memcpy(void* to, const void* from, size_t bytes) {
  return emulator_memmove(to, from, bytes);
}

void* emulator_memset(void* to, int value, size_t bytes) {
  memory.check(Address(to), bytes, true);
  return memset(to, value, bytes);
}

}  // extern "C"

int main() {
  __asan_get_shadow_mapping(&shadow_scale, &shadow_offset);
  for (;;) serve_launch();
}
