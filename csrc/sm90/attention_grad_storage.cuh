// What the warps of the Hopper backward share: the arguments, the registers and shared memory.
#pragma once
#include "sm90/attention_grad_schedule.cuh"
#include "sm90/ordered_reduction.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

constexpr int kKeyWarps = 8, kQueryWarps = 4;  // the key warps are two warpgroups, of 64 keys each
constexpr int kTicketStages = 3;

// Registers shares the SM's registers among the warpgroups. A key owner needs
// about 32 beside those that its GEMMs use, and a score function more.
template <class C> struct Registers {
  static constexpr int kInGEMMs = (C::kDK * C::kWidth + C::kDV * C::kValueWidth) / 2 + C::kQueryTile * 3 / 4;
  // Narrow heads leave room for some of a tile's RowStats, unless a feature takes it.
  static constexpr bool kNarrow = C::kWidth + C::kValueWidth <= 128 && !C::kBias && !C::kScore && !C::kDropout;
  static constexpr int kEarlyStats = !kNarrow ? 0 : C::kSequences ? 8 : 16;
  static constexpr int kKeys = !C::kDK ? 232 : kInGEMMs + kEarlyStats > 160 || C::kScore ? 208 : 192;
  static constexpr int kLoader = kKeys >= 208 ? 24 : 32;
  static constexpr int kQueries = 512 - 2 * kKeys - kLoader;
};

// RowStats holds what the softmax's gradient needs of each query of a tile, in
// an order that gives a thread its four of every 16 queries in one load.
template <class C> struct alignas(16) RowStats {
  float minus_lse[C::kQueryTile];  // in base 2; −Inf for a query that is padding or sees nothing
  float delta[C::kQueryTile];      // dOut · Out

  static FG_INLINE int place(int row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }
};

// Visitors describes the key tiles that the map sends to a query tile.
struct alignas(8) Visitors { int first, count; };

template <class C> struct GradArgs {
  using Elem = typename C::Elem;
  const TensorMap &q, &k, &v, &dout;
  Optional<C> optional;
  TileMap<C> map;
  Elem *dq, *dk, *dv;
  float* dbias;
  const Visitors* visitors;
  const RowStats<C>* stats;
  u32 *next_job, *dq_tickets, *dkv_tickets;  // all start as 0
  float *dq_accum, *dkv_accum;
};

// QueryTicket is a ticket for the reduction of the query tile with the given QueryWalk::number.
struct alignas(8) QueryTicket { int tile; Ticket ticket; };

// Staged is a ring of tiles in shared memory.
template <int Rows, int Cols, int Stages> struct alignas(1024) Staged {
  static constexpr u32 kBytes = Rows * Cols * 2;
  u8 bytes[Stages * kBytes];
  FG_INLINE SwizzledTile<Rows> operator[](u32 stage) const { return {shared_address(bytes) + stage * kBytes}; }
};

// GradStorage is the block's shared memory. With kSwapping, Q and dOut have only
// two buffers between them, and trade them at each step.
template <class C> struct GradStorage {
  static constexpr int kQueryTile = C::kQueryTile, kWidest = C::kWidth > C::kValueWidth ? C::kWidth : C::kValueWidth;

  Staged<kKeyTile, C::kWidth, C::kKStages> k;
  Staged<kQueryTile, C::kSwapping ? kWidest : C::kWidth, C::kQStages> q;
  // The rest depend on the pass, and C++ has no empty arrays.
  static constexpr u32 kVBytes = kKeyTile * C::kValueWidth * 2, kDOutBytes = kQueryTile * C::kValueWidth * 2, kDSBytes = kKeyTile * kQueryTile * 2;
  static constexpr u32 kDOutAt = C::kDK ? C::kVStages * kVBytes : 0, kDSAt = kDOutAt + (C::kSwapping ? 0 : C::kDOutStages * kDOutBytes);
  u8 rest[kDSAt + (C::kDK ? C::kDSStages * kDSBytes : 0)];

  RowStats<C> stats[C::kQStages];
  Job jobs[2];
  Ring<2> job_ring;
  Ring<C::kKStages> k_ring;
  Ring<C::kVStages> v_ring;
  Ring<C::kQStages> q_ring;  // with stats
  Ring<C::kDOutStages> dout_ring;
  Ring<C::kDSStages> ds_ring;
  QueryTicket tickets[kTicketStages];
  Ring<kTicketStages> ticket_ring;
  Barrier deposited[kTicketStages];  // between a ticket's full and its empty

  FG_INLINE SwizzledTile<kKeyTile> v(u32 stage) const { return {shared_address(rest) + stage * kVBytes}; }
  FG_INLINE SwizzledTile<kQueryTile> dout(u32 stage) const {
    if constexpr (C::kSwapping) return q[stage ^ 1];
    return {shared_address(rest) + kDOutAt + stage * kDOutBytes};
  }
  // ds holds the gradient of the scores, a row for each key.
  FG_INLINE SwizzledTile<kKeyTile> ds(u32 stage) const { return {shared_address(rest) + kDSAt + stage * kDSBytes}; }

  FG_INLINE void init() {
    constexpr int kWarps = kKeyWarps + (C::kDK ? kQueryWarps : 0);
    job_ring.init(32 * (kWarps + C::kDK)), k_ring.init(kWarps), ticket_ring.init(32);
    for (Barrier& b : deposited) b.init(kQueryWarps);
    v_ring.init(kKeyWarps), q_ring.init(32 * kKeyWarps), dout_ring.init(kKeyWarps);
    for (int s = 0; s < C::kDSStages; ++s) ds_ring.full[s].init(kKeyWarps), ds_ring.empty[s].init(kQueryWarps);
  }
};

// release_stage gives up a stage for the whole warp, and moves on to the next.
template <int Stages> FG_INLINE void release_stage(Ring<Stages>& ring, Cursor<Stages>& at) {
  __syncwarp();
  if (elect_one()) ring.release(at);
  at.advance();
}

// release_by_lanes is for a stage that lanes read themselves. It takes no longer,
// and racecheck cannot follow an order that rests on __syncwarp.
template <int Stages> FG_INLINE void release_by_lanes(Ring<Stages>& ring, Cursor<Stages>& at) {
  ring.release(at);
  at.advance();
}

// receive_job hands the warp the block's next job, in uniform registers.
template <class C> FG_INLINE Job receive_job(GradStorage<C>& s, Cursor<2>& at) {
  s.job_ring.wait_full(at);
  const Job seen = s.jobs[at.stage];
  const Job job{__shfl_sync(kAllLanes, seen.batch, 0), __shfl_sync(kAllLanes, seen.head, 0), __shfl_sync(kAllLanes, seen.key_tile, 0)};
  release_by_lanes(s.job_ring, at);
  return job;
}
