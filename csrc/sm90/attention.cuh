// Flash attention for Hopper, in bf16, f16, TF32 or E4M3, with persistent blocks.
//
// Three threads of warpgroup 0 feed rings of queries, keys and values by TMA.
// Each other warpgroup repeats one step: it starts the scores of a tile and the
// output of the tile before, then takes the softmax while the tensor cores serve
// it and the other warpgroups. Steps run on from one item to the next, so the
// tensor cores do not drain between items, however few tiles those have.
//
// FP8 tensor cores keep 14 bits of a sum, so they sum only T::kPromoteTiles tiles
// of the output, in registers of their own, before those are added into float32.
// Where there is no room for these, T::kSliced is set: the output product then comes
// before the next scores, and borrows their registers for a slice of columns at a time.
#pragma once
#include "sm90/attention_rows.cuh"
#include "sm90/attention_schedule.cuh"
#include "common/attention_softmax.cuh"
#include "sm90/wgmma.cuh"

template <class P, class T> struct HopperShared {
  static constexpr int kSize = sizeof(typename P::Elem), kCols = kPanelRowBytes / kSize;  // in a panel of queries or keys
  static constexpr bool kTurned = kSize != 2;
  static constexpr int kPitch = kTurned ? kSize : 1;  // a tile's columns for each element
  static constexpr int kStageRows = T::kKeys + Schedule<P, T>::kSkew, kValueCols = padded_to(P::kValueDim, T::kSliced ? T::kKeys : 16);
  static constexpr int kPanels = tiles_of(P::kDim, kCols), kValuePanels = tiles_of(kValueCols, kPanelCols);
  using RowTile = Either<kTurned, ByteTile<kConsumerRows>, SwizzledTile<kConsumerRows>>;
  using KeyTile = Either<kTurned, ByteTile<kStageRows>, SwizzledTile<kStageRows>>;
  // FP8 and TF32 values come as turn_values leaves them: a row for each column, in panels of keys.
  static constexpr int kPanelKeys = (T::kKeys * kSize % 128 == 0 ? 128 : T::kKeys * kSize % 64 == 0 ? 64 : 32) / kSize;
  using ValueTile = Either<kTurned, ByteTile<kValuePanels * kPanelCols, kPanelKeys * kSize>, KeyTile>;

  u8 keys[T::kStages][kPanels * KeyTile::kPanelBytes];
  u8 values[T::kStages][(kTurned ? T::kKeys / kPanelKeys : kValuePanels) * ValueTile::kPanelBytes];
  // Each consumer's queries, and after them its output if that is staged.
  u8 rows[T::kConsumers][(kPanels + (T::kStagedOutput ? kValuePanels : 0)) * RowTile::kPanelBytes];
  Ring<T::kStages> key_ring, value_ring;
  Ring<1> query_ring[T::kConsumers];
};

template <class P, class T> FG_INLINE void load_queries(HopperShared<P, T>& shared, const TensorMap& map, const Optional<P>& optional) {
  using Shared = HopperShared<P, T>;
  Cursor<1> at;
  for (Schedule<P, T> schedule; !schedule.done(); at.advance()) {
    const auto item = schedule.next(optional);
#pragma unroll 1
    for (int consumer = 0; consumer < T::kConsumers; ++consumer) {
      const int query = item.query + schedule.query_of(consumer), head = item.head + schedule.head_of(consumer);
      const typename Shared::RowTile tile{shared_address(shared.rows[consumer])};
      if constexpr (!T::kQueriesInRegisters) {
        // The buffer comes free only one step before it is needed.
        for (int p = 0; p < Shared::kPanels; ++p) tma_prefetch(map, p * Shared::kCols, query, head, item.batch);
      }
      Barrier& full = shared.query_ring[consumer].acquire(at, Shared::kPanels * tile.kPanelBytes);
      for (int p = 0; p < Shared::kPanels; ++p) {
        tma_load<Eviction::kFirst>(tile.panel(p), map, full, p * Shared::kCols, query, head, item.batch);
      }
    }
  }
}

// load_tiles feeds keys or values. Padding in the keys does no harm, as hidden scores are replaced.
template <class P, class T, bool Values, int Bytes>
FG_INLINE void load_tiles(u8 (&stages)[T::kStages][Bytes], Ring<T::kStages>& ring, const TensorMap& map, const Optional<P>& optional) {
  using Shared = HopperShared<P, T>;
  using Tile = Either<Values, typename Shared::ValueTile, typename Shared::KeyTile>;
  Cursor<T::kStages> at;
  for (Schedule<P, T> schedule; !schedule.done();) {
    const auto item = schedule.next(optional);
    const int real = real_keys(optional, item.batch);
    int key = item.first_tile(optional);
#pragma unroll 1
    do {
      const Tile tile{shared_address(stages[at.stage])};
      Barrier& full = ring.acquire(at, Bytes);
#pragma unroll
      for (int p = 0; p < Bytes / Tile::kPanelBytes; ++p) {
        const int head = item.head / P::kGroup;
        if constexpr (!Values) {
          tma_load(tile.panel(p), map, full, p * Shared::kCols, key, head, item.batch);
        } else if constexpr (Shared::kTurned) {
          tma_load(tile.panel(p), map, full, key + p * Shared::kPanelKeys, 0, head, item.batch);
        } else {
          load_real_rows<P, P::kKeys>(tile.panel(p), map, full, {item.batch, head, key, real}, p * Shared::kCols);
        }
      }
      at.advance();
      key = item.from(optional, key + T::kKeys);
    } while (key < item.keys.end);
  }
}

// Output is where results go: through the map if they are staged, else to the pointer.
template <class P> struct Output {
  const TensorMap& map;
  typename P::Result* base;
};

template <class P, class T> class Consumer {
  using Elem = typename P::Elem;
  using Result = typename P::Result;
  using Shared = HopperShared<P, T>;
  using RowTile = typename Shared::RowTile;
  using KeyTile = typename Shared::KeyTile;
  using ValueTile = typename Shared::ValueTile;
  static constexpr int kStep = 32 / sizeof(Elem);  // the terms that one wgmma sums
  static constexpr int N = T::kKeys, kDepth = padded_to(P::kDim, kStep), kValueCols = Shared::kValueCols;
  static constexpr int kPitch = Shared::kPitch;
  static constexpr bool kBytes = kFP8<Elem>, kPromotes = T::kPromoteTiles > 0;

  Shared& shared;
  const Optional<P>& optional;
  const u32 index, warp;  // of the warpgroup among consumers, and of the warp in it
  Schedule<P, T> schedule;
  Cursor<T::kStages> key_at, value_at;
  Cursor<1> query_at;

  typename Schedule<P, T>::Item item;
  int key, next_key;  // of the tile being scored and of the one after, before skew
  Sight<P> sight;
  Softmax<P> softmax;
  u32 queries[kDepth / kStep][4], weights[N / kStep][4];
  // The first product overwrites these. Unless they start defined, ptxas 12 serializes every wgmma.
  f32 scores[N / 2] = {}, sums[kValueCols / 2] = {};
  // Under promotion the output so far is sums·owed + recent, where recent holds `held` tiles.
  f32 recent[kValueCols / 2] = {}, owed[2] = {1, 1};
  int held = 0;

 public:
  FG_INLINE Consumer(Shared& shared, const Optional<P>& optional)
      : shared(shared), optional(optional), index(warpgroup_id() - 1), warp(warp_id() % 4), softmax(optional) {}

  FG_INLINE void run(const Output<P>& output) {
    if (index == T::kConsumers - 1) pass_turn();
    if constexpr (kPromotes) clear_sums();
    await_queries();
    await_keys(key_at);
    await_turn();
    start_scores();
    pass_turn();
    start_item();
    weigh<false>(true);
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
    bool begun = false;  // sums holds earlier tiles of the weights' item
    while (!at_last_tile() || !schedule.done()) {
      if (next_is_clear()) {
        constexpr bool kAhead = T::kStages > 2;  // with fewer, the next keys are only now being loaded
        if constexpr (kAhead) await_keys(key_at);
        do {
          if constexpr (!kAhead) await_keys(key_at);
          start_both(begun);
          key = next_key, begun = true;
          Cursor<T::kStages> ahead = key_at;
          ahead.advance();
          if constexpr (kAhead) await_keys(ahead);  // costs nothing here, while the scores are multiplied
          carry(weigh<true, true>(false));
        } while (next_is_clear());
      }
      const bool crossing = at_last_tile();  // the scores are the next item's first
      if (crossing) await_queries();
      await_keys(key_at);
      start_both(begun);

      const Rows before = sight.rows;
      if (crossing) {
        softmax.finish(normalizer, before);
        start_item();
      } else {
        key = next_key;
      }
      const bool raised = weigh<true>(crossing);
      if (crossing) {
        if constexpr (T::kPromoteTiles > 1) promote();
        store(output, before, normalizer);
      } else {
        carry(raised);
      }
      begun = !crossing;
    }

    start_sums(begun);
    softmax.finish(normalizer, sight.rows);
    await_sums();
    if constexpr (T::kPromoteTiles > 1) promote();
    store(output, sight.rows, normalizer);
  }

  FG_INLINE void run_sliced(const Output<P>& output) {
    f32 normalizer[2];
    for (;;) {
      while (next_is_clear()) {
        sum_slices();
        await_keys(key_at);
        start_scores();
        key = next_key;
        weigh<false, true>(false);
        owe();
      }
      const bool crossing = at_last_tile();
      sum_slices();
      if (crossing && schedule.done()) break;
      if (crossing) await_queries();
      await_keys(key_at);
      start_scores();
      if (crossing) {
        softmax.finish(normalizer, sight.rows);
        store(output, sight.rows, normalizer);
        start_item();
      } else {
        key = next_key;
      }
      weigh<false>(crossing);
      owe();
    }
    softmax.finish(normalizer, sight.rows);
    store(output, sight.rows, normalizer);
  }

  FG_INLINE int skew() const { return T::kSkewed ? schedule.query_of(index) : 0; }
  FG_INLINE bool at_last_tile() const { return next_key >= item.keys.end; }

  // In FP8 a step lasts as long as one warp's chain of instructions, so there is a
  // loop with no tests for tiles that the whole warpgroup sees, other than an item's last.
  FG_INLINE bool next_is_clear() const {
    if constexpr (!kBytes || P::kSequences || P::kSkipsTiles) return false;
    const int query = item.query + schedule.query_of(index);
    return next_key >= query + kConsumerRows - 1 + P::kLo && next_key + N < min(query + P::kHi + 2, item.keys.end);
  }

  FG_INLINE RowTile query_tile() const { return {shared_address(shared.rows[index])}; }

  FG_INLINE void start_item() {
    item = schedule.next(optional);
    key = item.first_tile(optional);
    sight.look(optional, {item.batch, item.head + schedule.head_of(index), item.query + schedule.query_of(index) + 16 * int(warp)});
    softmax.restart(sight.rows);
  }

  // Warpgroups take turns to start their products, so that one's softmax falls
  // under another's products instead of all competing for the same unit.
  FG_INLINE void await_turn() {
    if constexpr (T::kConsumers > 1) named_sync(1 + index, 2 * kWarpgroupThreads);
  }

  FG_INLINE void pass_turn() {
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

  // In FP8 the sums must follow at once, since the softmax waits for them before its exponentials.
  FG_INLINE void start_both(bool begun) {
    await_turn();
    start_scores();
    if constexpr (!kBytes) pass_turn();
    start_sums(begun);
    if constexpr (kBytes) pass_turn();
  }

  FG_INLINE void start_scores() {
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

  // multiply starts the product of the weights and the values from column `col` on.
  template <int Count> FG_INLINE void multiply(f32 (&into)[Count], int col, bool add) {
    const ValueTile tile{shared_address(shared.values[value_at.stage])};
    wgmma_begin(into, weights);
#pragma unroll
    for (int k = 0; k < N; k += kStep) {
      if constexpr (Shared::kTurned) {
        wgmma<Elem>(into, weights[k / kStep], tile.k_major(col, k * kPitch), add || k > 0);
      } else {
        wgmma<Elem>(into, weights[k / kStep], tile.mn_major(skew() + k, col), add || k > 0);
      }
    }
    wgmma_commit();
  }

  FG_INLINE void start_sums(bool begun) {
    shared.value_ring.wait_full(value_at);
    multiply(kPromotes ? recent : sums, 0, kPromotes ? held > 0 : begun);
  }

  FG_INLINE void clear_sums() {
#pragma unroll
    for (int i = 0; i < kValueCols / 2; ++i) sums[i] = 0;
    owed[0] = owed[1] = 1;
  }

  // owe puts off the rescaling of the sums until the next promotion, where it is free.
  FG_INLINE void owe() { owed[0] = softmax.shrink[0], owed[1] = softmax.shrink[1]; }

  template <int Count> FG_INLINE void promote(const f32 (&from)[Count], int col) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[col / 2 + i] = fma(sums[col / 2 + i], owed[half_of(i)], from[i]);
  }

  FG_INLINE void promote() { promote(recent, 0), held = 0; }

  // carry readies the output so far for the next weights of its item.
  FG_INLINE void carry(bool raised) {
    // Only one warp may have raised its peaks, but all four must agree on whether a product adds.
    if constexpr (T::kPromoteTiles > 1) {
      if (++held == T::kPromoteTiles) promote();
    }
    if (kPromotes && held == 0) {
      owe();
    } else if (raised) {
      scale_rows(kPromotes ? recent : sums, softmax.shrink);
      if constexpr (kPromotes) owed[0] *= softmax.shrink[0], owed[1] *= softmax.shrink[1];
    }
  }

  // sum_slices adds a tile to the output, N columns at a time. Warpgroups take no
  // turns here, so that each can fill the gaps between the other's products.
  FG_INLINE void sum_slices() {
    shared.value_ring.wait_full(value_at);
#pragma unroll
    for (int col = 0; col < kValueCols; col += N) {
      multiply(scores, col, false);
      wgmma_wait<0>(scores);
      if (col + N == kValueCols) release(shared.value_ring, value_at);
      promote(scores, col);
    }
  }

  // weigh turns the scores into the next weights. If Summing, the last weights are
  // still being multiplied: that is awaited partway, so that rounding the new ones
  // can overlap the remaining exponentials.
  template <bool Summing, bool Clear = false> FG_INLINE bool weigh(bool first) {
    const Modifiers<P, N> modifiers(optional, sight.rows, key + skew());
    next_key = item.from(optional, key + N);
    wgmma_wait<Summing>(scores);
    release(shared.key_ring, key_at);
    if (!T::kQueriesInRegisters && !Clear && at_last_tile()) release(shared.query_ring[index], query_at);
    const bool raised = softmax.template weigh<Summing ? T::kEarlyScores : 0, Clear>(scores, modifiers, sight, key + skew(), first, [&] {
      if constexpr (Summing) await_sums();
    });
#pragma unroll
    for (int i = 0; i < 4 * N / kStep; ++i) {
      if constexpr (kBytes) {
        const f32* four = scores + i / 2 * 8 + i % 2 * 2;
        weights[i / 4][i % 4] = narrow4<Elem>(four[0], four[1], four[4], four[5]);
      } else if constexpr (kSame<Elem, f32>) {
        asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(weights[i / 4][i % 4]) : "f"(scores[i / 4 * 4 + i % 2 * 2 + i % 4 / 2]));
      } else {
        weights[i / 4][i % 4] = pack2<Elem>(scores[2 * i], scores[2 * i + 1]);
      }
    }
    pin(weights);
    return raised;
  }

  FG_INLINE void await_sums() {
    wgmma_wait<0>(kPromotes ? recent : sums);
    release(shared.value_ring, value_at);
    if constexpr (T::kPromoteTiles == 1) promote();
  }

  // rounded gives 16 columns of the output, arranged as an operand in registers.
  FG_INLINE void rounded(u32 (&pairs)[4], int col, const f32 (&normalizer)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack2<Result>(sums[col / 2 + 2 * i] * normalizer[i % 2], sums[col / 2 + 2 * i + 1] * normalizer[i % 2]);
    }
  }

  FG_INLINE void store(const Output<P>& output, Rows to, const f32 (&normalizer)[2]) {
    clear_blind_rows<P>(sums, normalizer);
    if constexpr (T::kStagedOutput) {
      store_staged(output.map, to, normalizer);
    } else if constexpr (kSame<Result, f32>) {
      store_wide(output.base, to, normalizer);
    } else {
      store_direct(output.base, to, normalizer);
    }
    if constexpr (kPromotes) {
      __syncwarp();  // without which ptxas takes the whole loop to be divergent
      clear_sums();
    }
  }

  // Each warp sends its own 16 rows, and so waits for no other.
  FG_INLINE void store_staged(const TensorMap& map, Rows to, const f32 (&normalizer)[2]) {
    const SwizzledTile<kConsumerRows> tile{query_tile().panel(Shared::kPanels) + 16 * warp * kPanelRowBytes};
    if (elect_one()) wait_stores_read<0>();
    __syncwarp();
#pragma unroll
    for (int col = 0; col < kValueCols; col += 16) {
      u32 pairs[4];
      rounded(pairs, col, normalizer);
      store_matrices(tile.fragment(0, col), pairs);
    }
    fence_async_shared();
    __syncwarp();
    if (elect_one()) {
#pragma unroll
      for (int p = 0; p < Shared::kValuePanels; ++p) tma_store(map, tile.panel(p), p * kPanelCols, to.query, to.head, to.batch);
      commit_stores();
    }
  }

  FG_INLINE void store_wide(f32* base, Rows to, const f32 (&normalizer)[2]) {
    f32* const upper = base + P::Out::at(to.batch, to.head, to.mine(0)) + first_column();
#pragma unroll
    for (int i = 0; i < kValueCols / 2; i += 2) {
      const int half = half_of(i);
      if (to.mine(half) < P::kQueries && first_column() + column_of(i) < P::kValueDim) {
        *reinterpret_cast<float2*>(upper + 8 * half * P::Out::kRow + column_of(i)) = {sums[i] * normalizer[half], sums[i + 1] * normalizer[half]};
      }
    }
  }

  // Neighbouring lanes swap pairs, so that each store fills whole 32-byte sectors.
  FG_INLINE void store_direct(Result* base, Rows to, const f32 (&normalizer)[2]) {
    const bool odd = lane_id() % 2;
    const int first = lane_id() % 4 / 2 * 4 + odd * 8;
    Result* const upper = base + P::Out::at(to.batch, to.head, to.mine(0)) + first;
#pragma unroll
    for (int col = 0; col < kValueCols; col += 16) {
      u32 pairs[4];
      rounded(pairs, col, normalizer);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 theirs = __shfl_xor_sync(kAllLanes, odd ? pairs[half] : pairs[2 + half], 1);
        if (to.mine(half) < P::kQueries && col + odd * 8 < P::kValueDim) {
          *reinterpret_cast<uint2*>(upper + 8 * half * P::Out::kRow + col) = odd ? uint2{theirs, pairs[2 + half]} : uint2{pairs[half], theirs};
        }
      }
    }
  }
};

template <class P, class T>
FG_INLINE void hopper_attention(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Output<P>& output,
                                const Optional<P>& optional) {
  static_assert(sizeof(HopperShared<P, T>) == T::kSharedBytes);
  auto& shared = shared_storage<HopperShared<P, T>>();
  if (threadIdx.x == 0) {
    prefetch_map(q), prefetch_map(k), prefetch_map(v), prefetch_map(output.map);
    shared.key_ring.init(4 * T::kConsumers);
    shared.value_ring.init(4 * T::kConsumers);
    for (auto& ring : shared.query_ring) ring.init(4);
  }
  publish_barriers();
  wait_for_prior_grid();
  allow_next_grid();

  if (warpgroup_id() == 0) {
    if constexpr (T::kConsumers > 1) release_registers<T::kProducerRegisters>();
    const u32 warp = warp_id();
    if (warp == 3 && blockIdx.x == 0) check_sequences(optional);
    if (elect_one()) {
      if (warp == 0) load_queries(shared, q, optional);
      if (warp == 1) load_tiles<P, T, false>(shared.keys, shared.key_ring, k, optional);
      if (warp == 2) load_tiles<P, T, true>(shared.values, shared.value_ring, v, optional);
    }
  } else {
    if constexpr (T::kConsumers > 1) claim_registers<T::kConsumerRegisters>();
    Consumer<P, T>(shared, optional).run(output);
  }
}
