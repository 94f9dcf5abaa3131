// Runs compiled kernels for runner.py. It lives across launches, because starting a sanitized
// process costs more than most launches do, and exits with a report on stderr at the first fault.
//
// stdin:  Request, the library's path, then a BufferHeader and the contents of each buffer.
// stdout: the contents of each output buffer, then one byte to say that the launch ended.

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "fiber.h"
#include "interface.h"

using emulator::Address;
using emulator::Thread;

namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kMaxBuffers = 31;
constexpr unsigned kMaxThreadgroupVariables = 64;
constexpr size_t kMaxThreadgroupBytes = 32 << 10;
constexpr int kFinished = -1;

struct Request {
  uint64_t grid[3], threadgroup[3];
  uint64_t backwards, poison, cpu_seconds, buffer_count, path_bytes;
};

struct BufferHeader {
  uint64_t bytes;
  uint64_t padding;  // Unused bytes ahead of the contents, which misalign them.
  uint64_t origin;   // Where in the contents the kernel's pointer points.
  uint64_t is_output;
};

struct Worker {
  Thread thread;
  Fiber fiber;
  int stopped_at;  // The line of a barrier, or kFinished.
};

struct ThreadgroupVariable {
  int id;
  void* memory;
};

Request request;
decltype(&emulator_entry) entry;
Address buffers[kMaxBuffers];
Worker workers[kMaxThreads];
Worker* current;
ThreadgroupVariable variables[kMaxThreadgroupVariables];
unsigned variable_count;
size_t threadgroup_bytes;

[[noreturn]] void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  _exit(1);
}

void receive(void* destination, size_t bytes) {
  if (fread(destination, 1, bytes, stdin) != bytes) _exit(0);
}

uint64_t in_order(uint64_t step, uint64_t count) {
  return request.backwards ? count - 1 - step : step;
}

void unravel(uint64_t index, const unsigned* extent, unsigned* position) {
  for (int axis = 0; axis < 3; axis++) {
    position[axis] = index % extent[axis];
    index /= extent[axis];
  }
}

void work() {
  for (;;) {
    entry(buffers, &current->thread);
    current->stopped_at = kFinished;
    Fiber::yield();
  }
}

// Runs each thread up to its next barrier, over and over, until all have finished.
void run_threads(unsigned count) {
  for (;;) {
    for (unsigned step = 0; step < count; step++) {
      current = &workers[in_order(step, count)];
      current->fiber.resume(work);
    }
    int first = workers[0].stopped_at;
    for (unsigned index = 1; index < count; index++) {
      int other = workers[index].stopped_at;
      if (other != first) {
        fail("kernel.metal:%d: barrier not reached by all threads (threads 0 and %u diverge)\n",
             first == kFinished ? other : first, index);
      }
    }
    if (first == kFinished) return;
  }
}

// `group` holds the attributes that the whole grid shares, and this threadgroup's position.
void run_threadgroup(Thread group) {
  unsigned corner[3], count = 1;
  for (int axis = 0; axis < 3; axis++) {
    unsigned full = group.dispatch_threads_per_threadgroup[axis];
    corner[axis] = group.threadgroup_position_in_grid[axis] * full;
    // Metal shrinks the groups at the edge rather than rounding the grid up.
    unsigned left = group.threads_per_grid[axis] - corner[axis];
    group.threads_per_threadgroup[axis] = left < full ? left : full;
    count *= group.threads_per_threadgroup[axis];
  }
  for (unsigned index = 0; index < count; index++) {
    Thread& thread = workers[index].thread = group;
    thread.thread_index_in_threadgroup = index;
    unravel(index, group.threads_per_threadgroup, thread.thread_position_in_threadgroup);
    for (int axis = 0; axis < 3; axis++) {
      thread.thread_position_in_grid[axis] =
          corner[axis] + thread.thread_position_in_threadgroup[axis];
    }
  }
  run_threads(count);
  while (variable_count) free(variables[--variable_count].memory);
  threadgroup_bytes = 0;
}

void run_grid() {
  Thread group = {};
  uint64_t count = 1;
  for (int axis = 0; axis < 3; axis++) {
    uint64_t threads = request.grid[axis], wanted = request.threadgroup[axis];
    group.threads_per_grid[axis] = threads;
    group.dispatch_threads_per_threadgroup[axis] = wanted < threads ? wanted : threads;
    group.threadgroups_per_grid[axis] = (threads + wanted - 1) / wanted;
    count *= group.threadgroups_per_grid[axis];
  }
  for (uint64_t step = 0; step < count; step++) {
    unravel(in_order(step, count), group.threadgroups_per_grid, group.threadgroup_position_in_grid);
    run_threadgroup(group);
  }
}

void load_kernel() {
  char* path = (char*)calloc(request.path_bytes + 1, 1);
  receive(path, request.path_bytes);
  void* library = dlopen(path, RTLD_NOW);
  if (!library) fail("%s\n", dlerror());
  entry = (decltype(entry))dlsym(library, "emulator_entry");
  free(path);
}

// Counts CPU time, so that a busy machine is not mistaken for an endless loop.
void limit_cpu_time(long seconds) {
  itimerval timer = {{0, 0}, {seconds, 0}};
  setitimer(ITIMER_VIRTUAL, &timer, nullptr);
}

void serve_launch() {
  receive(&request, sizeof request);
  load_kernel();
  BufferHeader headers[kMaxBuffers];
  char* contents[kMaxBuffers];
  for (unsigned index = 0; index < request.buffer_count; index++) {
    BufferHeader& header = headers[index];
    receive(&header, sizeof header);
    // An allocation of the exact size puts ASan's redzone right after the last element.
    char* allocation = (char*)malloc(header.padding + header.bytes);
    memset(allocation, request.poison, header.padding);
    __asan_poison_memory_region(allocation, header.bytes ? header.padding : header.padding + 1);
    contents[index] = allocation + header.padding;
    receive(contents[index], header.bytes);
    buffers[index] = Address(contents[index] + header.origin);
  }

  limit_cpu_time(request.cpu_seconds);
  run_grid();
  limit_cpu_time(0);

  for (unsigned index = 0; index < request.buffer_count; index++) {
    if (headers[index].is_output) fwrite(contents[index], 1, headers[index].bytes, stdout);
    free(contents[index] - headers[index].padding);
  }
  putchar('\n');
  fflush(stdout);
}

}  // namespace

extern "C" void emulator_barrier(int line) {
  current->stopped_at = line;
  Fiber::yield();
}

extern "C" Address emulator_threadgroup_memory(int variable, unsigned long bytes) {
  for (unsigned index = 0; index < variable_count; index++) {
    if (variables[index].id == variable) return Address(variables[index].memory);
  }
  threadgroup_bytes += bytes;
  if (threadgroup_bytes > kMaxThreadgroupBytes) {
    fail("%zu bytes of threadgroup memory exceed Metal's 32 KB\n", threadgroup_bytes);
  }
  if (variable_count == kMaxThreadgroupVariables) fail("too many threadgroup variables\n");
  void* memory = memset(malloc(bytes), request.poison, bytes);
  variables[variable_count++] = {variable, memory};
  return Address(memory);
}

int main() {
  for (;;) serve_launch();
}
