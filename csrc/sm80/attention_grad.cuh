// Attention's backward pass for sm_80 and later: any element type, size and alignment.
//
// It takes two sweeps (common/attention_grad_sweep.cuh). The first owns queries, and writes dQ and
// delta. The second, with T::kOwnsKeys, writes dK and dV. Where whole rows would not fit in
// registers, each block takes one of T::kSlices slices of the columns and computes the scores again.
#pragma once
#include "common/attention_grad_sweep.cuh"
#include "sm80/attention_gemm.cuh"

// Columns views a PaddedTile from one of its columns on.
template <class Tile> struct Columns {
  using Row = decltype(+Tile::at);
  Row at;
  FG_INLINE Columns(Tile& tile, int first) : at(reinterpret_cast<Row>(tile.at[0] + first)) {}
};

template <class P, class T> struct PortableAttentionGrad {
  using Elem = typename P::Elem;
  using Real = typename P::Real;
  static constexpr bool kOwnsKeys = T::kOwnsKeys;
  static constexpr int kThreads = 32 * T::kWarps, kRows = 16 * T::kWarps, N = T::kStreamed;
  static constexpr int kWidth = padded_to(P::kDim, 16), kValueWidth = padded_to(P::kValueDim, 16);
  using Sweep = GradSweep<P, kOwnsKeys, kRows, N>;
  static constexpr u64 kItems = u64(P::kBatch) * Sweep::kOwnedHeads * Sweep::kRowTiles * T::kSlices;
  // In float32 dS is scaled first, as in the unfused graph, so that no sum overflows before its time.
  static constexpr bool kScalesFirst = kSame<Elem, f32>;

  // Side is Q and dOut, or K and V.
  template <int Height, bool Keys> struct Side {
    PaddedTile<Elem, Height, kWidth, true> scoring;
    PaddedTile<Elem, Height, kValueWidth, true> values;

    FG_INLINE void fetch_scoring(const GradTensors<P>& g, int batch, int head, int row) {
      if constexpr (Keys) fetch<typename P::K, P::kDim>(scoring, g, g.k, batch, head / P::kGroup, row);
      else fetch<typename P::Q, P::kDim>(scoring, g, g.q, batch, head, row);
    }
    FG_INLINE void fetch_values(const GradTensors<P>& g, int batch, int head, int row) {
      if constexpr (Keys) fetch<typename P::V, P::kValueDim>(values, g, g.v, batch, head / P::kGroup, row);
      else fetch<typename P::DOut, P::kValueDim>(values, g, g.dout, batch, head, row);
    }
    template <class S, int Cols, class Tile>
    static FG_INLINE void fetch(Tile& tile, const GradTensors<P>& g, const Elem* from, int batch, int head, int row) {
      const int real = Keys ? real_keys(g.optional, batch) : real_queries(g.optional, batch);
      tile.template fetch<S, Cols, kThreads>(from + S::at(batch, head, row), real - row, Cols);
    }
  };
  struct Shared {
    Side<kRows, kOwnsKeys> owned;
    Side<N, !kOwnsKeys> streamed;
  };
  static_assert(sizeof(Shared) == T::kSharedBytes);

  // Stats holds one query's numbers. If it sees nothing its LSE is +Inf here, and so its weights are 0.
  struct Stats {
    Real lse, delta;
    FG_INLINE Real weight(Real score) const { return exponential((score - lse) * (kSame<Real, f32> ? kLog2E : 1)); }
    FG_INLINE Real centered(Real of_weight) const { return of_weight - delta; }
  };

  GradTensors<P> g;

  FG_INLINE void load(Stats (&stats)[Sweep::kStats], const Sweep& sweep, int head, int first) const {
#pragma unroll
    for (int n = 0; n < Sweep::kStats; ++n) {
      const i64 number = sweep.number_of_stats(n, head, first);
      const Real lse = g.optional.lse[number];
      stats[n] = {lse == -infinity<Real>() ? infinity<Real>() : lse, g.stats[number]};
    }
  }

  FG_INLINE void run() const {
    for (u64 item = blockIdx.x; item < kItems; item += gridDim.x) {
      const u64 tile = item / T::kSlices, head = tile / Sweep::kRowTiles;
      own({g, int(head / Sweep::kOwnedHeads), int(head % Sweep::kOwnedHeads), Sweep::row_of_rank(tile % Sweep::kRowTiles)}, int(item % T::kSlices));
      __syncthreads();
    }
  }

  FG_INLINE void own(const Sweep& sweep, int slice) const {
    Shared& shared = shared_storage<Shared>();
    const int batch = sweep.batch, warp_row = threadIdx.x / 32 * 16, row = sweep.first_row + warp_row, upper = row + lane_id() / 4;
    // The last slice overlaps the one before it rather than leave the tile.
    const int col = min(slice * T::kCols, kWidth - T::kCols), value_col = min(slice * T::kValueCols, kValueWidth - T::kValueCols);
    const Span met_by_warp = sweep.met_by(row, 16), meets[2] = {sweep.met_by_one(upper), sweep.met_by_one(upper + 8)};
    const Real scale = score_scale<P>(g.optional.scale);
    Real acc[T::kCols / 2] = {}, acc_dv[kOwnsKeys ? T::kValueCols / 2 : 1] = {};
    Real* const own_dbias = P::kDBias && !kOwnsKeys && slice == 0 ? g.dbias : nullptr;
    if (own_dbias) clear_dbias<P>(g.dbias, batch, sweep.owned_head, {sweep.first_row, sweep.first_row + kRows});

    Streamed next = sweep.start();
    const auto fetch_next = [&] {
      if (!sweep.done(next)) shared.streamed.fetch_values(g, batch, next.head, next.row);
    };
    if (!sweep.done(next)) {
      shared.owned.fetch_scoring(g, batch, sweep.first_head, sweep.first_row);
      shared.owned.fetch_values(g, batch, sweep.first_head, sweep.first_row);
      fetch_next();
    }
    Stats stats[Sweep::kStats];
    if constexpr (!kOwnsKeys) {  // every slice stores the same
#pragma unroll
      for (int query = 0; query < 16; query += 8) {
        const Real delta = find_delta(g, batch, sweep.owned_head, upper + query);
        if (threadIdx.x % 4 == 0 && upper + query < P::kQueries) g.stats[row_number<P>(batch, sweep.owned_head, upper + query)] = delta;
      }
      __syncthreads();
      load(stats, sweep, sweep.owned_head, row);
    }
    while (!sweep.done(next)) {
      const Streamed at = next;
      const bool visible = at.row < met_by_warp.end && at.row + N > met_by_warp.first;
      Real weights[N / 2], grads[N / 2];
      next = sweep.after(at);
      await_fetches();
      shared.streamed.fetch_scoring(g, batch, at.head, at.row);
      if (visible) gemm_nt<P>(grads, shared.owned.values, warp_row, shared.streamed.values);
      await_fetches();
      if constexpr (!kOwnsKeys) fetch_next();
      if (visible) {
        gemm_nt<P, kOwnsKeys>(weights, shared.owned.scoring, warp_row, shared.streamed.scoring);
        if constexpr (kOwnsKeys) load(stats, sweep, at.head, at.row);
        sweep.differentiate(weights, grads, [&](int n) { return stats[n]; }, meets, own_dbias, row, at);
        if constexpr (kScalesFirst) scale_rows(grads, {scale, scale});
        if constexpr (kOwnsKeys) gemm_rs<P>(acc_dv, weights, Columns(shared.streamed.values, value_col));
      }
      if constexpr (kOwnsKeys) __syncthreads(), fetch_next();
      if (visible) gemm_rs<P>(acc, grads, Columns(shared.streamed.scoring, col));
    }

    if constexpr (kOwnsKeys) {
      sweep.template store<typename P::DK, P::kDim>(g.dk, row, col, acc, kScalesFirst ? 1 : scale, meets);
      sweep.template store<typename P::DV, P::kValueDim>(g.dv, row, value_col, acc_dv, P::kDropout ? P::kKeptScale : 1, meets);
    } else {
      sweep.template store<typename P::DQ, P::kDim>(g.dq, row, col, acc, kScalesFirst ? 1 : scale, meets);
    }
  }
};
