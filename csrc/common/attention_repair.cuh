// The launch after an attention over packed sequences, which keeps them apart.
//
// A tile may hold several sequences, and a hidden weight is a zero that the tensor
// cores still multiply. So a NaN or an infinity in one sequence spoils a column of
// results for its neighbours, in all 16 rows of a warp's product. This launch reads
// the first of every 16 rows. Where that is not finite, a warp computes the 16 again,
// one visible pair at a time, which is slow and reads no other sequence.
#pragma once
#include "common/attention_grad_map.cuh"
#include "common/grid.cuh"

constexpr int kSpoiltRows = 16;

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

  // add multiplies the row by shrink, and adds weight · other.
  FG_INLINE void add(Real weight, const WarpRow& other, Real shrink = 1) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) at[i] = at[i] * shrink + weight * other.at[i];
  }
};

// redo_spoilt gives each warp of the grid 16 rows of a head, and calls redo for each of them unless the first is sound.
template <int Heads, int Rows, class Sound, class Redo> FG_INLINE void redo_spoilt(Sound sound, Redo redo) {
  const u64 warp = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (warp >= u64(Heads) * tiles_of(Rows, kSpoiltRows)) return;
  const int head = warp % Heads, first = warp / Heads * kSpoiltRows;
  if (sound(head, first)) return;
#pragma unroll 1
  for (int row = first; row < min(first + kSpoiltRows, Rows); ++row) redo(head, row);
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
  const auto sound = [&](int head, int i) { return Row(out + P::Out::at(0, head, i)).finite(); };
  redo_spoilt<P::kHeads, P::kQueries>(sound, [&](int head, int i) {
    Real peak = P::kSinks ? pairs.optional.sinks[head] : -infinity<Real>(), total = P::kSinks;
    Row sums;
    const Span seen = visible_keys(pairs.optional, 0, i);
#pragma unroll 1
    for (int j = seen.first; j < seen.end; ++j) {
      const Real score = pairs.score(head, i, j).value, before = peak;
      peak = fmax(peak, score);
      const Real origin = peak == -infinity<Real>() ? 0 : peak, shrink = exp(before - origin), weight = exp(score - origin);
      total = total * shrink + weight;
      sums.add(weight * pairs.kept(head, i, j), pairs.value(head / P::kGroup, j), shrink);
    }
    sums.store(out + P::Out::at(0, head, i), total == 0 ? 0 : 1 / total);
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

  const auto sound_query = [&](int head, int i) { return KeyRow(dq + P::DQ::at(0, head, i)).finite(); };
  redo_spoilt<P::kHeads, P::kQueries>(sound_query, [&](int head, int i) {
    KeyRow sums;
    const Span seen = visible_keys(pairs.optional, 0, i);
#pragma unroll 1
    for (int j = seen.first; j < seen.end; ++j) sums.add(differentiate(head, i, j).grad, pairs.key(head / P::kGroup, j));
    sums.store(dq + P::DQ::at(0, head, i), scale);
  });

  const auto sound_key = [&](int kv_head, int j) {
    return KeyRow(dk + P::DK::at(0, kv_head, j)).finite() && ValueRow(dv + P::DV::at(0, kv_head, j)).finite();
  };
  redo_spoilt<P::kKVHeads, P::kKeys>(sound_key, [&](int kv_head, int j) {
    KeyRow key_sums;
    ValueRow value_sums;
    const Span seeing = queries_in_sequence(pairs.optional, 0, j);
#pragma unroll 1
    for (int head = kv_head * P::kGroup; head < (kv_head + 1) * P::kGroup; ++head) {
#pragma unroll 1
      for (int i = seeing.first; i < seeing.end; ++i) {
        const Pair pair = differentiate(head, i, j);
        key_sums.add(pair.grad, pairs.query(head, i));
        value_sums.add(pair.weight, dout_of(head, i));
      }
    }
    key_sums.store(dk + P::DK::at(0, kv_head, j), scale);
    value_sums.store(dv + P::DV::at(0, kv_head, j), 1);
  });
}
