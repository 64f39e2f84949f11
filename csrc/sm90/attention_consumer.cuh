// The main loop of the Hopper forward kernel. Each consumer warpgroup repeats one step:
// it issues the QK GEMM of a tile and the PV GEMM of the tile before, then takes the
// softmax while the tensor cores serve it and the other warpgroups. Steps run on from one
// item to the next, so the tensor cores do not drain between items, however few tiles those have.
//
// FP8 tensor cores keep 14 bits of a sum, so they accumulate only T::kPromoteTiles tiles
// of the output, in registers of their own, before those are added into float32.
// Where there is no room for these, T::kSliced is set: the PV GEMM then comes before
// the next QK GEMM, and borrows the scores' registers for a slice of columns at a time.
#pragma once
#include "common/attention_softmax.cuh"
#include "sm90/attention_epilogue.cuh"
#include "sm90/attention_storage.cuh"

// PV says whether the PV GEMM of the tile before runs during a softmax.
enum class PV { kDone, kInFlight };

template <class P, class T> class Consumer {
  using Elem = typename P::Elem;
  using Shared = HopperShared<P, T>;
  using RowTile = typename Shared::RowTile;
  using KeyTile = typename Shared::KeyTile;
  using ValueTile = typename Shared::ValueTile;
  static constexpr int kStep = 32 / sizeof(Elem);  // the terms that one wgmma sums
  static constexpr int N = T::kKeys, kDepth = padded_to(P::kDim, kStep), kValueCols = Shared::kValueCols;
  static constexpr int kPitch = Shared::kPitch;
  static constexpr bool kIsFP8 = kFP8<Elem>, kPromotes = T::kPromoteTiles > 0;

  Shared& shared;
  const Optional<P>& optional;
  const u32 index, warp;  // of the warpgroup among consumers, and of the warp in it
  Schedule<P, T> schedule;
  Cursor<T::kStages> key_at, value_at;
  Cursor<1> query_at;

  typename Schedule<P, T>::Item item;
  int key, next_key;  // of the tile being scored and of the one after, before skew
  Mask<P> mask;
  Softmax<P> softmax;
  u32 queries[kDepth / kStep][4], weights[N / kStep][4];
  // The first GEMM overwrites these. Unless they start defined, ptxas 12 serializes every wgmma.
  f32 scores[N / 2] = {}, acc_o[kValueCols / 2] = {};
  // Under promotion the output so far is acc_o·deferred_rescale + acc_partial, which holds partial_tiles tiles.
  f32 acc_partial[kValueCols / 2] = {}, deferred_rescale[2] = {1, 1};
  int partial_tiles = 0;

 public:
  FG_INLINE Consumer(Shared& shared, const Optional<P>& optional)
      : shared(shared), optional(optional), index(warpgroup_id() - 1), warp(warp_id() % 4), softmax(optional) {}

  FG_INLINE void run(const Output<P>& output) {
    if (index == T::kConsumers - 1) pass_ping_pong();
    if constexpr (kPromotes) clear_output();
    await_queries();
    await_keys(key_at);
    await_ping_pong();
    issue_qk();
    pass_ping_pong();
    start_item();
    softmax_step<PV::kDone>(/*first=*/true);
    if constexpr (T::kSliced) {
      run_sliced(output);
    } else {
      run_overlapped(output);
    }
    if (T::kStagedOutput && elect_one()) wait_stores_read<0>();
  }

 private:
  FG_INLINE void run_overlapped(const Output<P>& output) {
    f32 normalizer[2];
    bool begun = false;  // acc_o holds earlier tiles of the weights' item
    while (!at_last_tile() || !schedule.done()) {
      if (next_is_unmasked()) {
        constexpr bool kAhead = T::kStages > 2;  // with fewer, the next keys are only now being loaded
        if constexpr (kAhead) await_keys(key_at);
        do {
          if constexpr (!kAhead) await_keys(key_at);
          issue_qk_and_pv(begun);
          key = next_key, begun = true;
          Cursor<T::kStages> ahead = key_at;
          ahead.advance();
          if constexpr (kAhead) await_keys(ahead);  // costs nothing here, while the scores are multiplied
          const bool rescales = softmax_step<PV::kInFlight, Masking::kOff>(/*first=*/false);
          rescale_output(rescales);
        } while (next_is_unmasked());
      }
      const bool crossing = at_last_tile();  // the scores are the next item's first
      if (crossing) await_queries();
      await_keys(key_at);
      issue_qk_and_pv(begun);

      const Rows before = mask.rows;
      if (crossing) {
        softmax.finish(normalizer, before);
        start_item();
      } else {
        key = next_key;
      }
      const bool rescales = softmax_step<PV::kInFlight>(/*first=*/crossing);
      if (crossing) {
        if constexpr (T::kPromoteTiles > 1) promote();
        store(output, before, normalizer);
      } else {
        rescale_output(rescales);
      }
      begun = !crossing;
    }

    issue_pv(begun);
    softmax.finish(normalizer, mask.rows);
    await_pv();
    if constexpr (T::kPromoteTiles > 1) promote();
    store(output, mask.rows, normalizer);
  }

  FG_INLINE void run_sliced(const Output<P>& output) {
    f32 normalizer[2];
    for (;;) {
      while (next_is_unmasked()) {
        pv_in_slices();
        await_keys(key_at);
        issue_qk();
        key = next_key;
        softmax_step<PV::kDone, Masking::kOff>(/*first=*/false);
        defer_rescale();
      }
      const bool crossing = at_last_tile();
      pv_in_slices();
      if (crossing && schedule.done()) break;
      if (crossing) await_queries();
      await_keys(key_at);
      issue_qk();
      if (crossing) {
        softmax.finish(normalizer, mask.rows);
        store(output, mask.rows, normalizer);
        start_item();
      } else {
        key = next_key;
      }
      softmax_step<PV::kDone>(/*first=*/crossing);
      defer_rescale();
    }
    softmax.finish(normalizer, mask.rows);
    store(output, mask.rows, normalizer);
  }

  FG_INLINE int skew() const { return T::kSkewed ? schedule.query_of(index) : 0; }
  FG_INLINE bool at_last_tile() const { return next_key >= item.keys.end; }

  // In FP8 a step lasts as long as one warp's chain of instructions, so there is a
  // loop with no tests for tiles that the whole warpgroup sees, other than an item's last.
  FG_INLINE bool next_is_unmasked() const {
    if constexpr (!kIsFP8 || P::kSequences || P::kSkipsTiles) return false;
    const int query = schedule.first_query(item, index);
    return next_key >= query + kConsumerRows - 1 + P::kLo && next_key + N < min(query + P::kHi + 2, item.keys.end);
  }

  FG_INLINE RowTile query_tile() const { return {shared_address(shared.rows[index])}; }

  FG_INLINE void start_item() {
    item = schedule.next(optional);
    key = item.first_tile(optional);
    mask.locate(optional, {item.batch, item.head + schedule.head_of(index), schedule.first_query(item, index) + 16 * int(warp)});
    softmax.restart(mask.rows);
  }

  // Warpgroups issue their GEMMs in ping-pong order, so that one's softmax falls
  // under another's GEMMs instead of all competing for the same unit.
  FG_INLINE void await_ping_pong() {
    if constexpr (T::kConsumers > 1) named_sync(1 + index, 2 * kWarpgroupThreads);
  }

  FG_INLINE void pass_ping_pong() {
    if constexpr (T::kConsumers > 1) named_arrive(index == T::kConsumers - 1 ? 1 : 2 + index, 2 * kWarpgroupThreads);
  }

  // Every consumer warp releases each stage.
  template <int Stages> FG_INLINE void release(Ring<Stages>& ring, Cursor<Stages>& at) {
    if (lane_id() == 0) ring.release(at);
    at.advance();
  }

  FG_INLINE void await_queries() {
    shared.query_ring[index].wait_full(query_at);
    if constexpr (T::kQueriesInRegisters) {
#pragma unroll
      for (int k = 0; k < kDepth; k += kStep) load_matrices(queries[k / kStep], query_tile().fragment(16 * warp, k * kPitch));
      fence_async_shared();
      __syncwarp();
      release(shared.query_ring[index], query_at);
    }
  }

  FG_INLINE void await_keys(Cursor<T::kStages> at) { shared.key_ring.wait_full(at); }

  // In FP8 the PV GEMM must follow at once, since the softmax waits for it before its exponentials.
  FG_INLINE void issue_qk_and_pv(bool begun) {
    await_ping_pong();
    issue_qk();
    if constexpr (!kIsFP8) pass_ping_pong();
    issue_pv(begun);
    if constexpr (kIsFP8) pass_ping_pong();
  }

  FG_INLINE void issue_qk() {
    const KeyTile tile{shared_address(shared.keys[key_at.stage])};
    if constexpr (T::kQueriesInRegisters) pin(queries);
    wgmma_begin(scores);
#pragma unroll
    for (int k = 0; k < kDepth; k += kStep) {
      if constexpr (T::kQueriesInRegisters) {
        wgmma<Elem>(scores, queries[k / kStep], tile.k_major(skew(), k * kPitch), k > 0);
      } else {
        wgmma<Elem>(scores, query_tile().k_major(0, k * kPitch), tile.k_major(skew(), k * kPitch), k > 0);
      }
    }
    wgmma_commit();
  }

  // gemm_pv issues the GEMM of the weights and the values from column `col` on.
  template <int Count> FG_INLINE void gemm_pv(f32 (&into)[Count], int col, bool accumulate) {
    const ValueTile tile{shared_address(shared.values[value_at.stage])};
    wgmma_begin(into, weights);
#pragma unroll
    for (int k = 0; k < N; k += kStep) {
      if constexpr (Shared::kTransposed) {
        wgmma<Elem>(into, weights[k / kStep], tile.k_major(col, k * kPitch), accumulate || k > 0);
      } else {
        wgmma<Elem>(into, weights[k / kStep], tile.mn_major(skew() + k, col), accumulate || k > 0);
      }
    }
    wgmma_commit();
  }

  FG_INLINE void issue_pv(bool begun) {
    shared.value_ring.wait_full(value_at);
    gemm_pv(kPromotes ? acc_partial : acc_o, 0, kPromotes ? partial_tiles > 0 : begun);
  }

  FG_INLINE void clear_output() {
#pragma unroll
    for (int i = 0; i < kValueCols / 2; ++i) acc_o[i] = 0;
    deferred_rescale[0] = deferred_rescale[1] = 1;
  }

  // defer_rescale puts off the rescaling of acc_o until the next promotion, where it is free.
  FG_INLINE void defer_rescale() { deferred_rescale[0] = softmax.rescale[0], deferred_rescale[1] = softmax.rescale[1]; }

  template <int Count> FG_INLINE void promote(const f32 (&from)[Count], int col) {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc_o[col / 2 + i] = fma(acc_o[col / 2 + i], deferred_rescale[half_of(i)], from[i]);
  }

  FG_INLINE void promote() { promote(acc_partial, 0), partial_tiles = 0; }

  // rescale_output readies the output so far for the next weights of its item.
  FG_INLINE void rescale_output(bool rescales) {
    // Only one warp may have moved its row max, but all four must agree on whether a GEMM accumulates.
    if constexpr (T::kPromoteTiles > 1) {
      if (++partial_tiles == T::kPromoteTiles) promote();
    }
    if (kPromotes && partial_tiles == 0) {
      defer_rescale();
    } else if (rescales) {
      scale_rows(kPromotes ? acc_partial : acc_o, softmax.rescale);
      if constexpr (kPromotes) deferred_rescale[0] *= softmax.rescale[0], deferred_rescale[1] *= softmax.rescale[1];
    }
  }

  // pv_in_slices adds a tile to the output, N columns at a time. There is no ping-pong
  // here, so that each warpgroup can fill the gaps between the other's GEMMs.
  FG_INLINE void pv_in_slices() {
    shared.value_ring.wait_full(value_at);
#pragma unroll
    for (int col = 0; col < kValueCols; col += N) {
      gemm_pv(scores, col, /*accumulate=*/false);
      wgmma_wait<0>(scores);
      if (col + N == kValueCols) release(shared.value_ring, value_at);
      promote(scores, col);
    }
  }

  // softmax_step turns the scores into the next weights, and reports whether the output
  // needs rescaling. A PV GEMM in flight is awaited partway, so that rounding the new
  // weights can overlap the remaining exponentials.
  template <PV kPV, Masking kMasking = Masking::kOn> FG_INLINE bool softmax_step(bool first) {
    constexpr bool kInFlight = kPV == PV::kInFlight;
    const Modifiers<P, N> modifiers(optional, mask.rows, key + skew(), item.biased(optional, mask.rows.head, key));
    next_key = item.from(optional, key + N);
    wgmma_wait<kInFlight>(scores);
    release(shared.key_ring, key_at);
    if (!T::kQueriesInRegisters && kMasking == Masking::kOn && at_last_tile()) release(shared.query_ring[index], query_at);
    const bool rescales = softmax.template step<kInFlight ? T::kEarlyScores : 0, kMasking>(scores, modifiers, mask, key + skew(), first, [&] {
      if constexpr (kInFlight) await_pv();
    });
#pragma unroll
    for (int i = 0; i < 4 * N / kStep; ++i) {
      if constexpr (kIsFP8) {
        const f32* four = scores + i / 2 * 8 + i % 2 * 2;
        weights[i / 4][i % 4] = narrow4<Elem>(four[0], four[1], four[4], four[5]);
      } else if constexpr (kSame<Elem, f32>) {
        asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(weights[i / 4][i % 4]) : "f"(scores[i / 4 * 4 + i % 2 * 2 + i % 4 / 2]));
      } else {
        weights[i / 4][i % 4] = pack2<Elem>(scores[2 * i], scores[2 * i + 1]);
      }
    }
    pin(weights);
    return rescales;
  }

  FG_INLINE void await_pv() {
    wgmma_wait<0>(kPromotes ? acc_partial : acc_o);
    release(shared.value_ring, value_at);
    if constexpr (T::kPromoteTiles == 1) promote();
  }

  FG_INLINE void store(const Output<P>& output, Rows to, const f32 (&normalizer)[2]) {
    clear_masked_rows<P>(acc_o, normalizer);
    const OutputTile<P, kValueCols> tile{acc_o, normalizer, to};
    if constexpr (T::kStagedOutput) {
      tile.store_staged(output.map, {query_tile().panel(Shared::kPanels) + 16 * warp * kPanelRowBytes});
    } else if constexpr (kSame<typename P::Result, f32>) {
      tile.store_wide(output.base);
    } else {
      tile.store_direct(output.base);
    }
    if constexpr (kPromotes) {
      __syncwarp();  // without which ptxas takes the whole loop to be divergent
      clear_output();
    }
  }
};
