// What alignment.py writes into a kernel.
#pragma once

namespace emulator {

// As in cuda_fallback/dialect.cuh. Other types are as aligned here as there, and UBSan checks them.
template <typename T, typename = void>
struct Width {
  enum { bytes = 1 };
};

// A pool_vec, of any namespace.
template <template <typename, int> class Vector, typename E, int N>
struct Width<Vector<E, N>, decltype(void(&Vector<E, N>::lane))> {
  enum { size = sizeof(E) * N, bytes = size % 16 ? size & -size : 16 };
};

template <typename T>
int misalignment(const void* pointer) {
  return emulator_misalignment(Address(pointer), Width<T>::bytes);
}

// A cast to T* passes through this.
template <typename T>
struct Aligned {
  T* pointer;
  template <typename Given>
  Aligned(Given given) : pointer((T*)given) {
    if (Width<T>::bytes > 1) emulator_require_alignment(Address(given), Width<T>::bytes);
  }
  operator T*() const { return pointer; }
};

}  // namespace emulator
