// Threads, clusters, fences and shared-memory access on Hopper (sm_90a).
// Shared memory is addressed by the 32-bit numbers that shared_address gives.
#pragma once
#include "common/types.cuh"

constexpr int kWarpgroupThreads = 128;

FG_INLINE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// shared_storage views the block's dynamic shared memory, which starts on a
// 1024-byte boundary as long as the kernel declares no static shared memory.
template <class T> FG_INLINE T& shared_storage() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

FG_INLINE u32 lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that a whole warp agrees on the value, so that
// what derives from it, such as wgmma descriptors, stays in uniform registers.
FG_INLINE u32 warp_id() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
FG_INLINE u32 warpgroup_id() { return __shfl_sync(~0u, threadIdx.x / kWarpgroupThreads, 0); }

// elect_one is true in one lane of a converged warp, the same one every time.
FG_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A whole warpgroup gives registers back or claims them: N is a multiple of 8
// in [24, 256]. The kernel needs __launch_bounds__(threads, 1), and the counts
// may not sum to more than the block started with: 504 for three warpgroups
// (24+240+240, 40+232+232) and 512 for four (32+160+160+160).
template <int N> FG_INLINE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> FG_INLINE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }

// Named barriers: id is in [1, 15], since __syncthreads takes 0, and `threads`
// counts both those that wait and those that only arrive.
FG_INLINE void named_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
FG_INLINE void named_arrive(u32 id, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// in_block maps a shared address to the same place in another block of the cluster.
FG_INLINE u32 in_block(u32 address, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Programmatic dependent launch. wait_for_prior_grid returns once the kernel
// before this one has finished and its writes are visible. allow_next_grid lets
// the next kernel start its prologue.
FG_INLINE void wait_for_prior_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
FG_INLINE void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

// fence_async_shared makes this thread's ordinary writes to shared memory
// visible to TMA and wgmma. It goes before the barrier that hands them over.
// It also ends ordinary reads, which an arrival alone would overtake.
FG_INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// load_matrices and store_matrices move four 8×8 matrices of 16-bit elements.
// Lane l gives the address of the 16-byte row l%8 of matrix l/8. Register i
// holds row l/4, columns 2(l%4) and 2(l%4)+1, of matrix i or of its transpose.
template <bool Transpose = false> FG_INLINE void load_matrices(u32 (&r)[4], u32 address) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  }
}

template <bool Transpose = false> FG_INLINE void store_matrices(u32 address, const u32 (&r)[4]) {
  if constexpr (Transpose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
  }
}
