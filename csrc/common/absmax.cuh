// The largest magnitude over a whole grid, in one launch.
//
// Magnitudes order as their bits do, with NaN above infinity, so an integer
// maximum finds it and the order of arrival does not matter.
#pragma once
#include "common/elementwise.cuh"

// Tally is an element of kernel.Tally: zero before a launch, and left so.
struct Tally {
  u32 peak, arrived;
};

// hand_in adds a magnitude's bits to the tally. The last of `arrivals` callers stores the largest.
FG_INLINE void hand_in(u32 magnitude, Tally* tally, u32 arrivals, f32* result) {
  u32 before;
  asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(&tally->peak), "r"(magnitude) : "memory");
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(&tally->arrived), "r"(arrivals - 1) : "memory");
  if (before == arrivals - 1) *result = __uint_as_float(atomicExch(&tally->peak, 0));
}

// Peaks is a thread's share of the AbsMax stores of a generated Body. With none, it costs nothing.
template <class Body> struct Peaks {
  f32 peak[Body::kPeaks > 0 ? Body::kPeaks : 1] = {};

  // add counts a pack that lies inside the grid.
  FG_INLINE void add(const typename Body::Results& out) {
    if constexpr (Body::kPeaks > 0) {
#pragma unroll
      for (int k = 0; k < Body::kPeaks; ++k) peak[k] = Body::higher(k, peak[k], out.peak[k]);
    }
  }

  // store_by_warps is called once by every thread of `warps` whole warps of the grid.
  FG_INLINE void store_by_warps(const Body& body, u32 warps) const {
    if constexpr (Body::kPeaks > 0) {
#pragma unroll
      for (int k = 0; k < Body::kPeaks; ++k) {
        const u32 most = __reduce_max_sync(~0u, __float_as_uint(peak[k]));
        if (threadIdx.x % 32 == 0) hand_in(most, body.tally + k, warps, body.peak_at(k));
      }
    }
  }

  // store_by_blocks is called once by every thread of a one-dimensional grid.
  FG_INLINE void store_by_blocks(const Body& body) const {
    if constexpr (Body::kPeaks > 0) {
      __shared__ u32 of_warp[Body::kPeaks][32];
#pragma unroll
      for (int k = 0; k < Body::kPeaks; ++k) of_warp[k][threadIdx.x / 32] = __reduce_max_sync(~0u, __float_as_uint(peak[k]));
      __syncthreads();
      if (threadIdx.x >= 32) return;
#pragma unroll
      for (int k = 0; k < Body::kPeaks; ++k) {
        const u32 most = __reduce_max_sync(~0u, threadIdx.x < blockDim.x / 32 ? of_warp[k][threadIdx.x] : 0);
        if (threadIdx.x == 0) hand_in(most, body.tally + k, gridDim.x, body.peak_at(k));
      }
    }
  }
};

// take_turns calls work(n, peaks) for a block's share of the numbers below kCount.
// Each block has one, unless there are peaks: handing those in takes about as long
// as one piece of work does, so the grid may then be smaller.
template <u64 kCount, class Body, class Work> FG_INLINE void take_turns(const Body& body, Work work) {
  Peaks<Body> peaks;
  if constexpr (Body::kPeaks == 0) {
    work(blockIdx.x, peaks);
  } else {
#pragma unroll 1
    for (typename Body::Index n = blockIdx.x; n < kCount; n += gridDim.x) work(n, peaks);
    peaks.store_by_blocks(body);
  }
}
