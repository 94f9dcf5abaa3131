// Common, integer, relational and math functions (sections 6.3 to 6.6).
//
// They are overloads rather than templates, so that mixed argument types are ambiguous as in Metal.
// There is no erf, expm1, log1p, cbrt or hypot, because Metal has none.
#pragma once

#define INFINITY __builtin_inff()
#define HUGE_VALF INFINITY
#define NAN __builtin_nanf("")
#define MAXFLOAT __FLT_MAX__
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define INT_MAX __INT_MAX__
#define INT_MIN (-__INT_MAX__ - 1)
#define UINT_MAX 0xffffffffu
#define M_E_F 2.718281828f
#define M_LOG2E_F 1.442695041f
#define M_LOG10E_F 0.434294482f
#define M_LN2_F 0.693147181f
#define M_LN10_F 2.302585093f
#define M_PI_F 3.141592654f
#define M_PI_2_F 1.570796327f
#define M_2_SQRTPI_F 1.128379167f
#define M_SQRT2_F 1.414213562f
#define M_SQRT1_2_F 0.707106781f

namespace emulator {

// `a % b` is rewritten as `a % Modulo() % b`: a negative operand is undefined (section 3.1).
struct Modulo {};
template <typename T> struct Dividend { T value; };
template <typename T> constexpr Dividend<T> operator%(T a, Modulo) { return {a}; }
template <typename T, typename U> constexpr auto operator%(Dividend<T> a, U b) {
  if (a.value < 0 || b < 0) emulator_negative_modulus();
  return a.value % b;
}

inline float rounded_to(float step, float x) { return __builtin_rintf(x / step) * step; }

}  // namespace emulator

namespace metal {

#define EMULATOR_INTEGER_FUNCTIONS(T)                                   \
  inline T min(T a, T b) { return a < b ? a : b; }                      \
  inline T max(T a, T b) { return a > b ? a : b; }                      \
  inline T clamp(T a, T low, T high) { return min(max(a, low), high); } \
  inline T abs(T a) { return a < 0 ? -a : a; }                          \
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
inline uint clz(uint a) { return a ? __builtin_clz(a) : 32; }
inline uint ctz(uint a) { return a ? __builtin_ctz(a) : 32; }
inline uint popcount(uint a) { return __builtin_popcount(a); }

#define EMULATOR_RELATIONAL_FUNCTIONS(T)                             \
  inline T select(T a, T b, bool second) { return second ? b : a; }  \
  inline bool isnan(T a) { return __builtin_isnan(float(a)); }       \
  inline bool isinf(T a) { return __builtin_isinf(float(a)); }       \
  inline bool isfinite(T a) { return __builtin_isfinite(float(a)); } \
  inline bool signbit(T a) { return as_type<int>(float(a)) < 0; }
EMULATOR_RELATIONAL_FUNCTIONS(float)
EMULATOR_RELATIONAL_FUNCTIONS(half)
EMULATOR_RELATIONAL_FUNCTIONS(bfloat)

#define EMULATOR_UNARY(T, name) inline T name(T a) { return T(__builtin_##name##f(a)); }
#define EMULATOR_BINARY(T, name) inline T name(T a, T b) { return T(__builtin_##name##f(a, b)); }

// As exact in the fast variant as in the precise one.
#define EMULATOR_EXACT_FUNCTIONS(T)                                                           \
  EMULATOR_UNARY(T, fabs) EMULATOR_UNARY(T, floor) EMULATOR_UNARY(T, ceil)                    \
  EMULATOR_UNARY(T, rint) EMULATOR_UNARY(T, round) EMULATOR_UNARY(T, trunc)                   \
  EMULATOR_UNARY(T, exp2) EMULATOR_UNARY(T, sqrt) EMULATOR_UNARY(T, asin)                     \
  EMULATOR_UNARY(T, acos) EMULATOR_UNARY(T, atan)                                             \
  EMULATOR_BINARY(T, fmin) EMULATOR_BINARY(T, fmax) EMULATOR_BINARY(T, copysign)              \
  inline T abs(T a) { return T(__builtin_fabsf(a)); }                                         \
  inline T min(T a, T b) { return T(__builtin_fminf(a, b)); }                                 \
  inline T max(T a, T b) { return T(__builtin_fmaxf(a, b)); }                                 \
  inline T clamp(T a, T low, T high) { return T(__builtin_fminf(__builtin_fmaxf(a, low), high)); } \
  inline T rsqrt(T a) { return T(1.0f / __builtin_sqrtf(a)); }                                \
  inline T fma(T a, T b, T c) { return T(__builtin_fmaf(a, b, c)); }

#define EMULATOR_PRECISE_FUNCTIONS(T)                                                         \
  EMULATOR_EXACT_FUNCTIONS(T)                                                                 \
  EMULATOR_UNARY(T, exp) EMULATOR_UNARY(T, log) EMULATOR_UNARY(T, log2)                       \
  EMULATOR_UNARY(T, log10) EMULATOR_UNARY(T, sin) EMULATOR_UNARY(T, cos)                      \
  EMULATOR_UNARY(T, tan) EMULATOR_UNARY(T, sinh) EMULATOR_UNARY(T, cosh)                      \
  EMULATOR_UNARY(T, tanh) EMULATOR_UNARY(T, asinh) EMULATOR_UNARY(T, acosh)                   \
  EMULATOR_UNARY(T, atanh)                                                                    \
  EMULATOR_BINARY(T, pow) EMULATOR_BINARY(T, fmod) EMULATOR_BINARY(T, atan2)                  \
  inline T divide(T a, T b) { return a / b; }

namespace precise {
EMULATOR_PRECISE_FUNCTIONS(float)
// From MLX's prelude.
EMULATOR_UNARY(bfloat, exp)
}

// The formulas and error bounds of table 8.2, so that a kernel that leans on more shows it.
namespace fast {
EMULATOR_EXACT_FUNCTIONS(float)
inline float divide(float a, float b) { return a * (1.0f / b); }
inline float exp(float a) { return exp2(a * M_LOG2E_F); }
inline float log2(float a) {
  return a < 0.5f || a > 2.0f ? precise::log2(a) : emulator::rounded_to(1.0f / (1 << 21), precise::log2(a));
}
inline float log(float a) { return log2(a) * M_LN2_F; }
inline float log10(float a) { return log(a) * M_LOG10E_F; }
inline float pow(float a, float b) { return exp2(b * log2(a)); }
inline float sin(float a) { return emulator::rounded_to(1.0f / (1 << 12), precise::sin(a)); }
inline float cos(float a) { return emulator::rounded_to(1.0f / (1 << 12), precise::cos(a)); }
inline float tan(float a) { return divide(sin(a), cos(a)); }
inline float sinh(float a) { return 0.5f * (exp(a) - exp(-a)); }
inline float cosh(float a) { return 0.5f * (exp(a) + exp(-a)); }
inline float tanh(float a) { return (exp(2.0f * a) - 1.0f) / (exp(2.0f * a) + 1.0f); }
}  // namespace fast

// MLX asks for safe arithmetic but leaves the functions at their default, fast (section 1.6.3).
using fast::abs; using fast::acos; using fast::asin; using fast::atan; using fast::ceil;
using fast::clamp; using fast::copysign; using fast::cos; using fast::cosh; using fast::divide;
using fast::exp; using fast::exp2; using fast::fabs; using fast::floor; using fast::fma;
using fast::fmax; using fast::fmin; using fast::log; using fast::log10; using fast::log2;
using fast::max; using fast::min; using fast::pow; using fast::rint; using fast::round;
using fast::rsqrt; using fast::sin; using fast::sinh; using fast::sqrt; using fast::tan;
using fast::tanh; using fast::trunc;
inline float sign(float a) { return a > 0 ? 1.0f : a < 0 ? -1.0f : a == 0 ? a : 0.0f; }

EMULATOR_PRECISE_FUNCTIONS(half)
// Metal has none for bfloat. MLX's prelude adds them.
EMULATOR_PRECISE_FUNCTIONS(bfloat)

}  // namespace metal
