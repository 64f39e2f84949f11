// What the backward kernels share that sum each gradient in one thread, and so need no atomics:
//
//   P = exp(scale·Q·Kᵀ + bias − LSE)      dS = P ∘ (dOut·Vᵀ − delta),  delta = dOut · Out
//   dQ = scale·dS·K      dK = scale·dSᵀ·Q      dV = Pᵀ·dOut
//
// In a sweep a block owns kRows queries or keys, and streams tiles of N rows of the other side past them.
#pragma once
#include "common/attention_grad_map.cuh"

template <class P> struct GradTensors {
  const typename P::Elem *q, *k, *v, *out, *dout;
  typename P::Elem *dq, *dk, *dv;
  typename P::Real *dbias, *delta;  // delta is laid out as the LSE
  TileMap<P> map;
  Optional<P> optional;
};

// Streamed is a tile of the other side, under one query head.
struct Streamed { int head, row; };

template <class P, bool kOwnsKeys, int kRows, int N> struct GradSweep {
  using Real = typename P::Real;
  static constexpr int kOwned = kOwnsKeys ? P::kKeys : P::kQueries, kOwnedHeads = kOwnsKeys ? P::kKVHeads : P::kHeads;
  static constexpr int kRowTiles = tiles_of(kOwned, kRows);

  const GradTensors<P>& g;
  const int batch, owned_head, first_row;
  const int first_head = kOwnsKeys ? owned_head * P::kGroup : owned_head, end_head = first_head + (kOwnsKeys ? P::kGroup : 1);
  const Span met = met_by(first_row, kRows);

  // row_of_rank orders a head's blocks. Under a causal band the first keys and the last queries have the most work.
  static FG_INLINE int row_of_rank(int rank) { return (kOwnsKeys ? rank : kRowTiles - 1 - rank) * kRows; }

  FG_INLINE Span met_by_one(int row) const {
    if (row >= kOwned) return {0, 0};
    if constexpr (!kOwnsKeys) return visible_keys<P>(g.optional, batch, row);
    return P::kSequences ? g.map.queries_of(batch, row) : queries_seeing<P>(row, 1);
  }

  // met_by bounds the other side's rows that any of `count` rows from `row` on meets. The whole warp calls it.
  FG_INLINE Span met_by(int row, int count) const {
    if (row >= kOwned) return {0, 0};
    if constexpr (!kOwnsKeys) return keys_of_rows<P>(g.optional, batch, row, count);
    if constexpr (!P::kSequences) return queries_seeing<P>(row, count);
    Span all{P::kQueries, 0};
    for (int key = row + lane_id(); key < min(row + count, P::kKeys); key += 32) {
      if (const Span own = g.map.queries_of(batch, key); own.end > 0) all = {min(all.first, own.first), max(all.end, own.end)};
    }
    return {__reduce_min_sync(kAllLanes, all.first), __reduce_max_sync(kAllLanes, all.end)};
  }

  // hidden reports whether the bias hides a tile, which touches at most two by two of the map's.
  FG_INLINE bool hidden(Streamed at) const {
    if constexpr (!P::kSkipsTiles) return false;
    static_assert(kRows <= P::kQueryTile && N <= P::kQueryTile && P::kShift == 0);
    bool shown = false;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int down = first_row + corner / 2 * (kRows - 1), across = at.row + corner % 2 * (N - 1);
      const u32 query = min(kOwnsKeys ? across : down, P::kQueries - 1), key = min(kOwnsKeys ? down : across, P::kKeys - 1);
      shown |= g.map.visits(batch, at.head, key / kKeyTile, query / P::kQueryTile);
    }
    return !shown;
  }

  // Tiles start at a multiple of 8, as dropout's draws do.
  FG_INLINE Streamed start() const { return met.empty() ? Streamed{end_head, 0} : after({first_head, met.first / 8 * 8 - N}); }
  FG_INLINE bool done(Streamed at) const { return at.head >= end_head; }
  FG_INLINE Streamed after(Streamed at) const {
    do at = at.row + N < met.end ? Streamed{at.head, at.row + N} : Streamed{at.head + 1, met.first / 8 * 8};
    while (!done(at) && hidden(at));
    return at;
  }

  // Stats holds the numbers of each query that a thread's scores belong to.
  struct Stats {
    static constexpr int kCount = kOwnsKeys ? N / 4 : 2;
    Real lse[kCount], delta[kCount];  // a query that sees nothing has an LSE of +Inf here, and so weights of 0

    static FG_INLINE constexpr int of_score(int i) { return kOwnsKeys ? i / 4 * 2 + i % 2 : half_of(i); }
  };

  // stats_of is for the queries from `first` on: the warp's own, or a tile's.
  FG_INLINE Stats stats_of(int head, int first) const {
    Stats stats;
#pragma unroll
    for (int i = 0; i < Stats::kCount; ++i) {
      const int query = first + (kOwnsKeys ? first_column() + i / 2 * 8 + i % 2 : lane_id() / 4 + 8 * i);
      const i64 number = row_number<P>(batch, head, min(query, P::kQueries - 1));
      const Real lse = g.optional.lse[number];
      stats.lse[i] = lse == -infinity<Real>() ? infinity<Real>() : lse, stats.delta[i] = g.delta[number];
    }
    return stats;
  }

  // differentiate turns Q·Kᵀ into the weights that dropout keeps, and dOut·Vᵀ into dS, for the warp's
  // 16 rows from `row` on. meets is met_by_one of a thread's two. It stores the bias's gradient unless dbias is null.
  FG_INLINE void differentiate(Real (&weights)[N / 2], Real (&grads)[N / 2], const Stats& stats, const Span (&meets)[2], Real* dbias,
                               int row, Streamed at) const {
    const Optional<P>& optional = g.optional;
    const Real scale = score_scale<P>(optional.scale);
    const i64 head_row = row_number<P>(batch, at.head, 0);
    const int upper = row + lane_id() / 4, first_other = at.row + first_column();
    u32 kept[2];
    if constexpr (P::kDropout && kOwnsKeys) {
      kept[0] = kept_in_columns<P, N>(*optional.random, head_row + at.row, row);
    } else if constexpr (P::kDropout) {
      for (int half = 0; half < 2; ++half) kept[half] = kept_in_row<P, N>(*optional.random, head_row + upper + 8 * half, at.row);
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int down = upper + 8 * half_of(i), across = first_other + column_of(i);
      const int query = kOwnsKeys ? across : down, key = kOwnsKeys ? down : across;
      const i64 number = head_row + min(query, P::kQueries - 1);
      const bool seen = column_of(i) >= meets[half_of(i)].first - first_other && column_of(i) < meets[half_of(i)].end - first_other;
      const Real bias = P::kBias && seen ? __ldg(optional.bias + P::Bias::at(batch, at.head, query, key)) : 0;
      // The score is rounded as the forward pass rounded it, or a huge one would miss the LSE by far.
      Real score = fma(weights[i], scale, bias), slope = 1;
      if constexpr (P::kScore) {
        const auto scored = optional.score(weights[i] * scale, number, key);
        score = scored.value + bias, slope = scored.slope;
      }
      const Real weight = exponential((score - stats.lse[stats.of_score(i)]) * (kSame<Real, f32> ? kLog2E : 1));
      weights[i] = seen ? weight : 0;
      bool dropped = false;
      if constexpr (P::kDropout) {
        dropped = !((kOwnsKeys ? kept[0] >> i : kept[half_of(i)] >> (i / 4 * 2 + i % 2)) & 1);
        grads[i] = dropped ? 0 : P::kKeptScale * grads[i];
      }
      grads[i] = weights[i] * (grads[i] - stats.delta[stats.of_score(i)]);
      if (P::kSequences && !seen) grads[i] = 0;  // a zero weight may have met another sequence's NaN
      if (P::kDBias && dbias && seen) dbias[number * P::kKeys + key] = grads[i];
      if (P::kScore && weights[i] != 0) grads[i] *= slope;  // a hidden score's slope may be anything
      if (dropped) weights[i] = 0;
    }
  }

  // store scales a gradient of the warp's rows in place, and writes it from column `col` on.
  template <class S, int Cols, int Count>
  FG_INLINE void store(typename P::Elem* to, int row, int col, Real (&acc)[Count], Real factor, const Span (&meets)[2]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] = kClearsMaskedRows<P> && meets[half_of(i)].empty() ? 0 : factor * acc[i];
    store_fragment<S, kOwned, Cols>(to, {batch, owned_head, row}, col, acc);
  }
};

// find_delta computes and stores delta for one query of each four lanes.
template <class P> FG_INLINE void find_delta(const GradTensors<P>& g, int batch, int head, int query) {
  using Real = typename P::Real;
  const int row = min(query, P::kQueries - 1);
  const auto *x = g.out + P::Out::at(batch, head, row), *dx = g.dout + P::DOut::at(batch, head, row);
  Real sum = 0;
#pragma unroll 16
  for (int i = threadIdx.x % 4; i < P::kValueDim; i += 4) sum += cast<Real>(x[i]) * cast<Real>(dx[i]);
  sum += __shfl_xor_sync(kAllLanes, sum, 1);
  sum += __shfl_xor_sync(kAllLanes, sum, 2);
  if (threadIdx.x % 4 == 0 && query == row) g.delta[row_number<P>(batch, head, row)] = sum;
}
