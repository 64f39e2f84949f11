// Attention's backward pass for sm_80 and later: any element type, size and alignment.
//
//   P = exp(scale·Q·Kᵀ + bias − LSE)      dS = P ∘ (dOut·Vᵀ − delta),  delta = dOut · Out
//   dQ = scale·dS·K      dK = scale·dSᵀ·Q      dV = Pᵀ·dOut
//
// It runs twice, so that each gradient is summed in one thread and no atomics are
// needed. First a block owns queries, streams keys and values past them, and
// writes dQ and delta. Then, with T::kOwnsKeys, the sides change places, and it
// writes dK and dV. Where whole rows would not fit in registers, each block takes
// one of T::kSlices slices of the columns and computes the scores again.
#pragma once
#include "attention_grad_problem.cuh"
#include "attention_warp.cuh"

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
  static constexpr int kOwned = kOwnsKeys ? P::kKeys : P::kQueries, kOwnedHeads = kOwnsKeys ? P::kKVHeads : P::kHeads;
  static constexpr int kRowTiles = tiles_of(kOwned, kRows);
  static constexpr u64 kItems = u64(P::kBatch) * kOwnedHeads * kRowTiles * T::kSlices;

  // Side is Q and dOut, or K and V.
  template <int Height, bool Keys> struct Side {
    PaddedTile<Elem, Height, kWidth, true> scoring;
    PaddedTile<Elem, Height, kValueWidth, true> values;

    FG_INLINE void fetch_scoring(const PortableAttentionGrad& g, int batch, int head, int row) {
      if constexpr (Keys) fetch<typename P::K, P::kDim>(scoring, g.k, batch, head / P::kGroup, row);
      else fetch<typename P::Q, P::kDim>(scoring, g.q, batch, head, row);
    }
    FG_INLINE void fetch_values(const PortableAttentionGrad& g, int batch, int head, int row) {
      if constexpr (Keys) fetch<typename P::V, P::kValueDim>(values, g.v, batch, head / P::kGroup, row);
      else fetch<typename P::DOut, P::kValueDim>(values, g.dout, batch, head, row);
    }
    template <class S, int Cols, class Tile> static FG_INLINE void fetch(Tile& tile, const Elem* from, int batch, int head, int row) {
      tile.template fetch<S, Cols, kThreads>(from + S::at(batch, head, row), (Keys ? P::kKeys : P::kQueries) - row, Cols);
    }
  };
  struct Shared {
    Side<kRows, kOwnsKeys> owned;
    Side<N, !kOwnsKeys> streamed;
  };
  static_assert(sizeof(Shared) == T::kSharedBytes);

  const Elem *q, *k, *v, *out, *dout;
  Elem *dq, *dk, *dv;
  Real* delta;  // laid out as the LSE
  Optional<P> optional;

  FG_INLINE void run() const {
    for (u64 item = blockIdx.x; item < kItems; item += gridDim.x) {
      const u64 tile = item / T::kSlices, head = tile / kRowTiles;
      // Under a causal band the first keys and the last queries have the most work, so they start first.
      const int row = (kOwnsKeys ? int(tile % kRowTiles) : kRowTiles - 1 - int(tile % kRowTiles)) * kRows;
      own(int(head / kOwnedHeads), int(head % kOwnedHeads), row, int(item % T::kSlices));
      __syncthreads();
    }
  }

  static FG_INLINE Span met_by(int row, int count) { return kOwnsKeys ? queries_seeing<P>(row, count) : keys_seen_by<P>(row, count); }

  FG_INLINE void own(int batch, int owned_head, int first_row, int slice) const {
    Shared& shared = shared_storage<Shared>();
    const int warp_row = threadIdx.x / 32 * 16, row = first_row + warp_row;
    const int first_head = kOwnsKeys ? owned_head * P::kGroup : owned_head, end_head = first_head + (kOwnsKeys ? P::kGroup : 1);
    // The last slice overlaps the one before it rather than leave the tile.
    const int col = min(slice * T::kCols, kWidth - T::kCols), value_col = min(slice * T::kValueCols, kValueWidth - T::kValueCols);
    const Span met = met_by(first_row, kRows), met_by_warp = met_by(row, 16);
    Real sums[T::kCols / 2] = {}, value_sums[kOwnsKeys ? T::kValueCols / 2 : 1] = {}, own_delta[2] = {};
    if constexpr (!kOwnsKeys) find_delta(own_delta, {batch, owned_head, row});

    const int first = met.first / 8 * 8;
    if (first < met.end) {
      shared.owned.fetch_scoring(*this, batch, first_head, first_row);
      shared.owned.fetch_values(*this, batch, first_head, first_row);
      shared.streamed.fetch_values(*this, batch, first_head, first);
    }
    for (int head = first_head; head < end_head; ++head) {
      for (int other = first; other < met.end; other += N) {
        const bool visible = row < kOwned && other < met_by_warp.end && other + N > met_by_warp.first;
        Real weights[N / 2], grads[N / 2];
        await_fetches();
        shared.streamed.fetch_scoring(*this, batch, head, other);
        if (visible) multiply_transposed<P>(grads, shared.owned.values, warp_row, shared.streamed.values);
        await_fetches();
        const auto fetch_next = [&] {
          const bool wraps = other + N >= met.end;
          if (head + wraps < end_head) shared.streamed.fetch_values(*this, batch, head + wraps, wraps ? first : other + N);
        };
        if constexpr (!kOwnsKeys) fetch_next();
        if (visible) {
          multiply_transposed<P>(weights, shared.owned.scoring, warp_row, shared.streamed.scoring);
          differentiate(weights, grads, own_delta, batch, head, row, other);
          if constexpr (kOwnsKeys) add_product<P>(value_sums, weights, Columns(shared.streamed.values, value_col));
        }
        if constexpr (kOwnsKeys) __syncthreads(), fetch_next();
        if (visible) add_product<P>(sums, grads, Columns(shared.streamed.scoring, col));
      }
    }

    const Real scale = score_scale<P>(optional.scale);
    if constexpr (kOwnsKeys) {
      store<typename P::DK, P::kDim>(dk, {batch, owned_head, row}, col, sums, scale);
      store<typename P::DV, P::kValueDim>(dv, {batch, owned_head, row}, value_col, value_sums, P::kDropout ? P::kKeptScale : 1);
    } else {
      store<typename P::DQ, P::kDim>(dq, {batch, owned_head, row}, col, sums, scale);
    }
  }

  // find_delta computes delta for a thread's two queries. Every slice stores the same.
  FG_INLINE void find_delta(Real (&found)[2], Rows rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = min(rows.mine(half), P::kQueries - 1);
      const Elem *x = out + P::Out::at(rows.batch, rows.head, query), *dx = dout + P::DOut::at(rows.batch, rows.head, query);
      Real sum = 0;
#pragma unroll 8
      for (int i = threadIdx.x % 4; i < P::kValueDim; i += 4) sum += cast<Real>(x[i]) * cast<Real>(dx[i]);
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      found[half] = sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (threadIdx.x % 4 == 0 && rows.mine(half) == query) delta[row_number<P>(rows.batch, rows.head, query)] = sum;
    }
  }

  // differentiate turns the products of Q and K into the weights that dropout
  // keeps, and the products of dOut and V into dS.
  FG_INLINE void differentiate(Real (&weights)[N / 2], Real (&grads)[N / 2], const Real (&own_delta)[2], int batch, int head,
                               int row, int other) const {
    const Real scale = score_scale<P>(optional.scale);
    const i64 head_row = row_number<P>(batch, head, 0);
    const int first_row = row + lane_id() / 4, first_other = other + first_column();
    u32 kept[2];
    if constexpr (P::kDropout && kOwnsKeys) {
      kept[0] = kept_in_columns<P, N>(*optional.random, head_row + other, row);
    } else if constexpr (P::kDropout) {
      for (int half = 0; half < 2; ++half) kept[half] = kept_in_row<P, N>(*optional.random, head_row + first_row + 8 * half, other);
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int down = first_row + 8 * half_of(i), across = first_other + column_of(i);
      const int query = kOwnsKeys ? across : down, key = kOwnsKeys ? down : across;
      const i64 stat = head_row + min(query, P::kQueries - 1);
      const Real lse = __ldg(optional.lse + stat);
      const bool seen = query < P::kQueries && key < P::kKeys && key - query >= P::kLo && key - query <= P::kHi;
      Real score = weights[i] * scale;
      if (P::kBias && seen) score += __ldg(optional.bias + P::Bias::at(batch, head, query, key));
      const Real weight = power((score - lse) * (kSame<Real, f32> ? kLog2E : 1));
      weights[i] = seen && lse != -infinity<Real>() ? weight : 0;
      bool dropped = false;
      if constexpr (P::kDropout) {
        dropped = !((kOwnsKeys ? kept[0] >> i : kept[half_of(i)] >> (i / 4 * 2 + i % 2)) & 1);
        grads[i] = dropped ? 0 : P::kKeptScale * grads[i];
      }
      grads[i] = weights[i] * (grads[i] - (kOwnsKeys ? __ldg(delta + stat) : own_delta[half_of(i)]));
      if (dropped) weights[i] = 0;
    }
  }

  template <class S, int Cols, int Count>
  static FG_INLINE void store(Elem* to, Rows rows, int first, const Real (&sums)[Count], Real factor) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int row = rows.mine(half_of(i)), col = first + first_column() + column_of(i);
      if (row < kOwned && col < Cols) to[S::at(rows.batch, rows.head, row) + col] = cast<Elem>(factor * sums[i]);
    }
  }
};
