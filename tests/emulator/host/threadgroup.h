// Runs the threads of one threadgroup in turns, holding them at barriers and shuffles.
#pragma once

#include "../shim/interface.h"
#include "fiber.h"
#include "memory.h"
#include "site.h"

using emulator::kSimdWidth;
using emulator::Thread;

inline void unravel(uint64_t index, const unsigned* extent, unsigned* position) {
  for (int axis = 0; axis < 3; axis++) {
    position[axis] = index % extent[axis];
    index /= extent[axis];
  }
}

class Threadgroup {
 public:
  void (*kernel)(const Thread*);
  bool backwards;
  uint8_t poison;

  explicit Threadgroup(Memory& memory) : memory_(memory) { instance_ = this; }

  // `group` holds the attributes that the whole grid shares, and this threadgroup's position.
  void run(const Thread& group) {
    place_threads(group);
    do {
      for (unsigned step = 0; step < count_; step++) resume(backwards ? count_ - 1 - step : step);
    } while (complete_shuffles() || complete_barrier());
    variable_count_ = 0;
    memory_.release_shared();
  }

  unsigned lane() const { return running_->thread.thread_index_in_simdgroup; }

  void barrier(int flags) {
    running_->word = flags;
    wait(kAtBarrier);
  }

  unsigned shuffle(unsigned word, unsigned lane) {
    running_->word = word;
    running_->wanted_lane = lane;
    wait(kAtShuffle);
    return running_->received;
  }

  char* variable(int id, size_t bytes) {
    for (unsigned index = 0; index < variable_count_; index++) {
      if (variables_[index].id == id) return variables_[index].start;
    }
    char* start = (char*)memset(memory_.add_shared(bytes).start, poison, bytes);
    variables_[variable_count_++] = {id, start};
    return start;
  }

 private:
  enum State { kReady, kAtBarrier, kAtShuffle, kFinished };

  struct Worker {
    Thread thread;
    Fiber fiber;
    void* outermost_frame;
    State state;
    Site site;
    unsigned word, wanted_lane, received;
  };

  struct Variable {
    int id;
    char* start;
  };

  void place_threads(Thread group) {
    unsigned corner[3];
    count_ = 1;
    for (int axis = 0; axis < 3; axis++) {
      unsigned full = group.dispatch_threads_per_threadgroup[axis];
      corner[axis] = group.threadgroup_position_in_grid[axis] * full;
      // Metal shrinks the groups at the edge rather than rounding the grid up.
      unsigned left = group.threads_per_grid[axis] - corner[axis];
      group.threads_per_threadgroup[axis] = left < full ? left : full;
      count_ *= group.threads_per_threadgroup[axis];
    }
    group.threads_per_simdgroup = kSimdWidth;
    group.simdgroups_per_threadgroup = (count_ + kSimdWidth - 1) / kSimdWidth;
    for (unsigned index = 0; index < count_; index++) {
      workers_[index].state = kReady;
      Thread& thread = workers_[index].thread = group;
      thread.thread_index_in_threadgroup = index;
      thread.thread_index_in_simdgroup = index % kSimdWidth;
      thread.simdgroup_index_in_threadgroup = index / kSimdWidth;
      unravel(index, group.threads_per_threadgroup, thread.thread_position_in_threadgroup);
      for (int axis = 0; axis < 3; axis++) {
        thread.thread_position_in_grid[axis] =
            corner[axis] + thread.thread_position_in_threadgroup[axis];
      }
    }
  }

  static void work() {
    Worker& self = *instance_->running_;
    Site::outermost_frame = self.outermost_frame = __builtin_frame_address(0);
    for (;;) {
      instance_->kernel(&self.thread);
      self.state = kFinished;
      Fiber::yield();
    }
  }

  void resume(unsigned index) {
    running_ = &workers_[index];
    if (running_->state != kReady) return;
    memory_.running_thread = index;
    Site::outermost_frame = running_->outermost_frame;
    running_->fiber.resume(work);
  }

  void wait(State state) {
    running_->state = state;
    running_->site.capture();
    Fiber::yield();
  }

  bool complete_shuffles() {
    bool any = false;
    for (unsigned first = 0; first < count_; first += kSimdWidth) {
      unsigned left = count_ - first;
      any |= complete_shuffle(&workers_[first], left < kSimdWidth ? left : kSimdWidth);
    }
    return any;
  }

  // What an inactive lane gives is undefined, so the reader gets poison.
  bool complete_shuffle(Worker* lanes, unsigned width) {
    const Site* site = nullptr;
    unsigned every = 0;
    for (Worker* lane = lanes; lane < lanes + width; lane++) {
      if (lane->state == kAtShuffle) every |= lane->word;
    }
    for (Worker* lane = lanes; lane < lanes + width; lane++) {
      if (lane->state != kAtShuffle) continue;
      if (site && lane->site != *site) fail(*site, "the lanes of a SIMD group diverge at a shuffle");
      site = &lane->site;
      bool is_active = lane->wanted_lane < width && lanes[lane->wanted_lane].state == kAtShuffle;
      lane->received = is_active ? lanes[lane->wanted_lane].word : poison * 0x01010101u;
      if (lane->wanted_lane == emulator::kEveryLane) lane->received = every;
    }
    for (Worker* lane = lanes; lane < lanes + width; lane++) {
      if (lane->state == kAtShuffle) lane->state = kReady;
    }
    return site;
  }

  bool complete_barrier() {
    Worker& first = workers_[0];
    for (unsigned index = 1; index < count_; index++) {
      Worker& other = workers_[index];
      if (other.state != first.state || (first.state == kAtBarrier && other.site != first.site)) {
        fail(first.state == kFinished ? other.site : first.site,
             "barrier not reached by all threads (threads 0 and %u diverge)", index);
      }
    }
    if (first.state == kFinished) return false;
    memory_.pass_barrier(first.word);
    for (unsigned index = 0; index < count_; index++) workers_[index].state = kReady;
    return true;
  }

  static constexpr unsigned kMaxThreads = 1024;
  static inline Threadgroup* instance_;

  Memory& memory_;
  Worker workers_[kMaxThreads];
  Worker* running_;
  unsigned count_;
  Variable variables_[Memory::kMaxRegions];
  unsigned variable_count_ = 0;
};
