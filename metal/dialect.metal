// What the kernels need from a GPU, in Metal. cuda_fallback/dialect.cuh defines the same names.
#pragma once

#define POOL_FN inline __attribute__((always_inline))
#define POOL_UNROLL _Pragma("clang loop unroll(full)")
#define POOL_ROLLED _Pragma("clang loop unroll(disable)")
// Where every later turn would leave too. clang keeps a loop rolled if it breaks at a count.
#define POOL_LEAVE_UNROLLED continue
#define POOL_CONSTANT static constant constexpr

typedef long pool_long;

// Packed: aligned only as E is, because a slice can start at any element.
template <typename E, int N>
struct pool_vec {
  E lane[N];
};

template <typename E, int N>
POOL_FN E pool_get(pool_vec<E, N> v, int i) {
  return v.lane[i];
}

template <typename E, int N>
POOL_FN void pool_set(thread pool_vec<E, N>& v, int i, E value) {
  v.lane[i] = value;
}

// The launcher sets this in the copy of a kernel that serves 16-bit inputs which start within a word.
#ifndef POOL_WARY
#define POOL_WARY false
#endif
POOL_FN constexpr bool pool_is_wary() { return POOL_WARY; }
// For the emulator, which can hold any kernel to CUDA's rule of alignment.
POOL_FN void pool_set_wary(bool wary) {}

// A load moves at most four words, so eight 16-bit lanes take one load only as pairs, from the start
// of a 32-bit word. Any other vector is packed, and needs no boundary.
template <int N, typename E>
POOL_FN constexpr bool pool_loads_pairs() {
  return !POOL_WARY && sizeof(E) == 2 && N % 8 == 0 && POOL_TRUSTED_LANES % N == 0;
}

// Counts elements from the last boundary that a load of N needs.
template <int N, typename E>
POOL_FN int pool_misalignment(const device E* data) {
  return pool_loads_pairs<N, E>() ? int(reinterpret_cast<size_t>(data) / 2 & 1) : 0;
}

// Metal's vector of WIDTH words of BYTES bytes, and the packed form that it has in memory.
template <int BYTES, int WIDTH>
struct PoolWords;

#define POOL_WORDS(Word, WIDTH)            \
  template <>                              \
  struct PoolWords<sizeof(Word), WIDTH> {  \
    typedef Word##WIDTH Vector;            \
    typedef packed_##Word##WIDTH Packed;   \
  };
POOL_WORDS(uchar, 2)
POOL_WORDS(uchar, 4)
POOL_WORDS(ushort, 2)
POOL_WORDS(ushort, 4)
POOL_WORDS(uint, 2)
POOL_WORDS(uint, 4)

// Moves a V to or from device memory in the widest packed vectors that divide it.
template <typename V, int BYTES,
          int WIDTH = (sizeof(V) / BYTES % 4 == 0 ? 4 : sizeof(V) / BYTES % 2 == 0 ? 2 : 1)>
struct PoolMover {
  typedef typename PoolWords<BYTES, WIDTH>::Vector Vector;
  typedef typename PoolWords<BYTES, WIDTH>::Packed Packed;
  POOL_CONSTANT int count = sizeof(V) / sizeof(Vector);
  union Both {
    Vector vectors[count];
    V value;
  };

  static POOL_FN V load(const device V* from) {
    Both both;
    POOL_UNROLL
    for (int i = 0; i < count; i++) both.vectors[i] = Vector(((const device Packed*)from)[i]);
    return both.value;
  }

  static POOL_FN void store(device V* to, V value) {
    Both both;
    both.value = value;
    POOL_UNROLL
    for (int i = 0; i < count; i++) ((device Packed*)to)[i] = Packed(both.vectors[i]);
  }
};

template <typename V, int BYTES>
struct PoolMover<V, BYTES, 1> {
  static POOL_FN V load(const device V* from) { return *from; }
  static POOL_FN void store(device V* to, V value) { *to = value; }
};

template <int N, typename E>
POOL_FN pool_vec<E, N> pool_load_aligned(const device E* from) {
  constexpr int BYTES = pool_loads_pairs<N, E>() || alignof(E) > 4 ? 4 : alignof(E);
  return PoolMover<pool_vec<E, N>, BYTES>::load((const device pool_vec<E, N>*)from);
}

// At a multiple of N elements into an output, which is a new array and so aligned.
template <typename E, int N>
POOL_FN void pool_store(device E* to, pool_vec<E, N> v) {
  constexpr int BYTES = N % 8 == 0 || alignof(E) > 4 ? 4 : alignof(E);
  PoolMover<pool_vec<E, N>, BYTES>::store((device pool_vec<E, N>*)to, v);
}

// Copies 16 bytes from one boundary to another. Other threads may read them after pool_barrier().
template <typename E>
POOL_FN void pool_copy_chunk(threadgroup E* to, const device E* from) {
  constexpr int N = 16 / sizeof(E);
  *(threadgroup pool_vec<E, N>*)to = pool_load_aligned<N>(from);
}

POOL_FN void pool_barrier() {
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Orders a group's stores to device memory.
POOL_FN void pool_device_barrier() {
  threadgroup_barrier(mem_flags::mem_device);
}

// The word of the thread `delta` places on in this SIMD group of 32. All 32 must call it together.
POOL_FN uint pool_shuffle_word(uint word, int delta) {
  return metal::simd_shuffle_down(word, ushort(delta));
}

// metal::max and metal::min drop NaN.
template <typename E, int N>
POOL_FN pool_vec<E, N> pool_max(pool_vec<E, N> a, pool_vec<E, N> b) {
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    if (b.lane[i] > a.lane[i] || metal::isnan(float(b.lane[i]))) a.lane[i] = b.lane[i];
  }
  return a;
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_min(pool_vec<E, N> a, pool_vec<E, N> b) {
  POOL_UNROLL
  for (int i = 0; i < N; i++) {
    if (b.lane[i] < a.lane[i] || metal::isnan(float(b.lane[i]))) a.lane[i] = b.lane[i];
  }
  return a;
}

template <typename E, int N>
POOL_FN pool_vec<E, N> pool_round(pool_vec<float, N> exact) {
  pool_vec<E, N> rounded;
  POOL_UNROLL
  for (int i = 0; i < N; i++) rounded.lane[i] = E(exact.lane[i]);
  return rounded;
}

POOL_FN bool pool_is_nan(float x) { return metal::isnan(x); }
POOL_FN uint pool_mulhi(uint a, uint b) { return metal::mulhi(a, b); }
POOL_FN float pool_from_bits(int bits) { return as_type<float>(bits); }
POOL_FN int pool_bits(float x) { return as_type<int>(x); }
// With one zero and one NaN, whose bits are all set but for the sign.
POOL_FN int pool_canonical_bits(float x) {
  const int bits = as_type<int>(x), magnitude = bits & 0x7fffffff;
  return magnitude > 0x7f800000 ? 0x7fffffff : magnitude ? bits : 0;
}
POOL_FN float pool_sqrt(float x) { return metal::precise::sqrt(x); }
POOL_FN float pool_pow(float x, float y) { return metal::precise::pow(x, y); }
POOL_FN float pool_quick_divide(float x, float y) { return metal::fast::divide(x, y); }
POOL_FN float pool_quick_sqrt(float x) { return metal::fast::sqrt(x); }

// A gradient's share of a window. Each cell adds up many, and an exact division takes 31 cycles.
POOL_FN float pool_share_of(float x, float cells) { return metal::fast::divide(x, cells); }
