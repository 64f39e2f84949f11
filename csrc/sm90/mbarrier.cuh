// Barriers in shared memory, and the ring of stages that is built on them.
#pragma once
#include "common/threads.cuh"

// Barrier completes a phase when it has had all its arrivals and all the bytes
// it was told to expect, and then starts the next one.
struct Barrier {
  u64 state;

  FG_INLINE u32 address() const { return shared_address(this); }

  // One thread initializes; then all call publish_barriers.
  FG_INLINE void init(u32 arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory"); }

  FG_INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // arrive_in arrives on this barrier's counterpart in the cluster's block `rank`,
  // which must not have exited. It publishes no writes to that block.
  FG_INLINE void arrive_in(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address(), rank)) : "memory");
  }

  // arrive_expecting arrives and adds to the bytes that this phase waits for.
  // A TMA load counts its whole box, the zero-filled part too.
  FG_INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // wait returns once phase n has completed, where parity is n % 2 and the first
  // phase is 0. On a fresh barrier wait(1) returns at once. A waiter must be
  // neither two phases behind nor two ahead, or it mistakes one for another.
  // kFromCluster also makes visible what other blocks wrote before they completed the phase.
  // A TMA load needs none, multicast or not: it completes on the barrier of the block that it writes to.
  template <bool kFromCluster = false> FG_INLINE void wait(u32 parity) {
#define FG_WAIT(order)                                                            \
  asm volatile(                                                                   \
      "{ .reg .pred done;\n"                                                      \
      "again: mbarrier.try_wait.parity" order ".shared::cta.b64 done, [%0], %1;\n" \
      "@!done bra again; }" ::"r"(address()), "r"(parity) : "memory")
    if constexpr (kFromCluster) {
      FG_WAIT(".acquire.cluster");
    } else {
      FG_WAIT("");
    }
#undef FG_WAIT
  }
};

// publish_barriers makes initialized barriers usable by the whole block or cluster.
template <int ClusterSize = 1> FG_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (ClusterSize > 1) {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }
  __syncthreads();
}

// Cursor is a thread's place in a ring. Producer and consumers each keep their
// own, and all start from the default value.
template <int Stages> struct Cursor {
  u32 stage = 0, lap = 0;  // lap counts modulo 2

  FG_INLINE void advance() {
    if (++stage == Stages) stage = 0, lap ^= 1;
  }

  FG_INLINE void advance(u32 steps) {
    stage += steps;
    lap ^= stage / Stages % 2;
    stage %= Stages;
  }
};

// Ring guards Stages buffers that a producer fills by TMA and consumers drain:
//
//   producer:  Barrier& full = ring.acquire(at, bytes);  tma_load(..., full, ...);  at.advance();
//   consumer:  ring.wait_full(at);  read stage at.stage;  ring.release(at);  at.advance();
//
// A consumer that reads with ordinary loads calls fence_async_shared before it
// releases, unless a finished wgmma has used all that it loaded.
template <int Stages> struct Ring {
  Barrier full[Stages], empty[Stages];

  // A stage is free again after `releases` calls of release or release_in.
  FG_INLINE void init(u32 releases) {
#pragma unroll
    for (int s = 0; s < Stages; ++s) full[s].init(1), empty[s].init(releases);
  }

  FG_INLINE void wait_empty(Cursor<Stages> at) { empty[at.stage].wait(at.lap ^ 1); }

  // acquire waits until the stage is free, and returns the barrier that its loads complete on.
  FG_INLINE Barrier& acquire(Cursor<Stages> at, u32 bytes) {
    wait_empty(at);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  FG_INLINE void wait_full(Cursor<Stages> at) { full[at.stage].wait(at.lap); }
  FG_INLINE void release(Cursor<Stages> at) { empty[at.stage].arrive(); }
  FG_INLINE void release_in(Cursor<Stages> at, u32 rank) { empty[at.stage].arrive_in(rank); }
};
