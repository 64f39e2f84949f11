// Attention's backward pass on Hopper, in bf16 or f16 with widths up to 256.
//
// Blocks are persistent, and draw jobs from a counter. A job keeps 128 keys in
// shared memory and streams the query tiles of the band past them:
//
//   warpgroup 0      one warp draws jobs and issues the TMA loads; two tend dQ's ordered reductions
//   warpgroups 1, 2  the scores, dK and dV     (sm90/attention_grad_keys.cuh)
//   warpgroup 3      dQ                        (sm90/attention_grad_queries.cuh)
//
// If dK and dV do not fit the registers together, one launch computes dV (kDV),
// with no warpgroup 3, and another dK and dQ (kDK).
#pragma once
#include "sm90/attention_grad_keys.cuh"
#include "sm90/attention_grad_queries.cuh"
#include "sm90/attention_rows.cuh"

template <class C> struct GradLoader {
  GradStorage<C>& s;
  const GradArgs<C>& args;

  Cursor<C::kKStages> k_at;
  Cursor<C::kVStages> v_at;
  Cursor<C::kQStages> q_at;
  Cursor<C::kDOutStages> dout_at;

  // load fills the next stage of a ring, from a tensor of Length rows. `more` adds ExtraBytes to it.
  template <int Length, int Width, int ExtraBytes = 0, int Stages, int Rows, class... More>
  static FG_INLINE void load(Ring<Stages>& ring, Cursor<Stages>& at, SwizzledTile<Rows> to, const TensorMap& map, Origin from, More... more) {
    ring.wait_empty(at);
    if (elect_one()) {
      Barrier& full = ring.full[at.stage];
      full.arrive_expecting(Rows * Width * 2 + ExtraBytes);
#pragma unroll
      for (int col = 0; col < Width; col += kPanelCols) load_real_rows<C, Length>(to.panel(col / kPanelCols), map, full, from, col);
      (more(full), ...);
    }
    at.advance();
  }

  // The tiles are loaded in the order that they are needed.
  FG_INLINE void run(const Job& job) {
    static_assert(!C::kSequences || C::kShift == 0, "load_real_rows takes no negative row");
    const Origin keys{job.batch, int(u32(job.head) / C::kGroup), job.key_tile * kKeyTile, real_keys(args.optional, job.batch)};
    const int real = real_queries(args.optional, job.batch);
    bool first = true;
#pragma unroll 1
    for (QueryWalk<C> walk(job, args.map); !walk.done(); walk.advance(), first = false) {
      const Origin queries{job.batch, job.head + walk.member, first_query<C>(walk.tile), real};
      if (first) load<C::kKeys, C::kWidth>(s.k_ring, k_at, s.k[k_at.stage], args.k, keys);
      if constexpr (C::kSwapping) {  // Q takes the buffer of the last step's dOut
        auto next = dout_at;
        next.advance();
        s.dout_ring.wait_empty(next);
      }
      load<C::kQueries, C::kWidth, sizeof(RowStats<C>)>(s.q_ring, q_at, s.q[q_at.stage], args.q, queries, [&](Barrier& full) {
        bulk_load(shared_address(&s.stats[q_at.stage]), args.stats + walk.number(job), sizeof(RowStats<C>), full);
      });
      if (C::kDK && first) load<C::kKeys, C::kValueWidth>(s.v_ring, v_at, s.v(v_at.stage), args.v, keys);
      if constexpr (C::kSwapping) s.q_ring.wait_empty(q_at);  // and dOut that of the last step's Q
      load<C::kQueries, C::kValueWidth>(s.dout_ring, dout_at, s.dout(dout_at.stage), args.dout, queries);
    }
  }

  // Where tickets go by rank, a block's first job too comes from the counter, so that an ordered
  // reduction never waits for a block that is not running. The whole warp takes part, which
  // lets the compiler keep its state in uniform registers.
  FG_INLINE void draw_jobs() {
    bool draws = C::kDeterministic;
    for (Cursor<2> at;; at.advance(), draws = true) {
      s.job_ring.wait_empty(at);
      const u32 dealt = C::kDeterministic ? 0 : gridDim.x;
      const Job job = job_at<C>(draws ? dealt + __shfl_sync(kAllLanes, lane_id() == 0 ? atomicAdd(args.next_job, 1) : 0, 0) : blockIdx.x);
      if (elect_one()) s.jobs[at.stage] = job, s.job_ring.full[at.stage].arrive();
      if (job.batch < 0) return;
      run(job);
    }
  }
};

template <class C, class Worker> FG_INLINE void work_through_jobs(GradStorage<C>& s, Worker&& worker) {
  Cursor<2> at;
  for (Job job = receive_job(s, at); job.batch >= 0; job = receive_job(s, at)) worker.run(job);
}

template <class C> FG_INLINE void attention_grad(const GradArgs<C>& args) {
  static_assert(sizeof(GradStorage<C>) <= C::kSharedBytes);
  auto& s = shared_storage<GradStorage<C>>();
  if (threadIdx.x == 0) {
    prefetch_map(args.q), prefetch_map(args.k), prefetch_map(args.v), prefetch_map(args.dout);
    s.init();
  }
  publish_barriers();
  allow_next_grid();
  wait_for_prior_grid();

  const u32 warp = warp_id();
  if (warp < 4) {
    release_registers<Registers<C>::kLoader>();
    if (warp == 0) {
      GradLoader<C>{s, args}.draw_jobs();
    } else if (C::kDK && warp == 1) {
      TicketTaker<C> taker{s, args};
      work_through_jobs(s, taker);
      taker.stop();
    } else if (C::kDK && warp == 2) {
      release_tickets(s, args);
    }
  } else if (warp < 4 + kKeyWarps) {
    claim_registers<Registers<C>::kKeys>();
    work_through_jobs(s, KeyOwner<C>{s, args, warp - 4});
  } else if constexpr (C::kDK) {
    release_registers<Registers<C>::kQueries>();
    work_through_jobs(s, QueryOwner<C>{s, args, warp - 4 - kKeyWarps});
  }
}
