// Where a GPU thread is in the kernel, and how the runner reports a fault there.
#pragma once

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

// A whole call stack, because every barrier is the same line of the dialect's helper.
struct Site {
  static constexpr int kMaxDepth = 48;
  // The frame that called the running thread's kernel.
  static inline void* outermost_frame;

  int depth = 0;
  void* returns[kMaxDepth];

  __attribute__((noinline)) void capture() {
    depth = 0;
    void** frame = (void**)__builtin_frame_address(0);
    for (; frame < outermost_frame && depth < kMaxDepth; frame = (void**)frame[0]) {
      returns[depth++] = frame[1];
    }
  }

  bool operator!=(const Site& other) const {
    return depth != other.depth || memcmp(returns, other.returns, depth * sizeof(void*));
  }
};

// Prints the stack in the sanitizers' form, which runner.py reads.
[[noreturn]] inline void fail(const Site& site, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("fault: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  for (int level = 0; level < site.depth; level++) {
    Dl_info library;
    char* call = (char*)site.returns[level] - 1;
    if (!dladdr(call, &library)) continue;
    fprintf(stderr, "    #%d (%s+0x%tx)\n", level, library.dli_fname,
            call - (char*)library.dli_fbase);
  }
  _exit(1);
}

inline Site here() {
  Site site;
  site.capture();
  return site;
}
