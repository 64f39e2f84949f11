// Flash attention for Hopper, in bf16 or f16, with persistent blocks.
//
// Three threads of warpgroup 0 feed rings of queries, keys and values by TMA.
// Each other warpgroup repeats one step: it starts the scores of a tile and the
// output of the tile before, then takes the softmax while the tensor cores serve
// it and the other warpgroups. Steps run on from one item to the next, so the
// tensor cores do not drain between items, however few tiles those have.
#pragma once
#include "attention_schedule.cuh"
#include "attention_softmax.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

template <class P, class T> struct HopperShared {
  static constexpr int kPanels = tiles_of(P::kDim, kPanelCols), kValuePanels = tiles_of(P::kValueDim, kPanelCols);
  static constexpr int kStageRows = T::kKeys + Schedule<P, T>::kSkew;
  using RowTile = SwizzledTile<kConsumerRows>;
  using KeyTile = SwizzledTile<kStageRows>;

  u8 keys[T::kStages][kPanels * KeyTile::kPanelBytes];
  u8 values[T::kStages][kValuePanels * KeyTile::kPanelBytes];
  // Each consumer's queries, and after them its output if that is staged.
  u8 rows[T::kConsumers][(kPanels + (T::kStagedOutput ? kValuePanels : 0)) * RowTile::kPanelBytes];
  Ring<T::kStages> key_ring, value_ring;
  Ring<1> query_ring[T::kConsumers];
};

template <class P, class T> FG_INLINE void load_queries(HopperShared<P, T>& shared, const TensorMap& map) {
  using Shared = HopperShared<P, T>;
  Cursor<1> at;
  for (Schedule<P, T> schedule; !schedule.done(); at.advance()) {
    const Item item = schedule.next();
#pragma unroll 1
    for (int consumer = 0; consumer < T::kConsumers; ++consumer) {
      const u32 member = blockIdx.x % T::kCluster * T::kConsumers + consumer;
      const int query = item.query + schedule.query_of(member), head = item.head + schedule.head_of(member);
      const typename Shared::RowTile tile{shared_address(shared.rows[consumer])};
      if constexpr (!T::kQueriesInRegisters) {
        // The buffer comes free only one step before it is needed.
        for (int p = 0; p < Shared::kPanels; ++p) tma_prefetch(map, p * kPanelCols, query, head, item.batch);
      }
      Barrier& full = shared.query_ring[consumer].acquire(at, Shared::kPanels * tile.kPanelBytes);
      for (int p = 0; p < Shared::kPanels; ++p) {
        tma_load<Eviction::kFirst>(tile.panel(p), map, full, p * kPanelCols, query, head, item.batch);
      }
    }
  }
}

// load_tiles feeds keys or values. Each block of a cluster loads its share of a
// tile's rows into all of them.
template <class P, class T, int Bytes>
FG_INLINE void load_tiles(u8 (&stages)[T::kStages][Bytes], Ring<T::kStages>& ring, const TensorMap& map) {
  using Tile = typename HopperShared<P, T>::KeyTile;
  const int share = blockIdx.x % T::kCluster * (HopperShared<P, T>::kStageRows / T::kCluster);
  Cursor<T::kStages> at;
  for (Schedule<P, T> schedule; !schedule.done();) {
    const Item item = schedule.next();
#pragma unroll 1
    for (int t = 0; t < item.tiles; ++t, at.advance()) {
      const Tile tile{shared_address(stages[at.stage]) + share * kPanelRowBytes};
      const int key = item.key + t * T::kKeys + share, head = item.head / P::kGroup;
      Barrier& full = ring.acquire(at, Bytes);
#pragma unroll
      for (int p = 0; p < Bytes / Tile::kPanelBytes; ++p) {
        if constexpr (T::kCluster == 1) {
          tma_load(tile.panel(p), map, full, p * kPanelCols, key, head, item.batch);
        } else {
          tma_multicast(tile.panel(p), map, full, (1 << T::kCluster) - 1, p * kPanelCols, key, head, item.batch);
        }
      }
    }
  }
}

// Output is where results go: through the map if they are staged, else to the pointer.
template <class P> struct Output {
  const TensorMap& map;
  typename P::Elem* base;
};

template <class P, class T> class Consumer {
  using Elem = typename P::Elem;
  using Shared = HopperShared<P, T>;
  using RowTile = typename Shared::RowTile;
  using KeyTile = typename Shared::KeyTile;
  static constexpr int N = T::kKeys, kDepth = padded_to(P::kDim, 16), kValueCols = padded_to(P::kValueDim, 16);

  Shared& shared;
  const Optional<P>& optional;
  const u32 index, warp;  // of the warpgroup among consumers, and of the warp in it
  Schedule<P, T> schedule;
  Cursor<T::kStages> key_at, value_at;
  Cursor<1> query_at;

  Rows rows;
  int key, tiles_left;  // the tile being scored, and how many of the item follow it
  Softmax<P> softmax;
  u32 queries[kDepth / 16][4], weights[N / 16][4];
  f32 scores[N / 2], sums[kValueCols / 2];

 public:
  FG_INLINE Consumer(Shared& shared, const Optional<P>& optional)
      : shared(shared), optional(optional), index(warpgroup_id() - 1), warp(warp_id() % 4), softmax(optional) {}

  FG_INLINE void run(const Output<P>& output) {
    if (index == T::kConsumers - 1) pass_turn();
    start_item();
    await_queries();
    await_turn();
    start_scores();
    pass_turn();
    weigh<0>();
    round_weights();

    f32 normalizer[2];
    bool begun = false;  // sums holds earlier tiles of the weights' item
    while (tiles_left > 0 || !schedule.done()) {
      const bool crossing = tiles_left == 0;  // the scores are the next item's first
      if (crossing) await_queries();
      await_turn();
      start_scores();
      start_sums(begun);
      pass_turn();

      const Rows before = rows;
      if (crossing) {
        softmax.finish(normalizer, optional, rows);
        start_item();
      } else {
        key += N, --tiles_left;
      }
      const bool raised = weigh<1>();
      await_sums();
      if (crossing) {
        store(output, before, normalizer);
      } else if (raised) {
        scale_rows(sums, softmax.shrink);
      }
      round_weights();
      begun = !crossing;
    }

    start_sums(begun);
    softmax.finish(normalizer, optional, rows);
    await_sums();
    store(output, rows, normalizer);
    if (T::kStagedOutput && elect_one()) wait_stores_read<0>();
  }

 private:
  FG_INLINE u32 member() const { return blockIdx.x % T::kCluster * T::kConsumers + index; }
  FG_INLINE int skew() const { return T::kSkewed ? schedule.query_of(member()) : 0; }
  FG_INLINE RowTile query_tile() const { return {shared_address(shared.rows[index])}; }

  FG_INLINE void start_item() {
    const Item item = schedule.next();
    rows = {item.batch, item.head + schedule.head_of(member()), item.query + schedule.query_of(member()) + 16 * int(warp)};
    key = item.key + skew(), tiles_left = item.tiles - 1;
    softmax.restart();
  }

  // Warpgroups take turns to start their products, so that one's softmax falls
  // under another's products instead of all competing for the same unit.
  FG_INLINE void await_turn() {
    shared.key_ring.wait_full(key_at);
    if constexpr (T::kTakesTurns) named_sync(1 + index, 2 * kWarpgroupThreads);
  }

  FG_INLINE void pass_turn() {
    if constexpr (T::kTakesTurns) named_arrive(index == T::kConsumers - 1 ? 1 : 2 + index, 2 * kWarpgroupThreads);
  }

  // Every warp of the team releases each stage, in every block.
  FG_INLINE void release(Ring<T::kStages>& ring, Cursor<T::kStages>& at) {
    if constexpr (T::kCluster == 1) {
      if (lane_id() == 0) ring.release(at);
    } else {
      if (lane_id() < T::kCluster) ring.release_in(at, lane_id());
    }
    at.advance();
  }

  FG_INLINE void release_queries() {
    if (lane_id() == 0) shared.query_ring[index].release(query_at);
    query_at.advance();
  }

  FG_INLINE void await_queries() {
    shared.query_ring[index].wait_full(query_at);
    if constexpr (T::kQueriesInRegisters) {
#pragma unroll
      for (int k = 0; k < kDepth; k += 16) load_matrices(queries[k / 16], query_tile().fragment(16 * warp, k));
      __syncwarp();
      release_queries();
    }
  }

  FG_INLINE void start_scores() {
    const KeyTile tile{shared_address(shared.keys[key_at.stage])};
    if constexpr (T::kQueriesInRegisters) pin(queries);
    wgmma_begin(scores);
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      if constexpr (T::kQueriesInRegisters) {
        wgmma<Elem>(scores, queries[k / 16], tile.k_major(skew(), k), k > 0);
      } else {
        wgmma<Elem>(scores, query_tile().k_major(0, k), tile.k_major(skew(), k), k > 0);
      }
    }
    wgmma_commit();
  }

  FG_INLINE void start_sums(bool add) {
    const KeyTile tile{shared_address(shared.values[value_at.stage])};
    shared.value_ring.wait_full(value_at);
    wgmma_begin(sums, weights);
#pragma unroll
    for (int k = 0; k < N; k += 16) wgmma<Elem>(sums, weights[k / 16], tile.mn_major(skew() + k, 0), add || k > 0);
    wgmma_commit();
  }

  // weigh waits for the scores, which Later groups of products follow, and takes their softmax.
  template <int Later> FG_INLINE bool weigh() {
    const Modifiers<P, N> modifiers(optional, rows, key);
    wgmma_wait<Later>(scores);
    release(shared.key_ring, key_at);
    if (!T::kQueriesInRegisters && tiles_left == 0) release_queries();
    const bool raised = softmax.weigh(scores, modifiers, rows, key);
    pin(scores);
    return raised;
  }

  FG_INLINE void await_sums() {
    // This wait passes at once. Its loop ends the basic block, without which
    // ptxas moves the next wait above the exponentials that it should overlap.
    shared.value_ring.wait_full(value_at);
    wgmma_wait<0>(sums);
    release(shared.value_ring, value_at);
  }

  FG_INLINE void round_weights() {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) weights[i / 4][i % 4] = pack2<Elem>(scores[2 * i], scores[2 * i + 1]);
  }

  // rounded gives 16 columns of the output, arranged as an operand in registers.
  FG_INLINE void rounded(u32 (&pairs)[4], int col, const f32 (&normalizer)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack2<Elem>(sums[col / 2 + 2 * i] * normalizer[i % 2], sums[col / 2 + 2 * i + 1] * normalizer[i % 2]);
    }
  }

  FG_INLINE void store(const Output<P>& output, Rows to, const f32 (&normalizer)[2]) {
    if constexpr (T::kStagedOutput) {
      store_staged(output.map, to, normalizer);
    } else {
      store_direct(output.base, to, normalizer);
    }
  }

  // Each warp sends its own 16 rows, and so waits for no other.
  FG_INLINE void store_staged(const TensorMap& map, Rows to, const f32 (&normalizer)[2]) {
    const RowTile tile{query_tile().panel(Shared::kPanels) + 16 * warp * kPanelRowBytes};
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

  // Neighbouring lanes swap pairs, so that each store fills whole 32-byte sectors.
  FG_INLINE void store_direct(Elem* base, Rows to, const f32 (&normalizer)[2]) {
    const bool odd = lane_id() % 2;
    const int first = lane_id() % 4 / 2 * 4 + odd * 8;
    Elem* const upper = base + P::Out::at(to.batch, to.head, to.mine(0)) + first;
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
    shared.key_ring.init(4 * T::kConsumers * T::kCluster);
    shared.value_ring.init(4 * T::kConsumers * T::kCluster);
    for (auto& ring : shared.query_ring) ring.init(4);
  }
  publish_barriers<T::kCluster>();
  wait_for_prior_grid();
  allow_next_grid();

  if (warpgroup_id() == 0) {
    if constexpr (T::kConsumers > 1) release_registers<T::kConsumers == 2 ? 24 : 32>();
    const u32 warp = warp_id();
    if (elect_one()) {
      if (warp == 0) load_queries(shared, q);
      if (warp == 1) load_tiles<P, T>(shared.keys, shared.key_ring, k);
      if (warp == 2) load_tiles<P, T>(shared.values, shared.value_ring, v);
    }
  } else {
    if constexpr (T::kConsumers > 1) claim_registers<T::kConsumers == 2 ? 240 : 160>();
    Consumer<P, T>(shared, optional).run(output);
  }
  // A block's barriers must outlive the other blocks' releases.
  if constexpr (T::kCluster > 1) cluster_sync();
}
