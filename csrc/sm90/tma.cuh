// Copies between global and shared memory by the tensor memory accelerator.
// One thread issues each copy. Coordinates count elements, innermost axis first,
// and may lie outside the tensor: loads then give zeros and stores are clipped,
// though along the innermost axis only to the next multiple of 16 bytes.
// A box in shared memory starts on a 128-byte boundary, or 1024 if swizzled.
#pragma once
#include "sm90/mbarrier.cuh"

// A kernel takes a TensorMap as `const __grid_constant__ TensorMap map`, and
// passes it on by reference only.
struct alignas(64) TensorMap { u64 opaque[16]; };

FG_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Eviction is a copy's claim on the L2 cache.
enum class Eviction : u64 { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

// FG_TMA emits `head`.Nd`middle`{coordinates}`tail` for the pack `at`. The
// coordinates are operands 0 to 4, and the other operands follow from 5.
#define FG_TMA_RANK(rank, list, head, middle, tail, ...)                                                        \
  if constexpr (sizeof...(at) == rank)                                                                          \
    asm volatile(head "." #rank "d" middle list tail ::"r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]), \
                 __VA_ARGS__ : "memory");
#define FG_TMA(...)                                             \
  static_assert(sizeof...(at) >= 1 && sizeof...(at) <= 5);      \
  const int c[5] = {int(at)...};                                \
  FG_TMA_RANK(1, "{%0}", __VA_ARGS__)                           \
  FG_TMA_RANK(2, "{%0,%1}", __VA_ARGS__)                        \
  FG_TMA_RANK(3, "{%0,%1,%2}", __VA_ARGS__)                     \
  FG_TMA_RANK(4, "{%0,%1,%2,%3}", __VA_ARGS__)                  \
  FG_TMA_RANK(5, "{%0,%1,%2,%3,%4}", __VA_ARGS__)

template <Eviction E = Eviction::kNormal, class... At>
FG_INLINE void tma_load(u32 to, const TensorMap& map, Barrier& full, At... at) {
  FG_TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%5], [%6, ",
         "], [%7], %8;", "r"(to), "l"(&map), "r"(full.address()), "l"(u64(E)))
}

// tma_multicast loads one box into every block of the cluster whose bit is set
// in `blocks`. In each it lands at `to` and counts on that block's `full`.
template <Eviction E = Eviction::kNormal, class... At>
FG_INLINE void tma_multicast(u32 to, const TensorMap& map, Barrier& full, u16 blocks, At... at) {
  FG_TMA("cp.async.bulk.tensor",
         ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%5], [%6, ",
         "], [%7], %8, %9;", "r"(to), "l"(&map), "r"(full.address()), "h"(blocks), "l"(u64(E)))
}

// tma_prefetch brings a box into L2.
template <class... At> FG_INLINE void tma_prefetch(const TensorMap& map, At... at) {
  FG_TMA("cp.async.bulk.prefetch.tensor", ".L2.global [%5, ", "];", "l"(&map))
}

// Before a store, each thread that wrote the box calls fence_async_shared and
// meets the issuing thread at a barrier.
template <Eviction E = Eviction::kNormal, class... At> FG_INLINE void tma_store(const TensorMap& map, u32 from, At... at) {
  FG_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group.L2::cache_hint [%5, ", "], [%6], %7;", "l"(&map), "r"(from),
         "l"(u64(E)))
}

#undef FG_TMA
#undef FG_TMA_RANK

// Bulk copies move contiguous bytes with no map. Addresses and sizes are multiples of 16.
FG_INLINE void bulk_load(u32 to, const void* from, u32 bytes, Barrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(full.address()) : "memory");
}

// commit_stores closes a group of this thread's stores.
FG_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// wait_stores_read returns when all but this thread's latest Pending groups have
// read their shared memory. It must precede the memory's reuse, and the block's exit.
template <int Pending> FG_INLINE void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory"); }
