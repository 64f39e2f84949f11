// The warpgroups of the Hopper backward that own keys. Each holds dK and dV of 64
// keys in registers, and works on transposed scores, a row for each key, so that
// P and dS come out as the register operands of the GEMMs that consume them:
//
//   P = exp(scale·K·Qᵀ + bias − LSE)     dV += P·dOut
//   dS = P ∘ (V·dOutᵀ − delta)           dK += dS·Q
//
// One accumulator serves both GEMMs of scores and one operand both results, which
// leaves registers for the warpgroup that computes dQ. Each of those is
// issued ahead of a GEMM into dK or dV, which runs while it is being worked on.
#pragma once
#include "sm90/attention_grad_epilogue.cuh"
#include "sm90/attention_grad_storage.cuh"

// Before says whether the step before left its last GEMM to this one.
enum class Before { kDrained, kDeferred };

enum class Gradient { kDK, kDV };

template <class C> struct KeyOwner {
  using Elem = typename C::Elem;
  static constexpr int kQueryTile = C::kQueryTile, kScores = kQueryTile / 2;
  // A GEMM cannot wait for the next step if that step's dOut needs the buffer
  // of this Q, or its random numbers or score function the operand's registers.
  static constexpr bool kDefers = !C::kSwapping && !C::kDropout && !C::kScore;
  // In tall tiles the fence after dS is stored falls under that GEMM too. Short ones would keep dQ waiting.
  static constexpr bool kLateDS = kDefers && C::kDK && kQueryTile > 64;
  // dV is stored during a job's last GEMM, into dK.
  static constexpr bool kStoresUnderGEMM = kDefers && C::kDK && C::kDV && C::kJobHeads == C::kGroup && Registers<C>::kNarrow;
  static constexpr bool kStartsFromBias = C::kBias && !C::kScore;
  // A score function's slopes wait in dS's place in shared memory until dS needs them.
  static constexpr bool kSlopes = C::kScore && C::kDK;

  GradStorage<C>& s;
  const GradArgs<C>& args;
  const u32 warp;  // of the kKeyWarps
  const float scale = score_scale<C>(args.optional.scale);

  Cursor<C::kKStages> k_at;
  Cursor<C::kVStages> v_at;
  Cursor<C::kQStages> q_at;
  Cursor<C::kDOutStages> dout_at;
  Cursor<C::kDSStages> ds_at;

  float dk[C::kDK ? C::kWidth / 2 : 1], dv[C::kDV ? C::kValueWidth / 2 : 1];
  float scores[kScores];
  u32 operand[kQueryTile / 16][4];
  u32 kept[kQueryTile / 64];
  Span unmasked;  // with sequences: the queries that see all of the warp's keys

  // Score i of a thread is this far from its first, in keys and in queries.
  static FG_INLINE constexpr int key_of(int i) { return 8 * half_of(i); }
  static FG_INLINE constexpr int query_of(int i) { return column_of(i); }

  FG_INLINE int first_key(const Job& job) const { return job.key_tile * kKeyTile + 16 * warp; }

  static FG_INLINE float4 four_stats(const float* stats, int i) { return reinterpret_cast<const float4*>(stats + 2 * i)[lane_id() % 4]; }
  static FG_INLINE float stat_of(float4 four, int i) { return i / 4 % 2 ? (i % 2 ? four.w : four.z) : (i % 2 ? four.y : four.x); }

  // Stats is one of a tile's RowStats. While GEMMs keep shared memory busy a load takes
  // long, so as many as the registers hold are read before the wait for the scores.
  struct Stats {
    static constexpr int kEarly = Registers<C>::kEarlyStats / 4;
    const float* all;
    float4 early[slots(kEarly)];

    FG_INLINE explicit Stats(const float* all) : all(all) {
#pragma unroll
      for (int j = 0; j < kEarly; ++j) early[j] = four_stats(all, 8 * j);
    }
    FG_INLINE float of_score(int i) const { return stat_of(i / 8 < kEarly ? early[i / 8] : four_stats(all, i / 8 * 8), i); }
  };

  FG_INLINE void draw_dropout(const Job& job, const QueryWalk<C>& walk) {
    const i64 row = row_number<C>(job.batch, job.head + walk.member, first_query<C>(walk.tile));
#pragma unroll
    for (int word = 0; word < kQueryTile / 64; ++word) kept[word] = kept_in_columns<C, 64>(*args.optional.random, row + 64 * word, first_key(job));
  }

  // unit is the scale that scores get. A bias is divided by it, so it stays clear of zero.
  FG_INLINE float unit() const { return kStartsFromBias && fabs(scale) < 0x1p-60f ? 0x1p-60f : scale; }

  // Place is where a thread's first score of a step lies.
  struct Place {
    int batch, head, query, key;

    FG_INLINE bool holds(int i) const { return key + key_of(i) < C::kKeys && u32(query + query_of(i)) < C::kQueries; }
    FG_INLINE float bias(const float* all, int i) const {
      const bool inside = C::Bias::kRow == 0 ? key + key_of(i) < C::kKeys : holds(i);
      return inside ? all[C::Bias::at(batch, head, query, key) + (query_of(i) * C::Bias::kRow + key_of(i) * C::Bias::kCol)] : 0.f;
    }
  };

  FG_INLINE Place place_of(const Job& job, const QueryWalk<C>& walk) const {
    return {job.batch, job.head + walk.member, first_query<C>(walk.tile) + first_column(), first_key(job) + int(lane_id() / 4)};
  }

  // ds_address is the lane's address for the matrices of operand[j]. Stepping by
  // the swizzle's own XOR keeps one address in a register, not four.
  FG_INLINE u32 ds_address(int j) const {
    return (s.ds(ds_at.stage).fragment(16 * warp, 0) ^ j % 4 * 32) + j / 4 * SwizzledTile<kKeyTile>::kPanelBytes;
  }

  // start_from_bias loads the bias into the accumulator, as no other registers are free.
  FG_INLINE void start_from_bias(const Place& place) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = __fdividef(1, unit()) * place.bias(args.optional.bias, i);
  }

  template <int Width> FG_INLINE void gemm_scores(SwizzledTile<kKeyTile> keys, SwizzledTile<kQueryTile> queries, bool add = false) {
#pragma unroll
    for (int k = 0; k < Width; k += 16) wgmma<Elem>(scores, keys.k_major(warp / 4 * 64, k), queries.k_major(0, k), add || k > 0);
    wgmma_commit();
  }

  // accumulate multiplies at most 128 columns at once: the assembler wants one
  // instruction to fit the registers that a thread starts with.
  template <int N> FG_INLINE void accumulate(float (&acc)[N], SwizzledTile<kQueryTile> queries) {
    constexpr int kFirst = N > 64 ? 64 : N;
#pragma unroll
    for (int k = 0; k < kQueryTile; k += 16) {
      wgmma<Elem>(reinterpret_cast<float(&)[kFirst]>(acc), operand[k / 16], queries.mn_major(k, 0));
      if constexpr (N > kFirst) wgmma<Elem>(reinterpret_cast<float(&)[N - kFirst]>(acc[kFirst]), operand[k / 16], queries.mn_major(k, 2 * kFirst));
    }
    wgmma_commit();
  }

  FG_INLINE void round_scores() {
#pragma unroll
    for (int i = 0; i < kScores; i += 2) operand[i / 8][i / 2 % 4] = pack2<Elem>(scores[i], scores[i + 1]);
  }

  // always is a condition that the assembler cannot see through. A result written
  // under it has to take the register of the value that it replaces. Left free,
  // the assembler computes early, into a second set of registers that does not fit.
  FG_INLINE u32 always() const { return args.next_job != nullptr; }

  // replace_operand is round_scores for an operand that a GEMM has just read.
  FG_INLINE void replace_operand() {
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
#define FG_ROUND_IF(type)                                                                   \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cvt.rn." type "x2.f32 %0, %2, %1; }" \
               : "+r"(operand[i / 8][i / 2 % 4]) : "f"(scores[i]), "f"(scores[i + 1]), "r"(always()))
      if constexpr (kSame<Elem, bf16>) FG_ROUND_IF("bf16");
      else FG_ROUND_IF("f16");
#undef FG_ROUND_IF
    }
  }

  // apply_function passes the scores through the score function, adds the bias,
  // and leaves them in base 2.
  FG_INLINE void apply_function(const Place& place) {
    if constexpr (kSlopes) s.ds_ring.wait_empty(ds_at);
#pragma unroll
    for (int j = 0; j < kQueryTile / 16; ++j) {
      float slopes[8];
#pragma unroll
      for (int i = 8 * j; i < 8 * j + 8; ++i) {
        const i64 row = row_number<C>(place.batch, place.head, min(max(place.query + query_of(i), 0), C::kQueries - 1));
        const auto [value, slope] = args.optional.score(scale * scores[i], row, place.key + key_of(i));
        scores[i] = kLog2E * (C::kBias ? value + place.bias(args.optional.bias, i) : value), slopes[i % 8] = slope;
      }
      if constexpr (kSlopes) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = pack2<Elem>(slopes[2 * i], slopes[2 * i + 1]);
        store_matrices(ds_address(j), pairs);
      }
      __syncwarp();  // bounds the loads in flight, and so their registers
    }
  }

  // exponentiate turns scores into weights. One that dropout drops gets a minus sign.
  FG_INLINE void exponentiate(const Job& job, const QueryWalk<C>& walk, const Stats& minus_lses) {
    if constexpr (C::kScore) apply_function(place_of(job, walk));
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const float minus_lse = minus_lses.of_score(i);
      if constexpr (C::kScore) scores[i] = minus_lse == -infinity<float>() ? 0 : exponential(scores[i] + minus_lse);
      else scores[i] = exponential(scores[i] * (unit() * kLog2E) + minus_lse);
    }
    if constexpr (C::kSequences) mask_by_sequence(job, walk);
    else mask_by_band(job, walk);
    if constexpr (C::kDropout) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] = __uint_as_float(__float_as_uint(scores[i]) | ~kept[i / 32] << (31 - i % 32) & 1u << 31);
    }
  }

  FG_INLINE void mask_by_sequence(const Job& job, const QueryWalk<C>& walk) {
    if (first_query<C>(walk.tile) >= unmasked.first && first_query<C>(walk.tile + 1) <= unmasked.end) return;
    const Place place = place_of(job, walk);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Span seeing = args.map.queries_of(job.batch, place.key + 8 * half);
      const int first = seeing.first - place.query, end = seeing.end - place.query;
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] = half_of(i) == half && (query_of(i) < first || query_of(i) >= end) ? 0 : scores[i];
    }
  }

  // mask_by_band hides padding keys too. A padding query's weights vanish through its LSE.
  FG_INLINE void mask_by_band(const Job& job, const QueryWalk<C>& walk) {
    const int warp_key = first_key(job), tile_query = first_query<C>(walk.tile);
    const int key = place_of(job, walk).key, query = place_of(job, walk).query;
    const bool ragged = C::kKeys % kKeyTile != 0 && warp_key + 16 > C::kKeys;
    if (warp_key + 15 - tile_query > C::kHi || ragged) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int earliest = ragged && key + 8 * half >= C::kKeys ? kQueryTile : key + 8 * half - C::kHi - query;
#pragma unroll
        for (int i = 0; i < kScores; ++i) scores[i] = half_of(i) == half && query_of(i) < earliest ? 0 : scores[i];
      }
    }
    if (C::kLo > 1 - C::kQueries && warp_key - (tile_query + kQueryTile - 1) < C::kLo) {
      const int latest = key - C::kLo - query;
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] = query_of(i) - key_of(i) > latest ? 0 : scores[i];
    }
  }

  // differentiate turns the gradient of the weights into that of the scores.
  FG_INLINE void differentiate(const Place& place, const Stats& deltas) {
    u32 slopes[4];
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const float2 pair = unpack2<Elem>(operand[i / 8][i / 2 % 4]);
      const float weight = i % 2 ? pair.y : pair.x, delta = deltas.of_score(i);
      const float factor = !C::kDropout ? scores[i] - delta : weight > 0 ? C::kKeptScale * scores[i] - delta : delta;
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p mul.f32 %0, %1, %2; }" : "+f"(scores[i]) : "f"(weight), "f"(factor), "r"(always()));
      if (C::kDBias && place.holds(i)) {
        args.dbias[row_number<C>(place.batch, place.head, place.query) * C::kKeys + place.key + (i64(query_of(i)) * C::kKeys + key_of(i))] =
            C::kSequences && weight == 0 ? 0 : scores[i];
      }
      if constexpr (kSlopes) {
        if (i % 8 == 0) load_matrices(slopes, ds_address(i / 8));
        const float2 two = unpack2<Elem>(slopes[i / 2 % 4]);
        if (weight != 0) scores[i] *= i % 2 ? two.y : two.x;  // a hidden score's slope may be anything
      }
    }
  }

  // drop_weights zeroes the operand's negative elements.
  FG_INLINE void drop_weights() {
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      u32& pair = operand[i / 8][i / 2 % 4];
      if constexpr (kSame<Elem, bf16>) asm volatile("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
      else asm volatile("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
    }
  }

  // share_ds rounds dS, and hands it to the warpgroup that computes dQ.
  FG_INLINE void share_ds() {
    replace_operand();
#pragma unroll
    for (int j = 0; j < kQueryTile / 16; ++j) store_matrices(ds_address(j), operand[j]);
    if constexpr (!kLateDS) publish_ds();
  }

  FG_INLINE void publish_ds() {
    fence_async_shared();
    __syncwarp();
    if (elect_one()) s.ds_ring.full[ds_at.stage].arrive();
    ds_at.advance();
  }

  // A step leaves its last GEMM, into dK or in a pass without dK into dV,
  // for the next step to start. These three functions see it through.
  FG_INLINE void await_deferred() {
    if constexpr (!C::kDK) s.dout_ring.wait_full(dout_at);
  }
  FG_INLINE void start_deferred() {
    if constexpr (C::kDK) accumulate(dk, s.q[q_at.stage]);
    else accumulate(dv, s.dout(dout_at.stage));
  }
  FG_INLINE void finish_deferred() {
    if constexpr (C::kDK) wgmma_wait<0>(dk, scores), release_by_lanes(s.q_ring, q_at);
    else wgmma_wait<0>(dv, scores), release_stage(s.dout_ring, dout_at);
  }

  template <class F> FG_INLINE void drain(F meanwhile) {
    await_deferred();
    wgmma_begin(operand);
    start_deferred();
    if constexpr (kLateDS) publish_ds();
    meanwhile();
    finish_deferred();
  }

  // step works on one query tile.
  template <Before kBefore> FG_INLINE void step(const Job& job, const QueryWalk<C>& walk) {
    constexpr bool kDeferred = kBefore == Before::kDeferred;
    const bool biased = kStartsFromBias && walk.biased();
    if (biased) start_from_bias(place_of(job, walk));
    if constexpr (kStartsFromBias) pin(scores);
    Cursor<C::kQStages> at = q_at;
    if constexpr (kDeferred && C::kDK) at.advance();
    s.q_ring.wait_full(at);
    if constexpr (kDeferred) await_deferred(), pin(operand);
    wgmma_begin();
    gemm_scores<C::kWidth>(s.k[k_at.stage], s.q[at.stage], biased);
    if constexpr (kDeferred) start_deferred();
    if constexpr (C::kDropout) draw_dropout(job, walk);
    const Stats minus_lses(s.stats[at.stage].minus_lse);
    if constexpr (kDeferred && kLateDS) publish_ds();
    wgmma_wait<kDeferred>(scores);
    exponentiate(job, walk, minus_lses);
    if constexpr (!C::kDK) fence_async_shared(), release_by_lanes(s.q_ring, q_at);  // the stats were just read
    if constexpr (kDeferred) pin(scores), finish_deferred();
    if constexpr (C::kDK) {
      continue_to_ds(job, walk, s.stats[at.stage]);
    } else {
      round_scores();
      if constexpr (C::kDropout) drop_weights();
    }
  }

  FG_INLINE void continue_to_ds(const Job& job, const QueryWalk<C>& walk, const RowStats<C>& stats) {
    const Place place = place_of(job, walk);
    // Under dropout dS needs the weights as they are, before dV may drop some.
    constexpr bool kEarlyDV = C::kDV && !C::kDropout;
    s.v_ring.wait_full(v_at);
    s.dout_ring.wait_full(dout_at);
    round_scores();
    wgmma_begin(operand);
    gemm_scores<C::kValueWidth>(s.v(v_at.stage), s.dout(dout_at.stage));
    if constexpr (kEarlyDV) accumulate(dv, s.dout(dout_at.stage));
    const Stats deltas(stats.delta);
    wgmma_wait<kEarlyDV>(scores);
    if constexpr (!C::kDV) release_stage(s.dout_ring, dout_at);
    differentiate(place, deltas);
    if constexpr (C::kSequences) mask_by_sequence(job, walk);  // a zero weight may have met another sequence's NaN
    pin(scores);
    s.ds_ring.wait_empty(ds_at);  // a loop, which keeps the arithmetic ahead of the wait for dV
    if constexpr (C::kDV) {
      if constexpr (!kEarlyDV) drop_weights(), wgmma_begin(operand), accumulate(dv, s.dout(dout_at.stage));
      pin(scores);
      wgmma_wait<0>(dv, scores);
      release_stage(s.dout_ring, dout_at);
    }
    share_ds();
  }

  // write_out stores a gradient, after summing it over the jobs that share the KV head.
  template <class Layout, int Cols, Gradient kWhich, int N> FG_INLINE void write_out(const Job& job, Elem* out, float (&acc)[N], float factor) {
    constexpr bool kIsDV = kWhich == Gradient::kDV;
    const int kv_head = u32(job.head) / C::kGroup;
    if constexpr (C::kJobHeads < C::kGroup) {
      const u32 slot = ((job.batch * C::kKVHeads + kv_head) * C::kKeyTiles + job.key_tile) * kKeyWarps + warp;
      float* accum = args.dkv_accum + u64(slot) * 16 * (C::kWidth + C::kValueWidth) + (kIsDV ? 16 * C::kWidth : 0);
      u32* const counts = args.dkv_tickets + 2 * slot + kIsDV;
      const Ticket ticket = take_ticket<C::kDeterministic>(counts, u32(job.head) % C::kGroup / C::kJobHeads, C::kGroup / C::kJobHeads);
      if (!ticket.last) return deposit(ticket, accum, acc), release_ticket(counts);
      collect<Collect::kAdd>(accum, acc);
    }
    store_rows<C, Layout, C::kKeys, Cols>(out + Layout::at(job.batch, kv_head, 0), first_key(job), 0, acc, factor,
                                          [&](int key) { return args.map.queries_of(job.batch, key); });
  }

  FG_INLINE void run(const Job& job) {
    const auto write_dv = [&] { write_out<typename C::DV, C::kValueDim, Gradient::kDV>(job, args.dv, dv, C::kDropout ? C::kKeptScale : 1.f); };
#pragma unroll
    for (float& x : dk) x = 0;
#pragma unroll
    for (float& x : dv) x = 0;
    if (QueryWalk<C> walk(job, args.map); !walk.done()) {
      if constexpr (C::kDK) pin(dk);
      if constexpr (C::kDV) pin(dv);
      if constexpr (C::kSequences) {
        const Span seeing = args.map.queries_of(job.batch, first_key(job) + lane_id() % 16);
        unmasked = {__reduce_max_sync(kAllLanes, seeing.first), __reduce_min_sync(kAllLanes, seeing.end)};
      }
      s.k_ring.wait_full(k_at);
      if constexpr (!kDefers) {
        for (; !walk.done(); walk.advance()) step<Before::kDrained>(job, walk), drain([] {});
      } else {
        step<Before::kDrained>(job, walk);
        for (walk.advance(); !walk.done(); walk.advance()) step<Before::kDeferred>(job, walk);
      }
      release_stage(s.k_ring, k_at);
      if constexpr (C::kDK) release_stage(s.v_ring, v_at);
      if constexpr (kDefers) drain([&] { if constexpr (kStoresUnderGEMM) write_dv(); });
    } else if constexpr (kStoresUnderGEMM) {
      write_dv();
    }
    if constexpr (C::kDV && !kStoresUnderGEMM) write_dv();
    if constexpr (C::kDK) write_out<typename C::DK, C::kDim, Gradient::kDK>(job, args.dk, dk, scale);
  }
};
