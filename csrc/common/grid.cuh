// What the kernels that run on every architecture share.
#pragma once
#include "common/threads.cuh"

// follow_prior_grid comes before a kernel's first access to global memory. From
// sm_90 on it lets launches overlap, which hides the gap between small kernels.
FG_INLINE void follow_prior_grid() {
#if __CUDA_ARCH__ >= 900
  wait_for_prior_grid();
  allow_next_grid();
#endif
}

// lead_next_grid lets the next kernel start even before the prior one has ended.
FG_INLINE void lead_next_grid() {
#if __CUDA_ARCH__ >= 900
  allow_next_grid();
#endif
}

template <class T> FG_INLINE constexpr T least(T a, T b) { return a < b ? a : b; }

// slots is the length of an array of n elements: C++ has no empty arrays.
FG_INLINE constexpr int slots(int n) { return n > 0 ? n : 1; }

// Address converts to a pointer of any type.
struct Address {
  void* at;
  template <class T> FG_INLINE operator T*() const { return static_cast<T*>(at); }
};
