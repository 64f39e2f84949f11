// A reduction of accumulators that several blocks hold, formed in L2 with no pass to
// clear it before and none to convert it after (sm_90). The first to take a ticket
// stores its part, the next ones add theirs, and the last reads the total:
//
//   const Ticket ticket = take_ticket<Ordered>(counts, rank, tickets);
//   if (ticket.last) { if (!ticket.first) collect(...); write the result }
//   else { deposit(...); release_ticket(counts); }
//
// Whole warps make these calls. Warps that wait for each other, as in a wgmma,
// must share one ticket: with their own they could hold tickets in opposite orders.
#pragma once
#include "common/threads.cuh"

struct Ticket { bool first, last; };

// A reduction's counts start as 0. The low half counts tickets taken, and the high half tickets released.
constexpr u32 kTicketReleased = 1 << 16;

// take_ticket returns once the caller may touch the sum. Unless Ordered, tickets go
// by arrival, so it only waits for blocks that are running. If Ordered, they go
// by rank and the sum is the same on every run; lower ranks must start first.
template <bool Ordered> FG_INLINE Ticket take_ticket(u32* counts, u32 rank, u32 tickets) {
  u32 seen = 0;
  if (!Ordered && tickets > 1) {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p atom.acquire.gpu.global.inc.u32 %0, [%1], 0xfffffffe; }"
                 : "+r"(seen) : "l"(counts) : "memory");
    seen = __reduce_or_sync(~0u, seen);
    rank = seen % kTicketReleased;
  }
  const Ticket ticket{rank == 0, rank + 1 == tickets};
  const u32 needed = Ordered || ticket.last ? rank : min(rank, 1u);
  while (seen / kTicketReleased < needed) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counts) : "memory");
    seen = __shfl_sync(~0u, seen, 0);
  }
  __syncwarp();
  return ticket;
}

// release_ticket publishes the warp's deposits, and those that it has met at a barrier.
FG_INLINE void release_ticket(u32* counts) {
  __syncwarp();
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p red.release.gpu.global.add.u32 [%0], %1; }" ::"l"(counts), "n"(kTicketReleased) : "memory");
}

// A warp's N registers take 32·N floats at `sum`, in the order that makes each
// instruction touch 512 contiguous bytes.
template <int N> FG_INLINE void deposit(Ticket ticket, float* sum, const float (&part)[N]) {
  sum += 4 * lane_id();
  if (ticket.first) {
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

enum class Collect { kAdd, kReplace };

// collect brings the others' total into `part`.
template <Collect kHow, int N> FG_INLINE void collect(const float* sum, float (&part)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 x = __ldcg(reinterpret_cast<const float4*>(sum + 32 * i) + lane_id());
    const float total[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) part[i + j] = kHow == Collect::kReplace ? total[j] : part[i + j] + total[j];
    if (kHow == Collect::kAdd && i % 32 == 28) __syncwarp();  // bounds the loads in flight, and so their registers
  }
}

// discard spares L2 the write-back of a sum whose collected values have been used.
template <int N> FG_INLINE void discard(const float* sum) {
#pragma unroll
  for (int line = 0; line < N; line += 32) asm volatile("discard.global.L2 [%0], 128;" ::"l"(sum + 32 * (line + lane_id())) : "memory");
}
