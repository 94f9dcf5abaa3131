// Barriers and SIMD-group shuffles (section 6.10).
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

}  // namespace metal
