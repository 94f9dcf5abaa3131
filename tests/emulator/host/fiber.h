// Stacks that take turns on one CPU thread, so that a GPU thread can wait at a barrier.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <stddef.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef __x86_64__
// swapcontext makes a system call and has ASan clear the whole stack's shadow. This does neither.
__attribute__((naked)) static void switch_stacks(void** /* save */, void* /* load */) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

struct Context {
  void* stack_pointer;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    // Six saved registers, the address to return to, and a slot that keeps the ABI's alignment.
    void** frame = (void**)(stack + bytes) - 8;
    frame[6] = (void*)entry;
    stack_pointer = frame;
  }
  void switch_to(Context& next) { switch_stacks(&stack_pointer, next.stack_pointer); }
};
#else
struct Context {
  ucontext_t state;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = bytes;
    makecontext(&state, entry, 0);
    // Hides the stack from ASan's swapcontext, which would forget its redzones.
    state.uc_stack = {};
  }
  void switch_to(Context& next) { swapcontext(&state, &next.state); }
};
#endif

class Fiber {
 public:
  // Runs the fiber until it yields. `body` is called on the first resume and must never return.
  void resume(void (*body)()) {
    if (!stack_) {
      stack_ = (char*)mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      mprotect(stack_, kGuardBytes, PROT_NONE);
      body_ = body;
      context_.prepare(stack_, kStackBytes, start);
    }
    running_ = this;
    __sanitizer_start_switch_fiber(nullptr, stack_, kStackBytes);
    scheduler_.switch_to(context_);
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  }

  // Returns from `resume`.
  static void yield() {
    __sanitizer_start_switch_fiber(nullptr, scheduler_stack_, scheduler_stack_bytes_);
    running_->context_.switch_to(scheduler_);
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  }

 private:
  static void start() {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack_, &scheduler_stack_bytes_);
    running_->body_();
  }

  static constexpr size_t kStackBytes = 512 << 10;
  static constexpr size_t kGuardBytes = 64 << 10;
  static inline Fiber* running_;
  static inline Context scheduler_;
  static inline const void* scheduler_stack_;
  static inline size_t scheduler_stack_bytes_;

  char* stack_ = nullptr;
  void (*body_)() = nullptr;
  Context context_;
};
