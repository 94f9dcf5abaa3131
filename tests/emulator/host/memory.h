// The memory that a kernel sees. Every load and store is checked for bounds and for races.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#include "../shim/interface.h"
#include "site.h"

// One buffer or threadgroup variable.
struct Region {
  char name[64];
  char* start;
  size_t bytes;
  size_t reach;        // One past the highest byte that was touched.
  size_t shared_from;  // For a threadgroup variable, where it starts in the group's memory.
  bool is_shared;
};

// Who last touched a byte of threadgroup memory, and in which phase.
struct Touches {
  static constexpr uint32_t kSeveral = ~0u;
  uint64_t written_in, read_in, updated_in;  // An update is atomic.
  uint32_t writer, reader, updater;
};

// A recent store to device memory.
struct Store {
  uintptr_t address;
  uint64_t phase;
  uint32_t writer;
};

class Memory {
 public:
  static constexpr size_t kMaxThreadgroupBytes = 32 << 10;
  static constexpr size_t kMaxRegions = 48;

  unsigned running_thread = 0;
  bool reports_faults = true;

  // Regions lie so far apart that no offset, however wrong, strays from one into another. Pages
  // cost nothing until they are touched, so a region can be larger than the machine's memory.
  Region& add(const char* name, size_t bytes, size_t misalignment = 0) {
    if (count_ == kMaxRegions) fail(here(), "too many threadgroup variables");
    Region& region = regions_[count_];
    region = {"", arena_ + count_++ * kSpacing + kSpacing / 2 + misalignment, bytes};
    strncpy(region.name, name, sizeof region.name - 1);
    return region;
  }

  Region& add_shared(size_t bytes) {
    if (shared_bytes_ + bytes > kMaxThreadgroupBytes) {
      fail(here(), "%zu bytes of threadgroup memory exceed Metal's 32 KB", shared_bytes_ + bytes);
    }
    Region& region = add("threadgroup memory", bytes);
    region.is_shared = true;
    region.shared_from = shared_bytes_;
    shared_bytes_ += bytes;
    return region;
  }

  void release_shared() {
    while (count_ && regions_[count_ - 1].is_shared) count_--;
    shared_bytes_ = 0;
    pass_barrier(emulator::kOrdersDeviceMemory | emulator::kOrdersThreadgroupMemory);
  }

  void release_all() {
    while (count_) {
      Region& region = regions_[--count_];
      char* page = (char*)(uintptr_t(region.start) & -4096ul);
      madvise(page, region.start + region.bytes - page, MADV_DONTNEED);
    }
  }

  // Starts a new phase. Only the kinds of memory that `flags` names are ordered with the last.
  void pass_barrier(int flags) {
    phase_++;
    if (flags & emulator::kOrdersThreadgroupMemory) shared_fence_ = phase_;
    if (flags & emulator::kOrdersDeviceMemory) device_fence_ = phase_;
  }

  // Returns false for an address outside every region: a local, which ASan judges.
  bool check(uintptr_t address, size_t bytes, bool is_write, bool is_atomic = false) {
    size_t index = (address - uintptr_t(arena_)) / kSpacing;
    if (index >= kMaxRegions) return false;
    if (reports_faults) check_region(index, address, bytes, is_write, is_atomic);
    return true;
  }

  // Out of line, because nearly every access of an unoptimised kernel is to a local.
  __attribute__((noinline)) void check_region(size_t index, uintptr_t address, size_t bytes,
                                              bool is_write, bool is_atomic) {
    if (index >= count_) fail(here(), "access through a wild pointer");
    Region& region = regions_[index];
    ptrdiff_t at = (char*)address - region.start;
    if (at < 0 || at + bytes > region.bytes) {
      fail(here(), "%s of %zu bytes out of bounds: at byte %td of %s, which has %zu",
           is_write ? "write" : "read", bytes, at, region.name, region.bytes);
    }
    if (at + bytes > region.reach) region.reach = at + bytes;
    if (!region.is_shared) check_order(address, is_write);
    for (size_t byte = 0; region.is_shared && byte < bytes; byte++) {
      check_race(region.shared_from + at + byte, is_write, is_atomic);
    }
  }

  const char* name_at(uintptr_t address) const {
    size_t index = (address - uintptr_t(arena_)) / kSpacing;
    return index < count_ ? regions_[index].name : "no buffer";
  }

 private:
  void check_race(size_t byte, bool is_write, bool is_atomic) {
    Touches& last = touches_[byte];
    bool other_wrote = last.written_in >= shared_fence_ && last.writer != running_thread;
    bool other_read = last.read_in >= shared_fence_ && last.reader != running_thread;
    bool other_updated = last.updated_in >= shared_fence_ && last.updater != running_thread;
    other_wrote |= other_updated && !is_atomic;
    if (other_wrote || (is_write && other_read)) {
      fail(here(),
           "a race: thread %u %s byte %zu of threadgroup memory, which another thread %s, with no "
           "mem_threadgroup barrier between",
           running_thread, is_write ? "writes" : "reads", byte, other_wrote ? "wrote" : "read");
    }
    if (is_atomic) {
      last.updated_in = phase_;
      last.updater = other_updated ? Touches::kSeveral : running_thread;
    } else if (is_write) {
      last.written_in = phase_;
      last.writer = running_thread;
    } else {
      last.read_in = phase_;
      last.reader = other_read ? Touches::kSeveral : running_thread;
    }
  }

  // A race within a phase shows when the threads run backwards. One across a barrier would not.
  void check_order(uintptr_t address, bool is_write) {
    Store& last = stores_[address % kRememberedStores];
    bool unordered = last.phase >= device_fence_ && last.phase < phase_;
    if (unordered && last.address == address && last.writer != running_thread) {
      fail(here(), "a race: thread %u touches what thread %u stored, and the barrier between "
           "lacks mem_device", running_thread, last.writer);
    }
    if (is_write) last = {address, phase_, running_thread};
  }

  static constexpr size_t kRememberedStores = 65521;
  static constexpr size_t kSpacing = 1ul << 37;

  char* arena_ = (char*)mmap(nullptr, kMaxRegions * kSpacing, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Region regions_[kMaxRegions];
  size_t count_ = 0, shared_bytes_ = 0;
  Touches touches_[kMaxThreadgroupBytes];
  Store stores_[kRememberedStores];
  uint64_t phase_ = 1, shared_fence_ = 1, device_fence_ = 1;
};
