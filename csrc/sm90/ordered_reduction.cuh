// A sum over accumulators that several blocks hold, formed in L2 with no pass to
// clear it before and none to convert it after (sm_90). The first to take a turn
// stores its part, the next ones add theirs, and the last reads the total:
//
//   const Turn turn = take_turn<Ordered>(counts, rank, turns);
//   if (turn.last) { if (!turn.first) collect(...); write the result }
//   else { deposit(...); end_turn(counts); }
//
// Whole warps make these calls. Warps that wait for each other, as in a wgmma,
// must share one turn: with their own they could hold turns in opposite orders.
#pragma once
#include "common/threads.cuh"

struct Turn { bool first, last; };

// A relay's counts start as 0. The low half counts turns taken, and the high half turns ended.
constexpr u32 kTurnEnded = 1 << 16;

// take_turn returns once the caller may touch the sum. Unless Ordered, turns go
// by arrival, so it only waits for blocks that are running. If Ordered, they go
// by rank and the sum is the same on every run; lower ranks must start first.
template <bool Ordered> FG_INLINE Turn take_turn(u32* counts, u32 rank, u32 turns) {
  u32 seen = 0;
  if (!Ordered && turns > 1) {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p atom.acquire.gpu.global.inc.u32 %0, [%1], 0xfffffffe; }"
                 : "+r"(seen) : "l"(counts) : "memory");
    seen = __reduce_or_sync(~0u, seen);
    rank = seen % kTurnEnded;
  }
  const Turn turn{rank == 0, rank + 1 == turns};
  const u32 needed = Ordered || turn.last ? rank : min(rank, 1u);
  while (seen / kTurnEnded < needed) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counts) : "memory");
    seen = __shfl_sync(~0u, seen, 0);
  }
  __syncwarp();
  return turn;
}

// end_turn publishes the warp's deposits, and those that it has met at a barrier.
FG_INLINE void end_turn(u32* counts) {
  __syncwarp();
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p red.release.gpu.global.add.u32 [%0], %1; }" ::"l"(counts), "n"(kTurnEnded) : "memory");
}

// A warp's N registers take 32·N floats at `sum`, in the order that makes each
// instruction touch 512 contiguous bytes.
template <int N> FG_INLINE void deposit(Turn turn, float* sum, const float (&part)[N]) {
  sum += 4 * lane_id();
  if (turn.first) {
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

// collect adds the others' total to `part`, or with Replace overwrites it.
template <bool Replace, int N> FG_INLINE void collect(const float* sum, float (&part)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 x = __ldcg(reinterpret_cast<const float4*>(sum + 32 * i) + lane_id());
    const float total[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) part[i + j] = Replace ? total[j] : part[i + j] + total[j];
    if (!Replace && i % 32 == 28) __syncwarp();  // bounds the loads in flight, and so their registers
  }
}

// discard spares L2 the write-back of a sum whose collected values have been used.
template <int N> FG_INLINE void discard(const float* sum) {
#pragma unroll
  for (int line = 0; line < N; line += 32) asm volatile("discard.global.L2 [%0], 128;" ::"l"(sum + 32 * (line + lane_id())) : "memory");
}
