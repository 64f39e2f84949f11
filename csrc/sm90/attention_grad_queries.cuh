// The warps of the Hopper backward that compute dQ = scale·dS·K. A query tile's
// gradient is a sum over key tiles, which other blocks hold, so it goes through an ordered
// reduction. Each ticket passes through three hands, so that its round trips to L2
// overlap the arithmetic: the TicketTaker's, the QueryOwner's and release_tickets'.
#pragma once
#include "sm90/attention_grad_epilogue.cuh"
#include "sm90/attention_grad_storage.cuh"

template <class C> struct TicketTaker {
  GradStorage<C>& s;
  const GradArgs<C>& args;
  Cursor<kTicketStages> at;

  FG_INLINE void post(QueryTicket ticket) {
    if (elect_one()) s.tickets[at.stage] = ticket, s.ticket_ring.full[at.stage].arrive();
    at.advance();
  }

  // place gives this job's rank among the key tiles that visit a query tile, and their number.
  FG_INLINE uint2 place(const Job& job, const QueryWalk<C>& walk) const {
    if constexpr (!TileMap<C>::kUsed) {
      const Span keys = key_tiles_of<C>(walk.tile);
      return {u32(job.key_tile - keys.first), u32(keys.end - keys.first)};
    }
    const Visitors visitors = args.visitors[walk.number(job)];
    u32 rank = 0;
    if constexpr (C::kDeterministic) {
#pragma unroll 1
      for (int j = visitors.first + lane_id(); j < job.key_tile; j += 32) rank += args.map.visits(job.batch, job.head + walk.member, j, walk.tile);
      rank = __reduce_add_sync(kAllLanes, rank);
    }
    return {rank, u32(__shfl_sync(kAllLanes, visitors.count, 0))};
  }

  FG_INLINE void run(const Job& job) {
    for (QueryWalk<C> walk(job, args.map); !walk.done(); walk.advance()) {
      const auto [rank, tickets] = place(job, walk);
      const u32 tile = walk.number(job);
      s.ticket_ring.wait_empty(at);
      post({int(tile), take_ticket<C::kDeterministic>(args.dq_tickets + tile, rank, tickets)});
    }
  }

  // stop tells release_tickets that there are no more, in place of a deposit.
  FG_INLINE void stop() {
    s.ticket_ring.wait_empty(at);
    if (lane_id() == 0) s.tickets[at.stage].tile = -1;
    __syncwarp();
    if (lane_id() < kQueryWarps) s.deposited[at.stage].arrive();
  }
};

template <class C> FG_INLINE void release_tickets(GradStorage<C>& s, const GradArgs<C>& args) {
  for (Cursor<kTicketStages> at;; release_by_lanes(s.ticket_ring, at)) {
    s.deposited[at.stage].wait(at.lap);
    const QueryTicket seen = s.tickets[at.stage];
    if (seen.tile < 0) return;
    if (!seen.ticket.last) release_ticket(args.dq_tickets + seen.tile);
  }
}

template <class C> struct QueryOwner {
  using Elem = typename C::Elem;
  // The tile is cut into blocks of 64 × 64, and as many go at once as the registers hold.
  static constexpr int kAcross = C::kWidth / 64, kAllBlocks = C::kQueryTile / 64 * kAcross, kAccumulators = 32, kBlockSize = 64 * 64;
  static constexpr int kBlocks = Registers<C>::kQueries >= 96 && kAllBlocks % 2 == 0 ? 2 : 1;

  GradStorage<C>& s;
  const GradArgs<C>& args;
  const u32 warp;  // of the kQueryWarps

  Cursor<C::kKStages> k_at;
  Cursor<C::kDSStages> ds_at;
  Cursor<kTicketStages> ticket_at;

  static FG_INLINE int row_of(u32 block) { return block / kAcross * 64; }
  static FG_INLINE int col_of(u32 block) { return block % kAcross * 64; }

  FG_INLINE void part(const Job& job, const QueryWalk<C>& walk, Ticket ticket, int first) {
    float* const accum = args.dq_accum + (u64(walk.number(job)) * kAllBlocks + first) * kBlockSize + warp * (32 * kAccumulators);
    const bool collects = ticket.last && !ticket.first;
    float dq[kBlocks][kAccumulators] = {};
    if (collects) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) collect<Collect::kReplace>(accum + b * kBlockSize, dq[b]);
    }
    s.ds_ring.wait_full(ds_at);
    wgmma_begin(dq);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
      for (int k = 0; k < kKeyTile; k += 16) {
        wgmma<Elem>(dq[b], s.ds(ds_at.stage).mn_major(k, row_of(first + b)), s.k[k_at.stage].mn_major(k, col_of(first + b)));
      }
    }
    wgmma_commit();
    wgmma_wait<0>(dq);
    if (first + kBlocks == kAllBlocks) release_stage(s.ds_ring, ds_at);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (ticket.last) {
        store_rows<C, typename C::DQ, C::kQueries, C::kDim>(args.dq + C::DQ::at(job.batch, job.head + walk.member, 0),
                                                            first_query<C>(walk.tile) + row_of(first + b) + 16 * warp, col_of(first + b),
                                                            dq[b], score_scale<C>(args.optional.scale),
                                                            [&](int query) { return visible_keys(args.optional, job.batch, query); });
        if (C::kDiscard && collects) discard<kAccumulators>(accum + b * kBlockSize);
      } else {
        deposit(ticket, accum + b * kBlockSize, dq[b]);
      }
    }
  }

  FG_INLINE void run(const Job& job) {
    QueryWalk<C> walk(job, args.map);
    if (walk.done()) return;
    s.k_ring.wait_full(k_at);
    for (; !walk.done(); walk.advance()) {
      s.ticket_ring.wait_full(ticket_at);
      const Ticket seen = s.tickets[ticket_at.stage].ticket;
      const Ticket ticket{bool(__any_sync(kAllLanes, seen.first)), bool(__any_sync(kAllLanes, seen.last))};  // as uniform values
#pragma unroll 1
      for (int first = 0; first < kAllBlocks; first += kBlocks) part(job, walk, ticket, first);
      __syncwarp();
      if (elect_one()) s.deposited[ticket_at.stage].arrive();
      ticket_at.advance();
    }
    release_stage(s.k_ring, k_at);
  }
};
