// The matrices that a ping-pong epilogue reads. They cannot follow a tile through the
// ring, which by then carries the other warpgroup's operands, so each warp has TMA
// bring its own chunks into slots of its own, Cfg::kLoadSlots chunks ahead of their use.
#pragma once
#include "sm90/gemm_epilogue.cuh"

template <class Cfg, class Finisher, int kLoads> struct WarpLoads {
  static constexpr int kChunks = Finisher::kChunks, kSlots = Cfg::kLoadSlots;
  static constexpr int kSlotBytes = kLoads * kChunkBytes, kBytes = kSlots * kSlotBytes;
  using Barriers = Barrier[kSlots > 0 ? kChunks : 1];  // one for each chunk, so all have the same phase

  const Staged* loads;
  u32 slots;
  Barriers& full;

  static FG_INLINE void init(Barriers& full) {
    if (lane_id() < kChunks) full[lane_id()].init(1);
  }

  // One thread calls start. It fills the slots for the tile where this warp starts at `first`, and brings its other chunks into L2.
  FG_INLINE void start(Coord first) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c < kSlots) {
        load(c, first);
        continue;
      }
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const Coord p = loads[k].source_of(Finisher::chunk_of(first, c));
        if (!loads[k].row_period) ResultRows<Cfg>::prefetch(*loads[k].map, p);  // a table is there already
      }
    }
  }

  // take reads chunk c. parity is that of the tiles which the warp has finished.
  FG_INLINE void take(int c, u32 parity, u32 (&staged)[kLoads + 1][4][4]) const {
    full[c].wait(parity);
    const SwizzledTile<kChunkRows> slot{slots + c % kSlots * kSlotBytes};
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i) load_matrices(staged[i / 4][i % 4], slot.fragment(0, i * 16));
  }

  // pass_on gives the slot of chunk c to a later one. A fence must order the reads before that load, unless a staged store's has.
  template <bool kFenced> FG_INLINE void pass_on(int c, Coord first) const {
    if constexpr (!kFenced) {
      fence_async_shared();
      __syncwarp();
    }
    if (c + kSlots < kChunks && elect_one()) load(c + kSlots, first);
  }

  FG_INLINE void load(int c, Coord first) const {
    full[c].arrive_expecting(kSlotBytes);
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const Coord p = loads[k].source_of(Finisher::chunk_of(first, c));
      ResultRows<Cfg>::load(slots + c % kSlots * kSlotBytes + k * kChunkBytes, *loads[k].map, full[c], p);
    }
  }
};
