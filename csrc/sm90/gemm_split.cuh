// Split-K for sm90/gemm.cuh: the blocks of a cluster each sum a part of K for the same
// tile. Warp w's rows are finished by block w % kParts, to which warp w of the
// others sends its accumulators. They are added in a fixed order, so results repeat exactly.
#pragma once
#include "sm90/mbarrier.cuh"

template <int kParts, int kWarps, int kAcc> struct SplitKReduction {
  static constexpr int kOwned = kWarps / kParts;
  float4 received[kOwned][kParts - 1][kAcc / 4][32];
  Barrier complete[kOwned];

  FG_INLINE void init() {
    for (Barrier& b : complete) b.init(1), b.arrive_expecting(sizeof received[0]);
  }

  static FG_INLINE bool finishes(u32 warp, u32 rank) { return warp % kParts == rank; }

  FG_INLINE void send(u32 warp, u32 rank, const float (&acc)[kAcc]) {
    const u32 owner = warp % kParts, full = in_block(complete[warp / kParts].address(), owner);
    const u32 to = in_block(shared_address(&received[warp / kParts][rank - (rank > owner)][0][lane_id()]), owner);
#pragma unroll
    for (int i = 0; i < kAcc; i += 4) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
                   ::"r"(to + i * 128), "f"(acc[i]), "f"(acc[i + 1]), "f"(acc[i + 2]), "f"(acc[i + 3]), "r"(full)
                   : "memory");
    }
  }

  FG_INLINE void add_received(u32 warp, float (&acc)[kAcc]) {
    complete[warp / kParts].template wait<true>(0);
#pragma unroll
    for (int part = 0; part < kParts - 1; ++part) {
#pragma unroll
      for (int i = 0; i < kAcc; i += 4) {
        const float4 x = received[warp / kParts][part][i / 4][lane_id()];
        acc[i] += x.x, acc[i + 1] += x.y, acc[i + 2] += x.z, acc[i + 3] += x.w;
      }
    }
  }
};

template <int kWarps, int kAcc> struct SplitKReduction<1, kWarps, kAcc> {
  FG_INLINE void init() {}
  static FG_INLINE bool finishes(u32, u32) { return true; }
};
