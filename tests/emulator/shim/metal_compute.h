// Barriers and SIMD-group functions (section 6.10), and atomics in threadgroup memory.
#pragma once

namespace metal {

enum class mem_flags {
  mem_none = 0,
  mem_device = emulator::kOrdersDeviceMemory,
  mem_threadgroup = emulator::kOrdersThreadgroupMemory,
};
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags flags) { emulator_barrier(int(flags)); }

// The specification has no shuffle of bool, bfloat or a 64-bit integer.
#define EMULATOR_SHUFFLES(T, Bits)                                                    \
  inline T simd_shuffle(T value, ushort lane) {                                       \
    return as_type<T>(Bits(emulator_shuffle(as_type<Bits>(value), lane)));            \
  }                                                                                   \
  inline T simd_shuffle_xor(T value, ushort mask) {                                   \
    return simd_shuffle(value, emulator_lane() ^ mask);                               \
  }                                                                                   \
  inline T simd_shuffle_down(T value, ushort delta) {                                 \
    uint lane = emulator_lane();                                                      \
    return simd_shuffle(value, lane + delta < emulator::kSimdWidth ? lane + delta : lane); \
  }
EMULATOR_SHUFFLES(float, uint)
EMULATOR_SHUFFLES(half, ushort)
EMULATOR_SHUFFLES(int32_t, uint)
EMULATOR_SHUFFLES(uint32_t, uint)
EMULATOR_SHUFFLES(int16_t, ushort)
EMULATOR_SHUFFLES(uint16_t, ushort)
EMULATOR_SHUFFLES(int8_t, uchar)
EMULATOR_SHUFFLES(uint8_t, uchar)

struct simd_vote {
  typedef uint64_t vote_t;
  vote_t emulator_votes;
  explicit constexpr operator vote_t() const { return emulator_votes; }
};
inline simd_vote simd_ballot(bool vote) {
  return simd_vote{emulator_shuffle(uint(vote) << emulator_lane(), emulator::kEveryLane)};
}

// Metal 3.1 has no other order. Kernels repeat their bits, so no atomic of floats is modelled.
enum memory_order { memory_order_relaxed };
struct atomic_uint {
  uint emulator_word;
};
inline uint atomic_fetch_add_explicit(threadgroup atomic_uint* word, uint value, memory_order) {
  return emulator_atomic(emulator::Address(word), value, false);
}
inline uint atomic_fetch_max_explicit(threadgroup atomic_uint* word, uint value, memory_order) {
  return emulator_atomic(emulator::Address(word), value, true);
}

}  // namespace metal
