// The warpgroup of the Hopper backward that computes dQ = scale·dS·K. A query
// tile's gradient is a sum over key tiles, which other blocks hold, so it goes
// through a relay. The waits on global memory that this takes are the reason for
// a warpgroup of its own: meanwhile the key owners keep the tensor cores busy.
#pragma once
#include "attention_grad_tiles.cuh"
#include "relay.cuh"

template <class C> struct QueryOwner {
  using Elem = typename C::Elem;
  // The tile is cut into blocks of 64 × 64, and as many go at once as the registers hold.
  static constexpr int kAcross = C::kWidth / 64, kAllBlocks = C::kQueryTile / 64 * kAcross, kSums = 32;
  static constexpr int kBlocks = Registers<C>::kQueries >= 96 && kAllBlocks % 2 == 0 ? 2 : 1;

  GradStorage<C>& s;
  const GradArgs<C>& args;
  const u32 warp;  // of the kQueryWarps

  Cursor<C::kKStages> k_at;
  Cursor<C::kDSStages> ds_at;

  u32* owed = nullptr;
  u32 slot = 0;

  FG_INLINE void settle() {
    if (XBULK) wait_stores<0>(), __syncwarp();
    if (!XNOFENCE) Relay<false>::fence();
    if (owed && lane_id() == 0) asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(owed), "n"(65536) : "memory");
    owed = nullptr;
  }

  FG_INLINE void bulk(float* sum, const float (&d)[32], bool first) {
    const u32 at = s.ds(C::kDSStages).base + slot * 16384 + warp * 4096;
    if (XBULK == 2) slot ^= 1;
    wait_stores_read<XBULK == 2>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 32; i += 4) asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(at + 128 * i + 16 * lane_id()), "f"(d[i]), "f"(d[i + 1]), "f"(d[i + 2]), "f"(d[i + 3]) : "memory");
    fence_async_shared();
    __syncwarp();
    if (elect_one()) {
      if (first) asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 4096;" ::"l"(sum), "r"(at) : "memory");
      else bulk_add(sum, at, 4096);
    }
    commit_stores();
  }

  static FG_INLINE int row_of(u32 block) { return block / kAcross * 64; }
  static FG_INLINE int col_of(u32 block) { return block % kAcross * 64; }

  FG_INLINE Relay<C::kDeterministic> enter(const Job& job, const Walk<C>& walk) const {
    const Span keys = key_tiles_of<C>(walk.tile);
    Relay<C::kDeterministic> relay;
    relay.enter(args.query_counts + (walk.number(job) * kQueryWarps + warp), job.key_tile - keys.first, keys.end - keys.first);
    return relay;
  }

  FG_INLINE void part(const Job& job, const Walk<C>& walk, const Relay<C::kDeterministic>& relay, int first) {
    float* const sum = args.query_sums + u64(walk.number(job) * kQueryWarps + warp) * (32 * kSums * kAllBlocks) + 32 * kSums * first;
    const bool collects = relay.last() && !relay.first();
    float dq[kBlocks][kSums] = {};
    if (collects) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) relay.template collect<true>(sum + 32 * kSums * b, dq[b]);
    }
    s.ds_ring.wait_full(ds_at);
    wgmma_begin(dq);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
      for (int k = 0; k < (XNODQ ? 16 : kKeyTile); k += 16) wgmma<Elem>(dq[b], s.ds(ds_at.stage).mn_major(k, row_of(first + b)), s.k[k_at.stage].mn_major(k, col_of(first + b)));
    }
    wgmma_commit();
    if (XDEFER && first == 0) settle();
    wgmma_wait<0>(dq);
    if (first + kBlocks == kAllBlocks) release_stage(s.ds_ring, ds_at);
    if (relay.last()) {
      Elem* const head = args.dq + C::DQ::at(job.batch, job.head + walk.member, 0);
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        store_rows<typename C::DQ, C::kQueries, C::kDim>(head, first_query<C>(walk.tile) + row_of(first + b) + 16 * warp, col_of(first + b), dq[b], score_scale<C>(args.scale));
      }
      if (C::kDiscard && collects) relay.template discard<kBlocks * kSums>(sum);
    } else if (!C::kSkip) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) XBULK ? bulk(sum + 32 * kSums * b, dq[b], relay.first()) : relay.deposit(sum + 32 * kSums * b, dq[b]);
    }
  }

  FG_INLINE void run(const Job& job) {
    Walk<C> walk(job);
    if (walk.done()) return;
    s.k_ring.wait_full(k_at);
    auto relay = enter(job, walk);
    if (!XDEFER) settle();
    while (!walk.done()) {
      if (XDEFER) relay.wait([&] { if (owed) settle(); });
      else relay.wait();
#pragma unroll 1
      for (int first = 0; first < kAllBlocks; first += kBlocks) part(job, walk, relay, first);
      walk.advance();
      owed = relay.last() ? nullptr : relay.counts;
      const bool urgent = relay.first() || C::kDeterministic;
      if (walk.done()) {
        release_stage(s.k_ring, k_at);
        if (owed) settle();
      } else {
        relay = enter(job, walk);
        if (!XDEFER || (XDEFER == 1 && urgent)) settle();
      }
    }
  }
};
