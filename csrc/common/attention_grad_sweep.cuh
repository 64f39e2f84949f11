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
  typename P::Real *dbias, *stats;  // what a first sweep finds of each query, in the order of the LSE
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

  // Scored is what the two GEMMs of one query and one key come to.
  struct Scored {
    Real score, slope;  // what enters the softmax, and its derivative by the scaled score
    Real of_weight;     // the weight's gradient
    bool seen, dropped;
    i64 place;  // in the bias's gradient
  };

  // each_score calls f(i, Scored) for the warp's 16 rows from `row` on, given Q·Kᵀ and dOut·Vᵀ. meets is met_by_one of a thread's two.
  template <class F> FG_INLINE void each_score(const Real (&qk)[N / 2], const Real (&dp)[N / 2], const Span (&meets)[2], int row, Streamed at, F f) const {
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
      Scored s{fma(qk[i], scale, bias), 1, dp[i], seen, false, number * P::kKeys + key};
      if constexpr (P::kScore) {
        const auto scored = optional.score(qk[i] * scale, number, key);
        s.score = scored.value + bias, s.slope = scored.slope;
      }
      if constexpr (P::kDropout) {
        s.dropped = !((kOwnsKeys ? kept[0] >> i : kept[half_of(i)] >> (i / 4 * 2 + i % 2)) & 1);
        s.of_weight = s.dropped ? 0 : P::kKeptScale * dp[i];
      }
      f(i, s);
    }
  }

  // A thread's scores belong to kStats queries. Those of a tile, or of the warp's own rows, start at `first`.
  static constexpr int kStats = kOwnsKeys ? N / 4 : 2;
  static FG_INLINE constexpr int stats_of_score(int i) { return kOwnsKeys ? i / 4 * 2 + i % 2 : half_of(i); }
  FG_INLINE i64 number_of_stats(int n, int head, int first) const {
    return row_number<P>(batch, head, min(first + (kOwnsKeys ? first_column() + n / 2 * 8 + n % 2 : int(lane_id()) / 4 + 8 * n), P::kQueries - 1));
  }

  // differentiate turns Q·Kᵀ into the weights that dropout keeps, and dOut·Vᵀ into dS. stats(n) gives a query's
  // weight(score) and centered(gradient of the weight). It stores the bias's gradient unless dbias is null.
  template <class Stats>
  FG_INLINE void differentiate(Real (&weights)[N / 2], Real (&grads)[N / 2], Stats stats, const Span (&meets)[2], Real* dbias, int row, Streamed at) const {
    each_score(weights, grads, meets, row, at, [&](int i, const Scored& s) {
      const auto query = stats(stats_of_score(i));
      const Real weight = query.weight(s.score);
      weights[i] = s.seen ? weight : 0;
      grads[i] = weights[i] * query.centered(s.of_weight);
      // A zero weight may have met another sequence's NaN, or the infinite gradient of the last query.
      if ((P::kSequences || kSame<typename P::Elem, f32>) && !s.seen) grads[i] = 0;
      if (P::kDBias && dbias && s.seen) dbias[s.place] = grads[i];
      if (P::kScore && weights[i] != 0) grads[i] *= s.slope;  // a hidden score's slope may be anything
      if (s.dropped) weights[i] = 0;
    });
  }

  // store scales a gradient of the warp's rows in place, and writes it from column `col` on.
  template <class S, int Cols, int Count>
  FG_INLINE void store(typename P::Elem* to, int row, int col, Real (&acc)[Count], Real factor, const Span (&meets)[2]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] = kClearsMaskedRows<P> && meets[half_of(i)].empty() ? 0 : factor * acc[i];
    store_fragment<S, kOwned, Cols>(to, {batch, owned_head, row}, col, acc);
  }
};

// find_delta gives delta for one query of each four lanes.
template <class P> FG_INLINE typename P::Real find_delta(const GradTensors<P>& g, int batch, int head, int query) {
  using Real = typename P::Real;
  const int row = min(query, P::kQueries - 1);
  const auto *x = g.out + P::Out::at(batch, head, row), *dx = g.dout + P::DOut::at(batch, head, row);
  Real sum = 0;
#pragma unroll 16
  for (int i = threadIdx.x % 4; i < P::kValueDim; i += 4) sum += cast<Real>(x[i]) * cast<Real>(dx[i]);
  sum += __shfl_xor_sync(kAllLanes, sum, 1);
  return sum + __shfl_xor_sync(kAllLanes, sum, 2);
}
