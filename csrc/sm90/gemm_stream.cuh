// Stream-K for sm90/gemm.cuh: with fewer tiles than SMs, several blocks each sum a part of K for one tile.
//
// A tile has Cfg::kStreamParts blocks of its own. The SMs that are left over are helpers, and
// each sums the tail of K for a few tiles in turn. Unlike ranges that are cut wherever an even
// share ends, these keep the blocks at a few places along K, so that L2 serves most of their loads.
//
// A tile's own blocks deal out its chunks. The others' accumulators reach a chunk's owner through
// L2, and are added in a fixed order, so results repeat exactly. Helpers come first in the grid and
// never wait, and a tile's blocks are neighbours, so the grid need not be resident all at once.
#pragma once
#include "sm90/gemm_epilogue.cuh"

template <class Cfg, int kBands> struct StreamK {
  using Tiles = Producer<Cfg>;
  static constexpr int kWarps = 4 * Cfg::kConsumers, kAcross = Cfg::kTileN / kChunkCols, kChunks = kBands * kAcross;
  static constexpr int kElements = kChunkRows * kChunkCols / 32;  // of one thread in a chunk
  static constexpr u32 kOwners = Tiles::kStreams ? Cfg::kStreamParts : 1, kSenders = Tiles::kParts - 1;
  static constexpr u32 kBarrier = 4;

  static FG_INLINE u32 owner(u32 warp, int c) { return (warp * kChunks + c) % kOwners; }
  static FG_INLINE bool owns(u32 warp, int c) { return kOwners == 1 || owner(warp, c) == Tiles::part(); }

  // exchange leaves whole sums in the chunks that this warp owns. All the block's consumers call it.
  template <int kAcc> static FG_INLINE void exchange(const Workspace& space, u32 work, u32 warp, float (&acc)[kBands][kAcc]) {
    const u32 tile = work * Tiles::kReaders + Tiles::rank(), part = Tiles::part();
    float4* const partials = reinterpret_cast<float4*>(space.partials) + (tile * kWarps + warp) * kChunks * kSenders * kChunkVectors + lane_id();
    u32* const arrivals = space.counters + tile;
    if (kOwners > 1 || Tiles::helps()) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        if (part == owner(warp, c)) continue;
        send(partials + (c * kSenders + part - (part > owner(warp, c))) * kChunkVectors, acc[c / kAcross] + c % kAcross * kElements);
      }
      named_sync(kBarrier, 32 * kWarps);
      if (threadIdx.x == 0) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
      __syncwarp();
    }
    if (Tiles::helps()) return;
    if (threadIdx.x == 0) wait_for_all(arrivals);
    __syncwarp();
    named_sync(kBarrier, 32 * kWarps);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (!owns(warp, c)) continue;
#pragma unroll 2
      for (u32 from = 0; from < kSenders; ++from) add(partials + (c * kSenders + from) * kChunkVectors, acc[c / kAcross] + c % kAcross * kElements);
    }
  }

 private:
  static constexpr int kChunkVectors = 32 * kElements / 4;

  static FG_INLINE void send(float4* to, const float* chunk) {
#pragma unroll
    for (int i = 0; i < kElements; i += 4) __stcg(to + 8 * i, float4{chunk[i], chunk[i + 1], chunk[i + 2], chunk[i + 3]});
  }

  static FG_INLINE void add(const float4* from, float* chunk) {
#pragma unroll
    for (int i = 0; i < kElements; i += 4) {
      const float4 x = __ldcg(from + 8 * i);
      chunk[i] += x.x, chunk[i + 1] += x.y, chunk[i + 2] += x.z, chunk[i + 3] += x.w;
    }
  }

  // Each owner counts once more when it has seen all arrive, and the last of those wraps the counter to 0.
  static FG_INLINE void wait_for_all(u32* arrivals) {
    constexpr u32 kArrivals = kOwners > 1 ? Tiles::kParts : kSenders;
    u32 seen;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
    } while (seen < kArrivals);
    asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(arrivals), "n"(kArrivals + kOwners - 1) : "memory");
  }
};
