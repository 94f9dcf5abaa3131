// Address spaces, and scalar and vector types (sections 2 and 4).
#pragma once

#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
// OpenCL's own __constant and __local are stricter than Metal's. These four are disjoint, and
// implicit copy constructors accept them all.
#define device __attribute__((address_space(1)))
#define threadgroup __attribute__((address_space(3)))
#define constant const __global
#define thread __private
// Keywords of OpenCL that are ordinary names in Metal.
#define global emulator_global
#define local emulator_local
#define generic emulator_generic
#define pipe emulator_pipe
#define read_only emulator_read_only
#define write_only emulator_write_only
#define read_write emulator_read_write
#define vec_step emulator_vec_step
#else
#define device
#define threadgroup
#define constant
#define thread
// Forced inlining only slows an unoptimized build.
#define always_inline
typedef _Float16 half;
#endif

typedef signed char int8_t;
typedef unsigned char uchar, uint8_t;
typedef short int16_t;
typedef unsigned short ushort, uint16_t;
typedef int int32_t;
typedef unsigned uint, uint32_t;
typedef long int64_t, ptrdiff_t;
typedef unsigned long ulong, uint64_t, size_t;

#define METAL_FUNC inline

template <typename To, typename From>
constexpr To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

namespace emulator {
template <typename T> struct only_half {};
template <> struct only_half<half> { typedef void type; };
}  // namespace emulator

// A class, so that the conversions Metal wants spelled out are errors when implicit.
struct bfloat {
  ushort emulator_bits;

  bfloat() = default;
  template <typename T>
  explicit constexpr bfloat(T value) : emulator_bits(round_to_even(float(value))) {}
  constexpr operator float() const { return as_type<float>(uint(emulator_bits) << 16); }
  // Chosen over the float route for an implicit `half h = b`; a cast picks the explicit one.
  template <typename T, typename = typename emulator::only_half<T>::type>
  operator T() const = delete;
  explicit constexpr operator half() const { return half(operator float()); }

 private:
  static constexpr ushort round_to_even(float value) {
    uint bits = as_type<uint>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
};

#define EMULATOR_BFLOAT_OPERATOR(op)                                                  \
  constexpr bfloat operator op(bfloat a, bfloat b) { return bfloat(float(a) op float(b)); } \
  inline void operator op##=(bfloat& a, bfloat b) { a = a op b; }
EMULATOR_BFLOAT_OPERATOR(+)
EMULATOR_BFLOAT_OPERATOR(-)
EMULATOR_BFLOAT_OPERATOR(*)
EMULATOR_BFLOAT_OPERATOR(/)
constexpr bfloat operator-(bfloat a) { return bfloat(-float(a)); }

typedef half float16_t;
typedef bfloat bfloat16_t;

namespace emulator {
template <typename T, int N>
struct Vector {
  static_assert(N == 2 || N == 3 || N == 4, "a Metal vector has 2, 3 or 4 components");
  typedef T aligned __attribute__((ext_vector_type(N)));
};

template <typename T, int N>
struct PackedVector {
  static_assert(N == 2 || N == 4, "the emulator models packed vectors of 2 and 4 components");
  typedef T packed __attribute__((ext_vector_type(N), aligned(sizeof(T))));
};
}  // namespace emulator

// Vectors are built with braces here, and cannot hold bfloat.
namespace metal {
template <typename T, int N> using vec = typename emulator::Vector<T, N>::aligned;
template <typename T, int N> using packed_vec = typename emulator::PackedVector<T, N>::packed;
}  // namespace metal

#define EMULATOR_VECTORS(T)                        \
  typedef metal::vec<T, 2> T##2;                   \
  typedef metal::vec<T, 3> T##3;                   \
  typedef metal::vec<T, 4> T##4;                   \
  typedef metal::packed_vec<T, 2> packed_##T##2;   \
  typedef metal::packed_vec<T, 4> packed_##T##4;
EMULATOR_VECTORS(char)
EMULATOR_VECTORS(uchar)
EMULATOR_VECTORS(short)
EMULATOR_VECTORS(ushort)
EMULATOR_VECTORS(int)
EMULATOR_VECTORS(uint)
EMULATOR_VECTORS(half)
EMULATOR_VECTORS(float)
