// The part of Metal's language and library that the emulator models.
//
// Each kernel is compiled twice against this header: as C++ for OpenCL, to check types and address
// spaces, and as plain C++, to run. No C library is included, so a kernel cannot lean on one.
#pragma once

#include "interface.h"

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

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define INT_MAX __INT_MAX__
#define INT_MIN (-__INT_MAX__ - 1)
#define UINT_MAX 0xffffffffu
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

namespace metal {

// Storage and alignment only: no arithmetic and no swizzles.
template <typename T, int N> struct vec;
template <typename T> struct alignas(2 * sizeof(T)) vec<T, 2> { T x, y; };
template <typename T> struct alignas(4 * sizeof(T)) vec<T, 3> { T x, y, z; };
template <typename T> struct alignas(4 * sizeof(T)) vec<T, 4> { T x, y, z, w; };

// Declared so that a kernel's own type of the same name is ambiguous, as it is on a Mac.
template <typename T, size_t N> struct array;
template <typename T, int Columns, int Rows> struct matrix;
template <typename T> struct atomic;
struct sampler;

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { emulator_barrier(line); }

// Overloads rather than templates, so that mixed argument types are ambiguous as in Metal.
#define EMULATOR_INTEGER_FUNCTIONS(T)                                    \
  inline T min(T a, T b) { return a < b ? a : b; }                       \
  inline T max(T a, T b) { return a > b ? a : b; }                       \
  inline T clamp(T a, T low, T high) { return min(max(a, low), high); }  \
  inline T abs(T a) { return a < 0 ? -a : a; }                           \
  inline T select(T a, T b, bool second) { return second ? b : a; }
EMULATOR_INTEGER_FUNCTIONS(int8_t)
EMULATOR_INTEGER_FUNCTIONS(uint8_t)
EMULATOR_INTEGER_FUNCTIONS(int16_t)
EMULATOR_INTEGER_FUNCTIONS(uint16_t)
EMULATOR_INTEGER_FUNCTIONS(int32_t)
EMULATOR_INTEGER_FUNCTIONS(uint32_t)
EMULATOR_INTEGER_FUNCTIONS(int64_t)
EMULATOR_INTEGER_FUNCTIONS(uint64_t)

inline uint mulhi(uint a, uint b) { return uint(ulong(a) * b >> 32); }
inline int mulhi(int a, int b) { return int(long(a) * b >> 32); }

#define EMULATOR_MATH_FUNCTIONS(T)                                                \
  inline T fmin(T a, T b) { return T(__builtin_fminf(a, b)); }                    \
  inline T fmax(T a, T b) { return T(__builtin_fmaxf(a, b)); }                    \
  inline T min(T a, T b) { return fmin(a, b); }                                   \
  inline T max(T a, T b) { return fmax(a, b); }                                   \
  inline T clamp(T a, T low, T high) { return fmin(fmax(a, low), high); }         \
  inline T abs(T a) { return T(__builtin_fabsf(a)); }                             \
  inline T fabs(T a) { return abs(a); }                                           \
  inline T floor(T a) { return T(__builtin_floorf(a)); }                          \
  inline T ceil(T a) { return T(__builtin_ceilf(a)); }                            \
  inline T rint(T a) { return T(__builtin_rintf(a)); }                            \
  inline T copysign(T a, T b) { return T(__builtin_copysignf(a, b)); }            \
  inline T sqrt(T a) { return T(__builtin_sqrtf(a)); }                            \
  inline T rsqrt(T a) { return T(1.0f / __builtin_sqrtf(a)); }                    \
  inline T exp(T a) { return T(__builtin_expf(a)); }                              \
  inline T exp2(T a) { return T(__builtin_exp2f(a)); }                            \
  inline T log(T a) { return T(__builtin_logf(a)); }                              \
  inline T log2(T a) { return T(__builtin_log2f(a)); }                            \
  inline T pow(T a, T b) { return T(__builtin_powf(a, b)); }                      \
  inline T fma(T a, T b, T c) { return T(__builtin_fmaf(a, b, c)); }              \
  inline T divide(T a, T b) { return a / b; }

#define EMULATOR_FLOAT_FUNCTIONS(T)                                       \
  EMULATOR_MATH_FUNCTIONS(T)                                              \
  inline T select(T a, T b, bool second) { return second ? b : a; }       \
  inline bool isnan(T a) { return __builtin_isnan(float(a)); }            \
  inline bool isinf(T a) { return __builtin_isinf(float(a)); }            \
  inline bool isfinite(T a) { return __builtin_isfinite(float(a)); }
EMULATOR_FLOAT_FUNCTIONS(float)
EMULATOR_FLOAT_FUNCTIONS(half)
EMULATOR_FLOAT_FUNCTIONS(bfloat)

namespace precise {
EMULATOR_MATH_FUNCTIONS(float)
}
namespace fast {
EMULATOR_MATH_FUNCTIONS(float)
}

}  // namespace metal

using namespace metal;

#define EMULATOR_VECTORS(T) \
  typedef vec<T, 2> T##2;   \
  typedef vec<T, 3> T##3;   \
  typedef vec<T, 4> T##4;
EMULATOR_VECTORS(ushort)
EMULATOR_VECTORS(int)
EMULATOR_VECTORS(uint)
EMULATOR_VECTORS(half)
EMULATOR_VECTORS(float)
