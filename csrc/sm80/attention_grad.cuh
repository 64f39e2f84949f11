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
#include "common/attention_grad_map.cuh"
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
  static constexpr int kOwned = kOwnsKeys ? P::kKeys : P::kQueries, kOwnedHeads = kOwnsKeys ? P::kKVHeads : P::kHeads;
  static constexpr int kRowTiles = tiles_of(kOwned, kRows);
  static constexpr u64 kItems = u64(P::kBatch) * kOwnedHeads * kRowTiles * T::kSlices;

  // Side is Q and dOut, or K and V.
  template <int Height, bool Keys> struct Side {
    PaddedTile<Elem, Height, kWidth, true> scoring;
    PaddedTile<Elem, Height, kValueWidth, true> values;

    FG_INLINE void fetch_scoring(const PortableAttentionGrad& g, int batch, int head, int row) {
      if constexpr (Keys) fetch<typename P::K, P::kDim>(scoring, g, g.k, batch, head / P::kGroup, row);
      else fetch<typename P::Q, P::kDim>(scoring, g, g.q, batch, head, row);
    }
    FG_INLINE void fetch_values(const PortableAttentionGrad& g, int batch, int head, int row) {
      if constexpr (Keys) fetch<typename P::V, P::kValueDim>(values, g, g.v, batch, head / P::kGroup, row);
      else fetch<typename P::DOut, P::kValueDim>(values, g, g.dout, batch, head, row);
    }
    template <class S, int Cols, class Tile>
    static FG_INLINE void fetch(Tile& tile, const PortableAttentionGrad& g, const Elem* from, int batch, int head, int row) {
      const int real = Keys ? real_keys(g.optional, batch) : real_queries(g.optional, batch);
      tile.template fetch<S, Cols, kThreads>(from + S::at(batch, head, row), real - row, Cols);
    }
  };
  struct Shared {
    Side<kRows, kOwnsKeys> owned;
    Side<N, !kOwnsKeys> streamed;
  };
  static_assert(sizeof(Shared) == T::kSharedBytes);

  const Elem *q, *k, *v, *out, *dout;
  Elem *dq, *dk, *dv;
  Real *dbias, *delta;  // delta is laid out as the LSE
  TileMap<P> map;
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

  FG_INLINE Span met_by_one(int batch, int row) const {
    if (row >= kOwned) return {0, 0};
    if constexpr (!kOwnsKeys) return visible_keys<P>(optional, batch, row);
    return P::kSequences ? map.queries_of(batch, row) : queries_seeing<P>(row, 1);
  }

  // met_by bounds the other side's rows that any of `count` rows from `row` on meets.
  FG_INLINE Span met_by(int batch, int row, int count) const {
    if constexpr (!kOwnsKeys) return keys_of_rows<P>(optional, batch, row, count);
    if constexpr (!P::kSequences) return queries_seeing<P>(row, count);
    Span all{P::kQueries, 0};
    for (int key = row + lane_id(); key < min(row + count, P::kKeys); key += 32) {
      if (const Span own = map.queries_of(batch, key); own.end > 0) all = {min(all.first, own.first), max(all.end, own.end)};
    }
    return {__reduce_min_sync(kAllLanes, all.first), __reduce_max_sync(kAllLanes, all.end)};
  }

  // hidden reports whether the bias hides a tile, which touches at most two by two of the map's.
  FG_INLINE bool hidden(int batch, int head, int row, int other) const {
    if constexpr (!P::kSkipsTiles) return false;
    static_assert(kRows <= P::kQueryTile && N <= P::kQueryTile && P::kShift == 0);
    bool shown = false;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int down = row + corner / 2 * (kRows - 1), across = other + corner % 2 * (N - 1);
      const u32 query = min(kOwnsKeys ? across : down, P::kQueries - 1), key = min(kOwnsKeys ? down : across, P::kKeys - 1);
      shown |= map.visits(batch, head, key / kKeyTile, query / P::kQueryTile);
    }
    return !shown;
  }

  struct Streamed { int head, row; };

  FG_INLINE void own(int batch, int owned_head, int first_row, int slice) const {
    Shared& shared = shared_storage<Shared>();
    const int warp_row = threadIdx.x / 32 * 16, row = first_row + warp_row;
    const int first_head = kOwnsKeys ? owned_head * P::kGroup : owned_head, end_head = first_head + (kOwnsKeys ? P::kGroup : 1);
    // The last slice overlaps the one before it rather than leave the tile.
    const int col = min(slice * T::kCols, kWidth - T::kCols), value_col = min(slice * T::kValueCols, kValueWidth - T::kValueCols);
    const Span met = met_by(batch, first_row, kRows), met_by_warp = row < kOwned ? met_by(batch, row, 16) : Span{0, 0};
    const Span meets[2] = {met_by_one(batch, row + lane_id() / 4), met_by_one(batch, row + lane_id() / 4 + 8)};
    Real acc[T::kCols / 2] = {}, acc_dv[kOwnsKeys ? T::kValueCols / 2 : 1] = {}, own_delta[2] = {};
    if constexpr (!kOwnsKeys) find_delta(own_delta, {batch, owned_head, row});
    Real* const own_dbias = P::kDBias && !kOwnsKeys && slice == 0 ? dbias : nullptr;
    if (own_dbias) clear_dbias<P>(dbias, batch, owned_head, {first_row, first_row + kRows});

    // after gives the next tile to visit, or one at end_head.
    const int first = met.first / 8 * 8;
    const auto after = [&](Streamed at) {
      do at = at.row + N < met.end ? Streamed{at.head, at.row + N} : Streamed{at.head + 1, first};
      while (at.head < end_head && hidden(batch, at.head, first_row, at.row));
      return at;
    };
    Streamed next = met.first < met.end ? after({first_head, first - N}) : Streamed{end_head, 0};
    const auto fetch_next = [&] {
      if (next.head < end_head) shared.streamed.fetch_values(*this, batch, next.head, next.row);
    };
    if (next.head < end_head) {
      shared.owned.fetch_scoring(*this, batch, first_head, first_row);
      shared.owned.fetch_values(*this, batch, first_head, first_row);
      fetch_next();
    }
    while (next.head < end_head) {
      const auto [head, other] = next;
      const bool visible = other < met_by_warp.end && other + N > met_by_warp.first;
      Real weights[N / 2], grads[N / 2];
      next = after(next);
      await_fetches();
      shared.streamed.fetch_scoring(*this, batch, head, other);
      if (visible) gemm_nt<P>(grads, shared.owned.values, warp_row, shared.streamed.values);
      await_fetches();
      if constexpr (!kOwnsKeys) fetch_next();
      if (visible) {
        gemm_nt<P>(weights, shared.owned.scoring, warp_row, shared.streamed.scoring);
        differentiate(weights, grads, own_delta, meets, own_dbias, {batch, head, row}, other);
        if constexpr (kOwnsKeys) gemm_rs<P>(acc_dv, weights, Columns(shared.streamed.values, value_col));
      }
      if constexpr (kOwnsKeys) __syncthreads(), fetch_next();
      if (visible) gemm_rs<P>(acc, grads, Columns(shared.streamed.scoring, col));
    }

    const Real scale = score_scale<P>(optional.scale);
    if constexpr (kOwnsKeys) {
      store<typename P::DK, P::kDim>(dk, {batch, owned_head, row}, col, acc, scale, meets);
      store<typename P::DV, P::kValueDim>(dv, {batch, owned_head, row}, value_col, acc_dv, P::kDropout ? P::kKeptScale : 1, meets);
    } else {
      store<typename P::DQ, P::kDim>(dq, {batch, owned_head, row}, col, acc, scale, meets);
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

  // differentiate turns Q·Kᵀ into the weights that dropout
  // keeps, and dOut·Vᵀ into dS.
  FG_INLINE void differentiate(Real (&weights)[N / 2], Real (&grads)[N / 2], const Real (&own_delta)[2], const Span (&meets)[2],
                               Real* own_dbias, Rows rows, int other) const {
    const auto [batch, head, row] = rows;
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
      const bool seen = across >= meets[half_of(i)].first && across < meets[half_of(i)].end;
      Real score = weights[i] * scale, slope = 1;
      if constexpr (P::kScore) {
        const auto scored = optional.score(score, stat, key);
        score = scored.value, slope = scored.slope;
      }
      if (P::kBias && seen) score += __ldg(optional.bias + P::Bias::at(batch, head, query, key));
      const Real weight = exponential((score - lse) * (kSame<Real, f32> ? kLog2E : 1));
      weights[i] = seen && lse != -infinity<Real>() ? weight : 0;
      bool dropped = false;
      if constexpr (P::kDropout) {
        dropped = !((kOwnsKeys ? kept[0] >> i : kept[half_of(i)] >> (i / 4 * 2 + i % 2)) & 1);
        grads[i] = dropped ? 0 : P::kKeptScale * grads[i];
      }
      grads[i] = weights[i] * (grads[i] - (kOwnsKeys ? __ldg(delta + stat) : own_delta[half_of(i)]));
      if (P::kSequences && !seen) grads[i] = 0;  // a zero weight may have met another sequence's NaN
      if (own_dbias && seen) own_dbias[stat * P::kKeys + key] = grads[i];
      if (P::kScore && weights[i] != 0) grads[i] *= slope;  // a hidden score's slope may be anything
      if (dropped) weights[i] = 0;
    }
  }

  template <class S, int Cols, int Count>
  static FG_INLINE void store(Elem* to, Rows rows, int first, const Real (&acc)[Count], Real factor, const Span (&meets)[2]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int row = rows.mine(half_of(i)), col = first + first_column() + column_of(i);
      const bool masked = kClearsMaskedRows<P> && meets[half_of(i)].empty();
      if (row < kOwned && col < Cols) to[S::at(rows.batch, rows.head, row) + col] = cast<Elem>(masked ? 0 : factor * acc[i]);
    }
  }
};
