// The online softmax of both forward kernels, on a warp's 16 queries by N keys.
#pragma once
#include "common/attention_mask.cuh"

// Softmax turns tiles of scores into weights relative to a running row max.
//
// row_max need not be exact, only near enough that no weight overflows. So it
// moves only when a score passes it by kRescaleThreshold, and most tiles need
// neither an exchange between lanes nor a rescaling of the output.
template <class P> class Softmax {
  using Real = typename P::Real;
  static constexpr bool kNarrow = sizeof(typename P::Elem) <= 2 || P::kTF32, kIsFP8 = kFP8<typename P::Elem>;
  // Weights up to 64 suit f16. In FP8 all are 2^kMaxOffset times larger, and must stay below 448.
  static constexpr Real kRescaleThreshold = kIsFP8 ? 0.8 : kNarrow ? 6 : 0;
  // In TF32 they are smaller, by kHeadroom and by that threshold.
  static constexpr int kMaxOffset = kIsFP8 ? 8 : P::kTF32 ? -kHeadroomBits<P> - 6 : 0;
  static constexpr Real kWeightScale = kIsFP8 ? 256 : P::kTF32 ? kHeadroom<P> / 64 : 1;
  // Folding the row max into the scale's multiply-add rounds row_max·rate. Below this
  // size that costs less than the rounding of a 16-bit or TF32 weight.
  static constexpr Real kFoldLimit = 256;
  static constexpr bool kRowRates = P::DescaleQ::kVaries || P::DescaleK::kVaries;

  const Optional<P>& optional;
  Real scale;       // the step's own, whose sign is mostly known at compile time
  Real descale[2];  // of Q and K together
  Real rate[2];     // turns a score that adjust has left into an exponent
  Real row_max[2];
  Real row_sum[2];  // this thread's share
  bool far;         // some row max in the warp is past kFoldLimit

  // unit is the positive factor that scores still lack after adjust.
  FG_INLINE Real unit(int half) const { return P::kBias || P::kScore || scale == 0 ? 1 : fabs(scale) * descale[half]; }

  // steeper is the greater of the exponents that a score of each row gives.
  FG_INLINE Real steeper(Real upper, Real lower) const { return kRowRates ? fmax(upper * rate[0], lower * rate[1]) : fmax(upper, lower) * rate[0]; }

  FG_INLINE void set_rate(int half, Real both) {
    // A rate of 0 would make NaN of a hidden key, and one of Inf of a zero score.
    descale[half] = !kIsFP8 ? both : both < 0x1p-80f ? 0x1p-80f : both > 0x1p80f ? 0x1p80f : both;
    rate[half] = kSame<Real, f32> ? unit(half) * kLog2E : unit(half);
    // The shuffle keeps ptxas from computing the rate again for every score.
    if constexpr ((kIsFP8 || P::kScaleAtRunTime) && !P::kBias && !P::kScore) rate[half] = __shfl_sync(kAllLanes, rate[half], 0, kRowRates ? 4 : 32);
  }

  // origin is the row max, or 0 for a row that has seen no key yet.
  FG_INLINE Real origin(int half) const { return row_max[half] == -infinity<Real>() ? 0 : row_max[half]; }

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

  FG_INLINE bool any_passes(const Real (&tile_max)[2]) const {
    return __any_sync(kAllLanes, steeper(tile_max[0] - row_max[0], tile_max[1] - row_max[1]) > kRescaleThreshold);
  }

  // thread_max_bound gives the greater of 0 and the scores' maximum. Positive floats order
  // as their bits do, and Hopper compares three integers at once.
  template <int Count> static FG_INLINE void thread_max_bound(f32 (&tile_max)[2], const f32 (&scores)[Count]) {
    constexpr int kChains = kIsFP8 ? 3 : 1;  // in a row; FP8 has no time to wait for one
    int top[2][3] = {};
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      int& chain = top[half_of(i)][i / 4 % kChains];
      chain = max(max(chain, __float_as_int(scores[i])), __float_as_int(scores[i + 1]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) tile_max[half] = __int_as_float(kIsFP8 ? max(max(top[half][0], top[half][1]), top[half][2]) : top[half][0]);
  }

  template <int Count> static FG_INLINE void thread_max(Real (&tile_max)[2], const Real (&scores)[Count]) {
    Real top[4] = {scores[0], scores[1], scores[2], scores[3]};  // two chains a row
#pragma unroll
    for (int i = 4; i < Count; ++i) top[i % 4] = fmax(top[i % 4], scores[i]);
    tile_max[0] = fmax(top[0], top[1]), tile_max[1] = fmax(top[2], top[3]);
  }

  // reduce_row_max makes tile_max the greatest in its row, the row max included.
  FG_INLINE void reduce_row_max(Real (&tile_max)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tile_max[half] = fmax(tile_max[half], row_max[half]);
      tile_max[half] = fmax(tile_max[half], __shfl_xor_sync(kAllLanes, tile_max[half], 1));
      tile_max[half] = fmax(tile_max[half], __shfl_xor_sync(kAllLanes, tile_max[half], 2));
    }
  }

  template <int Count> FG_INLINE bool update_row_max(const Real (&scores)[Count], bool first) {
    Real tile_max[2];
    if constexpr (kNarrow && __CUDA_ARCH__ >= 900) {
      if (!first && (thread_max_bound(tile_max, scores), !any_passes(tile_max))) return false;
    }
    thread_max(tile_max, scores);
    if (!any_passes(tile_max)) return false;
    reduce_row_max(tile_max);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Real before = row_max[half];
      row_max[half] = tile_max[half];
      rescale[half] = exponential((before - origin(half)) * rate[half]);
      row_sum[half] *= rescale[half];
    }
    far = any_far();
    return true;
  }

  FG_INLINE bool any_far() const { return __any_sync(kAllLanes, steeper(fabs(origin(0)), fabs(origin(1))) > kFoldLimit); }

  // fold gives what to add to score·rate. It subtracts the row maxes itself if they are far.
  template <int Count> FG_INLINE void fold(Real (&shift)[2], Real (&scores)[Count]) const {
    shift[0] = -origin(0) * rate[0], shift[1] = -origin(1) * rate[1];
    if (!kNarrow || far) {
#pragma unroll
      for (int i = 0; i < Count; ++i) scores[i] -= origin(half_of(i));
      shift[0] = shift[1] = 0;
    }
    if constexpr (kMaxOffset != 0) shift[0] += kMaxOffset, shift[1] += kMaxOffset;
  }

  // update_row_max_fp8 is update_row_max and fold for FP8. With so low a threshold some warp of a
  // warpgroup moves a row max in most tiles, so moving one takes no branch.
  template <int Count> FG_INLINE bool update_row_max_fp8(f32 (&shift)[2], f32 (&scores)[Count]) {
    const f32 before[2] = {row_max[0], row_max[1]};
    f32 tile_max[2];
    thread_max_bound(tile_max, scores);
    // The bound will do unless it may be too high, or is far.
    const bool careful = __any_sync(kAllLanes, far | (tile_max[0] == 0 & row_max[0] < 0) | (tile_max[1] == 0 & row_max[1] < 0) |
                                                   steeper(tile_max[0], tile_max[1]) > kFoldLimit);
    const auto move = [&] {
      reduce_row_max(tile_max);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        row_max[half] = (tile_max[half] - before[half]) * rate[half] > kRescaleThreshold ? tile_max[half] : before[half];
      }
    };
    move();
    shift[0] = fma(-row_max[0], rate[0], f32(kMaxOffset)), shift[1] = fma(-row_max[1], rate[1], f32(kMaxOffset));
    f32 fall[2] = {before[0] - row_max[0], before[1] - row_max[1]};
    if (careful) {
      row_max[0] = before[0], row_max[1] = before[1];
      thread_max(tile_max, scores);
      move();
      far = any_far();
      fold(shift, scores);
      fall[0] = before[0] - origin(0), fall[1] = before[1] - origin(1);
    }
    rescale[0] = exponential(fall[0] * rate[0]), rescale[1] = exponential(fall[1] * rate[1]);
    return __any_sync(kAllLanes, fall[0] != 0 | fall[1] != 0);
  }

  template <int Early, int Count, class F> FG_INLINE void exponentiate(Real (&scores)[Count], const Real (&shift)[2], F midway) {
    Real sum[2];  // summing the tile apart keeps the rounding error from growing with each key
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      scores[i] = exponential(fma(scores[i], rate[half_of(i)], shift[half_of(i)]));
      sum[half_of(i)] = i < 4 && i % 2 == 0 ? scores[i] : sum[half_of(i)] + scores[i];
      if (i + 1 == Early) {
        // Never taken. It ends the basic block here, without which ptxas moves
        // midway above these exponentials and their additions below it.
        if (__any_sync(kAllLanes, __float_as_int(sum[0] + sum[1]) == __float_as_int(-1))) __trap();
        midway();
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) row_sum[half] = kIsFP8 ? fma(row_sum[half], rescale[half], sum[half]) : row_sum[half] + sum[half];
  }

 public:
  Real rescale[2];  // see step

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
    row_max[0] = row_max[1] = -infinity<Real>();
    row_sum[0] = row_sum[1] = 0;
    far = false;
  }

  // step replaces Q·Kᵀ for the keys from `key` on by their weights. If it returns true,
  // as it then does in the whole warp, the output so far must be multiplied by rescale
  // before these weights add to it. first hints that no tile came before, and midway
  // is called after Early exponentials.
  template <int Early, Masking kMasking = Masking::kOn, int N, class F>
  FG_INLINE bool step(Real (&scores)[N / 2], const Modifiers<P, N>& modifiers, const Mask<P>& mask, int key, bool first, F midway) {
    adjust(scores, modifiers, mask.rows, key);
    if constexpr (kMasking == Masking::kOn) mask.apply(scores, key);
    Real shift[2];
    bool rescales;
    if constexpr (kIsFP8) {
      rescales = update_row_max_fp8(shift, scores);
    } else {
      rescales = update_row_max(scores, first);
      fold(shift, scores);
    }
    if constexpr (Early == 0) midway();
    exponentiate<Early>(scores, shift, midway);
    if constexpr (P::kDropout) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) scores[i] = modifiers.kept[half_of(i)] >> (i / 4 * 2 + i % 2) & 1 ? scores[i] : 0;
    }
    return rescales;
  }

  // finish stores the LSE, and gives the factor that normalizes each row's output.
  FG_INLINE void finish(Real (&normalizer)[2], Rows rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Real sum = row_sum[half], base = origin(half) * unit(half), factor = P::kDropout ? P::kKeptScale : 1;
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if constexpr (kMaxOffset != 0) sum /= kWeightScale, factor *= optional.descale_v.of(rows.batch, rows.head / P::kGroup) / kWeightScale;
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

template <class P, class Real, int Count> FG_INLINE void clear_masked_rows(Real (&acc_o)[Count], const Real (&normalizer)[2]) {
  if constexpr (kClearsMaskedRows<P>) {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc_o[i] = normalizer[half_of(i)] == 0 ? 0 : acc_o[i];
  }
}
