// The online softmax of both forward kernels, on a warp's 16 queries by N keys.
// Lane l holds in scores[i] the query l/4 + 8(i/2%2) and the key 8(i/4) + 2(l%4) + i%2,
// which is how both mma and wgmma lay out an accumulator.
#pragma once
#include "common/attention_operands.cuh"

// Rows names the first of a warp's 16 queries. They may lie past the last query.
struct Rows {
  int batch, head, query;

  // mine is the query of this thread's upper (0) or lower (1) row.
  FG_INLINE int mine(int half) const { return query + threadIdx.x % 32 / 4 + 8 * half; }
};

FG_INLINE constexpr int half_of(int i) { return i / 2 % 2; }
FG_INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
FG_INLINE int first_column() { return threadIdx.x % 4 * 2; }

// Modifiers holds a tile's bias and dropout bits. They do not depend on the
// scores, so a kernel fetches them while it waits for those.
template <class P, int N> struct Modifiers {
  using Real = typename P::Real;
  Real bias[N / 2];
  u32 kept[2];

  // key is a multiple of 8.
  FG_INLINE Modifiers(const Optional<P>& from, Rows rows, int key) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = min(rows.mine(half), P::kQueries - 1);
      if constexpr (P::kBias) load_bias(from.bias + P::Bias::at(rows.batch, rows.head, query), half, key + first_column());
      if constexpr (P::kDropout) kept[half] = kept_in_row<P, N>(*from.random, row_number<P>(rows.batch, rows.head, query), key);
    }
  }

 private:
  FG_INLINE void load_bias(const Real* row, int half, int key) {
    constexpr bool kPaired = P::Bias::kCol == 1 && P::Bias::kAligned >= 2 && P::kKeys % 2 == 0;
    const Real* first = row + key * P::Bias::kCol;
#pragma unroll
    for (int i = 2 * half; i < N / 2; i += 4) {
      const Real* at = first + column_of(i) * P::Bias::kCol;
      const u32 column = key + column_of(i);  // a negative key wraps out of range
      Two<Real> pair{};
      if constexpr (kPaired) {
        if (column < P::kKeys) pair = *reinterpret_cast<const Two<Real>*>(at);
      } else {
        if (column < P::kKeys) pair.first = *at;
        if (column + 1 < P::kKeys) pair.second = at[P::Bias::kCol];
      }
      bias[i] = pair.first, bias[i + 1] = pair.second;
    }
  }
};

// Sight knows which keys a warp's queries see.
template <class P> class Sight {
  Span looked_up[2];  // without sequences, cheaper to compute again than to keep

  FG_INLINE Span mine(int half) const { return P::kSequences ? looked_up[half] : visible_keys<P>({}, 0, rows.mine(half)); }

  // common gives the keys that all the warp's queries see.
  FG_INLINE Span common() const {
    if constexpr (P::kSequences) return {__reduce_max_sync(kAllLanes, mine(1).first), __reduce_min_sync(kAllLanes, mine(0).end)};
    return {visible_keys<P>({}, 0, rows.query + 15).first, visible_keys<P>({}, 0, rows.query).end};
  }

 public:
  Rows rows;

  FG_INLINE void look(const Optional<P>& from, Rows at) {
    rows = at;
    if constexpr (P::kSequences) {
#pragma unroll
      for (int half = 0; half < 2; ++half) looked_up[half] = visible_keys(from, rows.batch, rows.mine(half));
    }
  }

  // hide sets to -Inf the scores of keys that a query does not see. Only a run
  // of keys that an edge crosses pays for comparisons.
  template <class Real, int Count> FG_INLINE void hide(Real (&scores)[Count], int key) const {
    constexpr int N = 2 * Count, kRun = 64;
    const Span clear = common();
    if (clear.first <= key && key + N <= clear.end) return;
    const int origin = key + first_column();
    const int first[2] = {mine(0).first - origin, mine(1).first - origin}, end[2] = {mine(0).end - origin, mine(1).end - origin};
#pragma unroll
    for (int run = 0; run < N; run += kRun) {
      const int stop = min(run + kRun, N);
      if (key + run < clear.first) {
#pragma unroll
        for (int i = run / 2; i < stop / 2; ++i) scores[i] = column_of(i) < first[half_of(i)] ? -infinity<Real>() : scores[i];
      }
      if (key + stop > clear.end) {
#pragma unroll
        for (int i = run / 2; i < stop / 2; ++i) scores[i] = column_of(i) >= end[half_of(i)] ? -infinity<Real>() : scores[i];
      }
    }
  }
};

// power is the exponential in the base that is cheapest for its type.
FG_INLINE f64 power(f64 x) { return exp(x); }
FG_INLINE f32 power(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Softmax turns tiles of scores into weights relative to a running peak.
//
// The peak need not be the maximum, only near enough that no weight overflows.
// So it moves only when a score passes it by kSlack, and most tiles need neither
// an exchange between lanes nor a rescaling of the output.
template <class P> class Softmax {
  using Real = typename P::Real;
  static constexpr bool kNarrow = sizeof(typename P::Elem) <= 2 || P::kTF32, kBytes = kFP8<typename P::Elem>;
  // Weights up to 64 suit f16. In FP8 all are 2^kLift times larger, and must stay below 448.
  static constexpr Real kSlack = kBytes ? 0.8 : kNarrow ? 6 : 0;
  static constexpr int kLift = kBytes ? 8 : 0;
  // Folding the peak into the scale's multiply-add rounds peak·rate. Below this
  // size that costs less than the rounding of a 16-bit or TF32 weight.
  static constexpr Real kFoldLimit = 256;
  static constexpr bool kRowRates = P::DescaleQ::kVaries || P::DescaleK::kVaries;

  const Optional<P>& optional;
  Real scale;       // the step's own, whose sign is mostly known at compile time
  Real descale[2];  // of Q and K together
  Real rate[2];     // turns a score that adjust has left into an exponent
  Real peak[2], total[2];  // total is this thread's share of the row's sum
  bool far;                // some peak in the warp is past kFoldLimit

  // unit is the positive factor that scores still lack after adjust.
  FG_INLINE Real unit(int half) const { return P::kBias || P::kScore || scale == 0 ? 1 : fabs(scale) * descale[half]; }

  // steeper is the greater of the exponents that a score of each row gives.
  FG_INLINE Real steeper(Real upper, Real lower) const { return kRowRates ? fmax(upper * rate[0], lower * rate[1]) : fmax(upper, lower) * rate[0]; }

  FG_INLINE void set_rate(int half, Real both) {
    // A rate of 0 would make NaN of a hidden key, and one of Inf of a zero score.
    descale[half] = !kBytes ? both : both < 0x1p-80f ? 0x1p-80f : both > 0x1p80f ? 0x1p80f : both;
    rate[half] = kSame<Real, f32> ? unit(half) * kLog2E : unit(half);
    // The shuffle keeps ptxas from computing the rate again for every score.
    if constexpr ((kBytes || P::kScaleAtRunTime) && !P::kBias && !P::kScore) rate[half] = __shfl_sync(kAllLanes, rate[half], 0, kRowRates ? 4 : 32);
  }

  // origin is the peak, or 0 for a row that has seen no key yet.
  FG_INLINE Real origin(int half) const { return peak[half] == -infinity<Real>() ? 0 : peak[half]; }

  template <int N> FG_INLINE void adjust(Real (&scores)[N / 2], const Modifiers<P, N>& modifiers, Rows rows, int key) const {
    if constexpr (P::kScore) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const i64 row = row_number<P>(rows.batch, rows.head, min(rows.mine(half_of(i)), P::kQueries - 1));
        scores[i] = optional.score(scores[i] * (scale * descale[half_of(i)]), row, key + first_column() + column_of(i)).value;
        if constexpr (P::kBias) scores[i] += modifiers.bias[i];
      }
    } else if constexpr (P::kBias) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) scores[i] = fma(scores[i], scale * descale[half_of(i)], modifiers.bias[i]);
    } else if (scale <= 0) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) scores[i] *= scale < 0 ? -1 : 0;
    }
  }

  FG_INLINE bool any_passes(const Real (&best)[2]) const {
    return __any_sync(kAllLanes, steeper(best[0] - peak[0], best[1] - peak[1]) > kSlack);
  }

  // bound gives the greater of 0 and the scores' maximum. Positive floats order
  // as their bits do, and Hopper compares three integers at once.
  template <int Count> static FG_INLINE void bound(f32 (&best)[2], const f32 (&scores)[Count]) {
    constexpr int kChains = kBytes ? 3 : 1;  // in a row; FP8 has no time to wait for one
    int top[2][3] = {};
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      int& chain = top[half_of(i)][i / 4 % kChains];
      chain = max(max(chain, __float_as_int(scores[i])), __float_as_int(scores[i + 1]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) best[half] = __int_as_float(kBytes ? max(max(top[half][0], top[half][1]), top[half][2]) : top[half][0]);
  }

  template <int Count> static FG_INLINE void maximum(Real (&best)[2], const Real (&scores)[Count]) {
    Real top[4] = {scores[0], scores[1], scores[2], scores[3]};  // two chains a row
#pragma unroll
    for (int i = 4; i < Count; ++i) top[i % 4] = fmax(top[i % 4], scores[i]);
    best[0] = fmax(top[0], top[1]), best[1] = fmax(top[2], top[3]);
  }

  // spread makes best the greatest in its row, the peak included.
  FG_INLINE void spread(Real (&best)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      best[half] = fmax(best[half], peak[half]);
      best[half] = fmax(best[half], __shfl_xor_sync(kAllLanes, best[half], 1));
      best[half] = fmax(best[half], __shfl_xor_sync(kAllLanes, best[half], 2));
    }
  }

  template <int Count> FG_INLINE bool raise_peaks(const Real (&scores)[Count], bool first) {
    Real best[2];
    if constexpr (kNarrow && __CUDA_ARCH__ >= 900) {
      if (!first && (bound(best, scores), !any_passes(best))) return false;
    }
    maximum(best, scores);
    if (!any_passes(best)) return false;
    spread(best);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Real before = peak[half];
      peak[half] = best[half];
      shrink[half] = power((before - origin(half)) * rate[half]);
      total[half] *= shrink[half];
    }
    far = any_far();
    return true;
  }

  FG_INLINE bool any_far() const { return __any_sync(kAllLanes, steeper(fabs(origin(0)), fabs(origin(1))) > kFoldLimit); }

  // fold gives what to add to score·rate. It subtracts the peaks itself if they are far.
  template <int Count> FG_INLINE void fold(Real (&shift)[2], Real (&scores)[Count]) const {
    shift[0] = -origin(0) * rate[0], shift[1] = -origin(1) * rate[1];
    if (!kNarrow || far) {
#pragma unroll
      for (int i = 0; i < Count; ++i) scores[i] -= origin(half_of(i));
      shift[0] = shift[1] = 0;
    }
    if constexpr (kBytes) shift[0] += kLift, shift[1] += kLift;
  }

  // follow_peaks is raise_peaks and fold for FP8. With so little slack some warp of a
  // warpgroup moves a peak in most tiles, so moving one takes no branch.
  template <int Count> FG_INLINE bool follow_peaks(f32 (&shift)[2], f32 (&scores)[Count]) {
    const f32 before[2] = {peak[0], peak[1]};
    f32 best[2];
    bound(best, scores);
    // The bound will do unless it may be too high, or is far.
    const bool careful = __any_sync(kAllLanes, far | (best[0] == 0 & peak[0] < 0) | (best[1] == 0 & peak[1] < 0) | steeper(best[0], best[1]) > kFoldLimit);
    const auto move = [&] {
      spread(best);
#pragma unroll
      for (int half = 0; half < 2; ++half) peak[half] = (best[half] - before[half]) * rate[half] > kSlack ? best[half] : before[half];
    };
    move();
    shift[0] = fma(-peak[0], rate[0], f32(kLift)), shift[1] = fma(-peak[1], rate[1], f32(kLift));
    f32 fall[2] = {before[0] - peak[0], before[1] - peak[1]};
    if (careful) {
      peak[0] = before[0], peak[1] = before[1];
      maximum(best, scores);
      move();
      far = any_far();
      fold(shift, scores);
      fall[0] = before[0] - origin(0), fall[1] = before[1] - origin(1);
    }
    shrink[0] = power(fall[0] * rate[0]), shrink[1] = power(fall[1] * rate[1]);
    return __any_sync(kAllLanes, fall[0] != 0 | fall[1] != 0);
  }

  template <int Early, int Count, class F> FG_INLINE void exponentiate(Real (&scores)[Count], const Real (&shift)[2], F midway) {
    Real sum[2];  // summing the tile apart keeps the rounding error from growing with each key
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      scores[i] = power(fma(scores[i], rate[half_of(i)], shift[half_of(i)]));
      sum[half_of(i)] = i < 4 && i % 2 == 0 ? scores[i] : sum[half_of(i)] + scores[i];
      if (i + 1 == Early) {
        // Never taken. It ends the basic block here, without which ptxas moves
        // midway above these exponentials and their additions below it.
        if (__any_sync(kAllLanes, __float_as_int(sum[0] + sum[1]) == __float_as_int(-1))) __trap();
        midway();
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) total[half] = kBytes ? fma(total[half], shrink[half], sum[half]) : total[half] + sum[half];
  }

 public:
  Real shrink[2];  // see weigh

  FG_INLINE explicit Softmax(const Optional<P>& from) : optional(from), scale(score_scale<P>(from.scale)) {
    set_rate(0, from.descale_q.of() * from.descale_k.of());
    descale[1] = descale[0], rate[1] = rate[0];
    restart();
  }

  // This restart also serves descales that differ between queries, or between heads.
  FG_INLINE void restart(Rows rows) {
    if constexpr (kRowRates) {
      const f32 of_keys = optional.descale_k.of(rows.batch, rows.head / P::kGroup);
#pragma unroll
      for (int half = 0; half < 2; ++half) set_rate(half, optional.descale_q.of(rows.batch, rows.head, min(rows.mine(half), P::kQueries - 1)) * of_keys);
    }
    restart();
  }

  FG_INLINE void restart() {
    peak[0] = peak[1] = -infinity<Real>();
    total[0] = total[1] = 0;
    far = false;
  }

  // weigh replaces the products Q·Kᵀ for the keys from `key` on by their weights.
  // If it returns true, as it then does in the whole warp, the output so far
  // must be multiplied by shrink before these weights add to it. first hints that
  // no tile came before, and midway is called after Early exponentials. Under Clear every query sees every key.
  template <int Early, bool Clear = false, int N, class F>
  FG_INLINE bool weigh(Real (&scores)[N / 2], const Modifiers<P, N>& modifiers, const Sight<P>& sight, int key, bool first, F midway) {
    adjust(scores, modifiers, sight.rows, key);
    if constexpr (!Clear) sight.hide(scores, key);
    Real shift[2];
    bool raised;
    if constexpr (kBytes) {
      raised = follow_peaks(shift, scores);
    } else {
      raised = raise_peaks(scores, first);
      fold(shift, scores);
    }
    if constexpr (Early == 0) midway();
    exponentiate<Early>(scores, shift, midway);
    if constexpr (P::kDropout) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) scores[i] = modifiers.kept[half_of(i)] >> (i / 4 * 2 + i % 2) & 1 ? scores[i] : 0;
    }
    return raised;
  }

  // finish stores the LSE, and gives the factor that normalizes each row's output.
  FG_INLINE void finish(Real (&normalizer)[2], Rows rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Real sum = total[half], base = origin(half) * unit(half), factor = P::kDropout ? P::kKeptScale : 1;
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if constexpr (kBytes) sum /= 1 << kLift, factor *= optional.descale_v.of(rows.batch, rows.head / P::kGroup) / (1 << kLift);
      if constexpr (P::kSinks) {
        const Real sink = optional.sinks[rows.head];
        if (sum == 0 || sink > base) {
          const Real share = sum == 0 ? 0 : exp(base - sink);
          sum = sum * share + 1, factor *= share, base = sink;
        } else {
          sum += exp(sink - base);
        }
      }
      normalizer[half] = sum == 0 ? 0 : kNarrow ? __fdividef(factor, sum) : factor / sum;
      if (P::kLSE && threadIdx.x % 4 == 0 && rows.mine(half) < P::kQueries) {
        optional.lse[row_number<P>(rows.batch, rows.head, rows.mine(half))] = base + (kNarrow ? __logf(sum) : log(sum));
      }
    }
  }
};

template <class Real, int Count> FG_INLINE void scale_rows(Real (&values)[Count], const Real (&by)[2]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] *= by[half_of(i)];
}

template <class P, class Real, int Count> FG_INLINE void clear_blind_rows(Real (&sums)[Count], const Real (&normalizer)[2]) {
  if constexpr (kClearsBlindRows<P>) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = normalizer[half_of(i)] == 0 ? 0 : sums[i];
  }
}
