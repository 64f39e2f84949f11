// A sum over accumulators that several blocks hold, formed in L2 with no pass to
// clear it before and none to convert it after (sm_90). Of the warps that share
// a sum, the first stores its part, the next ones add theirs, and the last reads
// the total into its own registers:
//
//   relay.enter(...);  Relay::fence();  relay.wait();
//   if (relay.last()) { relay.collect(...); write the result } else relay.deposit(...);
//   Relay::fence();  relay.leave();
//
// One fence may serve both for leaving one relay and for entering the next.
#pragma once
#include "hopper.cuh"

// Unless Ordered, turns go by arrival, so a warp only waits for warps that are
// running. If Ordered, turns go by rank and the sum is the same on every run; the
// caller must then start lower ranks first. Every call is made by a whole warp.
template <bool Ordered> struct Relay {
  static constexpr u32 kEntered = 1, kLeft = 1 << 16;  // the halves of *counts, which starts as 0

  u32* counts;
  u32 turn, turns, seen;

  FG_INLINE void enter(u32* at, u32 rank, u32 ranks) {
    counts = at, turn = rank, turns = ranks, seen = 0;
    if (!Ordered && turns > 1 && lane_id() == 0) {
      asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;" : "=r"(seen) : "l"(counts), "n"(kEntered) : "memory");
    }
  }

  static FG_INLINE void fence() {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    __syncwarp();
  }

  FG_INLINE bool first() const { return turn == 0; }
  FG_INLINE bool last() const { return turn + 1 == turns; }

  FG_INLINE void wait() { wait([] {}); }
  template <class F> FG_INLINE void wait(F before_blocking) {
    if constexpr (!Ordered) {
      seen = __shfl_sync(~0u, seen, 0);
      turn = seen % kLeft;
    }
    const u32 needed = Ordered || last() ? turn : min(turn, 1u);
    if (seen / kLeft < needed) before_blocking();
    while (seen / kLeft < needed) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counts) : "memory");
    __syncwarp();
  }

  FG_INLINE void leave() const {
    if (!last() && lane_id() == 0) asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(counts), "n"(kLeft) : "memory");
  }

  // A warp's N registers take 32·N floats at `sum`, in the order that makes each
  // instruction touch 512 contiguous bytes.
  template <int N> FG_INLINE void deposit(float* sum, const float (&part)[N]) const {
    sum += 4 * lane_id();
    if (first()) {
#pragma unroll
      for (int i = 0; i < N; i += 4) __stcg(reinterpret_cast<float4*>(sum + 32 * i), float4{part[i], part[i + 1], part[i + 2], part[i + 3]});
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1,%2,%3,%4};"
                     ::"l"(sum + 32 * i), "f"(part[i]), "f"(part[i + 1]), "f"(part[i + 2]), "f"(part[i + 3]) : "memory");
      }
    }
  }

  // collect adds the other warps' total to `part`, or with Replace overwrites it.
  template <bool Replace, int N> static FG_INLINE void collect(const float* sum, float (&part)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 x = __ldcg(reinterpret_cast<const float4*>(sum + 32 * i) + lane_id());
      const float total[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) part[i + j] = Replace ? total[j] : part[i + j] + total[j];
    }
  }

  // discard spares L2 the write-back of a sum whose collected values have been used.
  template <int N> static FG_INLINE void discard(const float* sum) {
#pragma unroll
    for (int line = 0; line < N; line += 32) asm volatile("discard.global.L2 [%0], 128;" ::"l"(sum + 32 * (line + lane_id())) : "memory");
  }
};
