// The warps of the Hopper backward that compute dQ = scale·dS·K. A query tile's
// gradient is a sum over key tiles, which other blocks hold, so it goes through a
// relay. Each turn of it passes through three hands, so that its round trips to
// L2 overlap the arithmetic: the TurnTaker's, the QueryOwner's and end_turns'.
#pragma once
#include "attention_grad_tiles.cuh"

template <class C> struct TurnTaker {
  GradStorage<C>& s;
  const GradArgs<C>& args;
  Cursor<kTurnStages> at;

  FG_INLINE void post(QueryTurn turn) {
    if (elect_one()) s.turns[at.stage] = turn, s.turn_ring.full[at.stage].arrive();
    at.advance();
  }

  FG_INLINE void run(const Job& job) {
    for (Walk<C> walk(job); !walk.done(); walk.advance()) {
      const Span keys = key_tiles_of<C>(walk.tile);
      const u32 tile = walk.number(job);
      s.turn_ring.wait_empty(at);
      post({int(tile), take_turn<C::kDeterministic>(args.query_counts + tile, job.key_tile - keys.first, keys.end - keys.first)});
    }
  }

  // stop tells end_turns that there are no more, in place of a deposit.
  FG_INLINE void stop() {
    s.turn_ring.wait_empty(at);
    if (lane_id() == 0) s.turns[at.stage].tile = -1;
    __syncwarp();
    if (lane_id() < kQueryWarps) s.deposited[at.stage].arrive();
  }
};

template <class C> FG_INLINE void end_turns(GradStorage<C>& s, const GradArgs<C>& args) {
  Cursor<XBULK ? XBULK : 1> st;
  for (Cursor<kTurnStages> at;; release_stage(s.turn_ring, at)) {
    s.deposited[at.stage].wait(at.lap);
    const QueryTurn seen = s.turns[at.stage];
    if (seen.tile < 0) return;
#if XBULK
    if (!seen.turn.last) {
      constexpr int kAll = C::kQueryTile / 64 * C::kWidth / 64;
#pragma unroll 1
      for (int b = 0; b < kAll; ++b) {
        s.stage_ring.wait_full(st);
        float* sum = args.query_sums + (u64(seen.tile) * kAll + b) * 4096;
        const u32 from = s.ds(C::kDSStages).base + st.stage * 16384;
        if (elect_one()) {
          if (seen.turn.first) asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16384;" ::"l"(sum), "r"(from) : "memory");
          else bulk_add(sum, from, 16384);
        }
        commit_stores();
        wait_stores_read<0>();
        release_stage(s.stage_ring, st);
      }
      wait_stores<0>();
    }
#endif
    if (XNOFENCE) { if (lane_id() == 0) atomicAdd(args.query_counts + seen.tile, kTurnEnded); } else
    if (!seen.turn.last) end_turn(args.query_counts + seen.tile);
  }
}

template <class C> struct QueryOwner {
  using Elem = typename C::Elem;
  // The tile is cut into blocks of 64 × 64, and as many go at once as the registers hold.
  static constexpr int kAcross = C::kWidth / 64, kAllBlocks = C::kQueryTile / 64 * kAcross, kSums = 32, kBlockSize = 64 * 64;
  static constexpr int kBlocks = Registers<C>::kQueries >= 96 && kAllBlocks % 2 == 0 ? 2 : 1;

  GradStorage<C>& s;
  const GradArgs<C>& args;
  const u32 warp;  // of the kQueryWarps

  Cursor<C::kKStages> k_at;
  Cursor<C::kDSStages> ds_at;
  Cursor<kTurnStages> turn_at;
  Cursor<XBULK ? XBULK : 1> st;

  static FG_INLINE int row_of(u32 block) { return block / kAcross * 64; }
  static FG_INLINE int col_of(u32 block) { return block % kAcross * 64; }

  FG_INLINE void bulk(const float (&d)[32]) {
    const u32 at = s.ds(C::kDSStages).base + st.stage * 16384 + warp * 4096;
    s.stage_ring.wait_empty(st);
#pragma unroll
    for (int i = 0; i < 32; i += 4) asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(at + 128 * i + 16 * lane_id()), "f"(d[i]), "f"(d[i + 1]), "f"(d[i + 2]), "f"(d[i + 3]) : "memory");
    fence_async_shared();
    __syncwarp();
    if (elect_one()) s.stage_ring.full[st.stage].arrive();
    st.advance();
  }

  FG_INLINE void part(const Job& job, const Walk<C>& walk, Turn turn, int first) {
    float* const sum = args.query_sums + (u64(walk.number(job)) * kAllBlocks + first) * kBlockSize + warp * (32 * kSums);
    const bool collects = turn.last && !turn.first;
    float dq[kBlocks][kSums] = {};
    if (collects) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) collect<true>(sum + b * kBlockSize, dq[b]);
    }
    s.ds_ring.wait_full(ds_at);
    wgmma_begin(dq);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
      for (int k = 0; k < (XNODQ ? 16 : kKeyTile); k += 16) {
        wgmma<Elem>(dq[b], s.ds(ds_at.stage).mn_major(k, row_of(first + b)), s.k[k_at.stage].mn_major(k, col_of(first + b)));
      }
    }
    wgmma_commit();
    wgmma_wait<0>(dq);
    if (first + kBlocks == kAllBlocks) release_stage(s.ds_ring, ds_at);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (turn.last) {
        store_rows<typename C::DQ, C::kQueries, C::kDim>(args.dq + C::DQ::at(job.batch, job.head + walk.member, 0),
                                                         first_query<C>(walk.tile) + row_of(first + b) + 16 * warp, col_of(first + b),
                                                         dq[b], score_scale<C>(args.scale));
        if (C::kDiscard && collects) discard<kSums>(sum + b * kBlockSize);
      } else if (XBULK) {
        bulk(dq[b]);
      } else if (!C::kSkip) {
        deposit(turn, sum + b * kBlockSize, dq[b]);
      }
    }
  }

  FG_INLINE void run(const Job& job) {
    Walk<C> walk(job);
    if (walk.done()) return;
    s.k_ring.wait_full(k_at);
    for (; !walk.done(); walk.advance()) {
      s.turn_ring.wait_full(turn_at);
      const Turn seen = s.turns[turn_at.stage].turn;
      const Turn turn{bool(__any_sync(kAllLanes, seen.first)), bool(__any_sync(kAllLanes, seen.last))};  // as uniform values
      if (XBULK && elect_one()) s.deposited[turn_at.stage].arrive();
#pragma unroll 1
      for (int first = 0; first < kAllBlocks; first += kBlocks) part(job, walk, turn, first);
      __syncwarp();
      if (!XBULK && elect_one()) s.deposited[turn_at.stage].arrive();
      turn_at.advance();
    }
    release_stage(s.k_ring, k_at);
  }
};
