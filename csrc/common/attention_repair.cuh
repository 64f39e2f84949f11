// The launch after an attention over packed sequences, which keeps them apart.
//
// A tile may hold several sequences, and a hidden weight is a zero that the tensor
// cores still multiply. So a NaN or an infinity in one sequence contaminates a column of
// results for its neighbours, in all 16 rows of a warp's GEMM. This launch reads
// the first of every 16 rows. Where that is not finite, a warp computes the 16 again,
// one visible pair at a time, which is slow and reads no other sequence.
#pragma once
#include "common/attention_grad_map.cuh"
#include "common/grid.cuh"

constexpr int kRepairRows = 16;

// WarpRow is one row of a tensor, dealt out to a warp's lanes.
template <class Real, int Width> struct WarpRow {
  static constexpr int kEach = tiles_of(Width, 32);
  Real at[kEach] = {};

  WarpRow() = default;
  template <class T> FG_INLINE explicit WarpRow(const T* row, Real factor = 1) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (32 * i + lane_id() < Width) at[i] = factor * cast<Real>(row[32 * i + lane_id()]);
    }
  }

  template <class T> FG_INLINE void store(T* row, Real factor) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (32 * i + lane_id() < Width) row[32 * i + lane_id()] = cast<T>(factor * at[i]);
    }
  }

  FG_INLINE bool finite() const {
    bool all = true;
#pragma unroll
    for (const Real x : at) all &= fabs(x) < infinity<Real>();
    return __all_sync(kAllLanes, all);
  }

  FG_INLINE Real dot(const WarpRow& other) const {
    Real sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) sum += at[i] * other.at[i];
#pragma unroll
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
    return sum;
  }

  // add multiplies the row by rescale, and adds weight · other.
  FG_INLINE void add(Real weight, const WarpRow& other, Real rescale = 1) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) at[i] = at[i] * rescale + weight * other.at[i];
  }
};

// redo_contaminated gives each warp of the grid 16 rows of a head, and calls redo for each of them unless the first is finite.
template <int Heads, int Rows, class Finite, class Redo> FG_INLINE void redo_contaminated(Finite finite, Redo redo) {
  const u64 warp = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (warp >= u64(Heads) * tiles_of(Rows, kRepairRows)) return;
  const int head = warp % Heads, first = warp / Heads * kRepairRows;
  if (finite(head, first)) return;
#pragma unroll 1
  for (int row = first; row < min(first + kRepairRows, Rows); ++row) redo(head, row);
}

// Pairs computes what concerns one query and one key. Packed sequences have a batch of 1.
template <class P> struct Pairs {
  using Real = typename P::Real;
  using KeyRow = WarpRow<Real, P::kDim>;
  using ValueRow = WarpRow<Real, P::kValueDim>;
  struct Score { Real value, slope; };

  const typename P::Elem* q;
  const typename P::Stored *k, *v;
  Optional<P> optional;

  FG_INLINE KeyRow query(int head, int i) const { return KeyRow(q + P::Q::at(0, head, i), optional.descale_q.of(0, head, i)); }
  FG_INLINE KeyRow key(int kv_head, int j) const { return KeyRow(k + P::K::at(0, kv_head, j), optional.descale_k.of(0, kv_head, j)); }
  FG_INLINE ValueRow value(int kv_head, int j) const { return ValueRow(v + P::V::at(0, kv_head, j), optional.descale_v.of(0, kv_head, j)); }

  // score gives what enters the softmax, and its derivative by the scaled score.
  FG_INLINE Score score(int head, int i, int j) const {
    Score s{score_scale<P>(optional.scale) * query(head, i).dot(key(head / P::kGroup, j)), 1};
    if constexpr (P::kScore) {
      const auto scored = optional.score(s.value, row_number<P>(0, head, i), j);
      s = {scored.value, scored.slope};
    }
    if constexpr (P::kBias) s.value += optional.bias[P::Bias::at(0, head, i, j)];
    return s;
  }

  // kept is what dropout multiplies a weight by.
  FG_INLINE Real kept(int head, int i, int j) const {
    if constexpr (!P::kDropout) return 1;
    return keeps_element(optional.random, P::kOrdinal, P::first_element(row_number<P>(0, head, i)) + j, P::kThreshold) ? P::kKeptScale : 0;
  }
};

// The LSE needs no repair: hidden scores are replaced, not multiplied.
template <class P> FG_INLINE void repair_output(const Pairs<P>& pairs, typename P::Result* out) {
  using Real = typename P::Real;
  using Row = typename Pairs<P>::ValueRow;
  const auto finite = [&](int head, int i) { return Row(out + P::Out::at(0, head, i)).finite(); };
  redo_contaminated<P::kHeads, P::kQueries>(finite, [&](int head, int i) {
    Real row_max = P::kSinks ? pairs.optional.sinks[head] : -infinity<Real>(), row_sum = P::kSinks;
    Row acc_o;
    const Span seen = visible_keys(pairs.optional, 0, i);
#pragma unroll 1
    for (int j = seen.first; j < seen.end; ++j) {
      const Real score = pairs.score(head, i, j).value, before = row_max;
      row_max = fmax(row_max, score);
      const Real origin = row_max == -infinity<Real>() ? 0 : row_max, rescale = exp(before - origin), weight = exp(score - origin);
      row_sum = row_sum * rescale + weight;
      acc_o.add(weight * pairs.kept(head, i, j), pairs.value(head / P::kGroup, j), rescale);
    }
    acc_o.store(out + P::Out::at(0, head, i), row_sum == 0 ? 0 : 1 / row_sum);
  });
}

// The bias's gradient needs no repair either.
template <class P, class Elem = typename P::Elem>
FG_INLINE void repair_gradients(const Pairs<P>& pairs, const Elem* out, const Elem* dout, Elem* dq, Elem* dk, Elem* dv) {
  using Real = typename P::Real;
  using KeyRow = typename Pairs<P>::KeyRow;
  using ValueRow = typename Pairs<P>::ValueRow;
  struct Pair { Real weight, grad; };  // after dropout; of the scaled score
  const Real scale = score_scale<P>(pairs.optional.scale);
  const auto dout_of = [&](int head, int i) { return ValueRow(dout + P::DOut::at(0, head, i)); };
  const auto differentiate = [&](int head, int i, int j) -> Pair {
    const auto [score, slope] = pairs.score(head, i, j);
    const Real lse = pairs.optional.lse[row_number<P>(0, head, i)], weight = lse == -infinity<Real>() ? 0 : exp(score - lse);
    const ValueRow dy = dout_of(head, i);
    const Real kept = pairs.kept(head, i, j), delta = dy.dot(ValueRow(out + P::Out::at(0, head, i)));
    const Real grad = weight * (kept * dy.dot(pairs.value(head / P::kGroup, j)) - delta);
    return {weight * kept, weight == 0 ? grad : grad * slope};  // a hidden score's slope may be anything
  };

  const auto finite_query = [&](int head, int i) { return KeyRow(dq + P::DQ::at(0, head, i)).finite(); };
  redo_contaminated<P::kHeads, P::kQueries>(finite_query, [&](int head, int i) {
    KeyRow acc_dq;
    const Span seen = visible_keys(pairs.optional, 0, i);
#pragma unroll 1
    for (int j = seen.first; j < seen.end; ++j) acc_dq.add(differentiate(head, i, j).grad, pairs.key(head / P::kGroup, j));
    acc_dq.store(dq + P::DQ::at(0, head, i), scale);
  });

  const auto finite_key = [&](int kv_head, int j) {
    return KeyRow(dk + P::DK::at(0, kv_head, j)).finite() && ValueRow(dv + P::DV::at(0, kv_head, j)).finite();
  };
  redo_contaminated<P::kKVHeads, P::kKeys>(finite_key, [&](int kv_head, int j) {
    KeyRow acc_dk;
    ValueRow acc_dv;
    const Span seeing = queries_in_sequence(pairs.optional, 0, j);
#pragma unroll 1
    for (int head = kv_head * P::kGroup; head < (kv_head + 1) * P::kGroup; ++head) {
#pragma unroll 1
      for (int i = seeing.first; i < seeing.end; ++i) {
        const Pair pair = differentiate(head, i, j);
        acc_dk.add(pair.grad, pairs.query(head, i));
        acc_dv.add(pair.weight, dout_of(head, i));
      }
    }
    acc_dk.store(dk + P::DK::at(0, kv_head, j), scale);
    acc_dv.store(dv + P::DV::at(0, kv_head, j), 1);
  });
}
