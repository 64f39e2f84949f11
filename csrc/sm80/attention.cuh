// Flash attention for sm_80 and later: any element type, size and alignment.
//
// A block takes 16 queries a warp and walks the tiles of keys that they see. The
// values of a tile arrive during its scores, and the next keys during its output.
// Where a whole output row would not fit in registers, each block takes a slice
// of T::kValueCols columns and computes the scores again.
#pragma once
#include "common/attention_live.cuh"
#include "common/attention_softmax.cuh"
#include "sm80/attention_gemm.cuh"

// PlainOperand is Q, K or V in the type that is multiplied.
template <class P, class S, int Width> struct PlainOperand {
  const typename P::Elem* base;

  // fetch starts the block's copy of a tile, with zeros for the rows from `end` on.
  template <int Threads, class Tile> FG_INLINE void fetch(Tile& tile, Rows from, int end, int col) const {
    tile.template fetch<S, Width, Threads>(base + S::at(from.batch, from.head, from.query) + col, end - from.query, Width - col);
  }
};

template <class P, class T, class Q = PlainOperand<P, typename P::Q, P::kDim>, class K = PlainOperand<P, typename P::K, P::kDim>,
          class V = PlainOperand<P, typename P::V, P::kValueDim>>
struct PortableAttention {
  using Elem = typename P::Elem;
  using Real = typename P::Real;
  static constexpr int kThreads = 32 * T::kWarps, kRows = 16 * T::kWarps, N = T::kKeys;
  static constexpr int kSlices = tiles_of(P::kValueDim, T::kValueCols), kRowTiles = tiles_of(P::kQueries, kRows);
  static constexpr u64 kItems = u64(P::kBatch) * P::kHeads * kRowTiles * kSlices;
  static constexpr Real kShrink = P::kTF32 ? 1 : kHeadroom<P>;  // in TF32 the softmax sees to it

  struct Shared {
    PaddedTile<Elem, kRows, padded_to(P::kDim, 16), true> queries;
    PaddedTile<Elem, N, padded_to(P::kDim, 16), true> keys;
    PaddedTile<Elem, N, T::kValueCols, false> values;
  };
  static_assert(sizeof(Shared) == T::kSharedBytes);

  Q q;
  K k;
  V v;
  Elem* out;
  Optional<P> optional;

  FG_INLINE void run() const { run([](u64) { return true; }); }

  // This run takes only the heads that are wanted, by their number over the batch.
  template <class Wanted> FG_INLINE void run(Wanted wanted) const {
    if (blockIdx.x == 0 && threadIdx.x < 32) check_sequences(optional);
    for (u64 item = blockIdx.x; item < kItems; item += gridDim.x) {
      const u64 tile = item / kSlices, head = tile / kRowTiles;
      if (!wanted(head)) continue;
      // Under a causal band the last queries have the most work, so they start first.
      const int query = (kRowTiles - 1 - int(tile % kRowTiles)) * kRows;
      attend({int(head / P::kHeads), int(head % P::kHeads), query}, int(item % kSlices) * T::kValueCols);
      __syncthreads();
    }
  }

  FG_INLINE void attend(Rows block, int col) const {
    Shared& shared = shared_storage<Shared>();
    const int row = threadIdx.x / 32 * 16, kv_head = block.head / P::kGroup, real = real_keys(optional, block.batch);
    const Rows rows{block.batch, block.head, block.query + row};
    const Span seen = keys_of_rows(optional, block.batch, block.query, kRows), seen_by_warp = keys_of_rows(optional, rows.batch, rows.query, 16);
    const Walk<P, kRows, N, 1> walk{block.batch, block.head, block.query, seen};
    const auto fetch_keys = [&](int key) { k.template fetch<kThreads>(shared.keys, {block.batch, kv_head, key}, P::kKeys, 0); };
    Softmax<P> softmax(optional);
    Mask<P> mask;
    mask.locate(optional, rows);
    Real acc_o[T::kValueCols / 2] = {};

    const int first = walk.from(optional, walk.start());
    if (first < seen.end) {
      q.template fetch<kThreads>(shared.queries, block, P::kQueries, 0);
      fetch_keys(first);
    }
    for (int key = first, next; key < seen.end; key = next) {
      next = walk.from(optional, key + N);
      const bool visible = rows.query < P::kQueries && key < seen_by_warp.end && key + N > seen_by_warp.first;
      Real scores[N / 2];
      await_fetches();
      v.template fetch<kThreads>(shared.values, {block.batch, kv_head, key}, real, col);
      if (visible) gemm_nt<P>(scores, shared.queries, row, shared.keys);
      await_fetches();
      if (next < seen.end) fetch_keys(next);
      if (!visible) continue;
      const Modifiers<P, N> modifiers(optional, rows, key, walk.biased(optional, rows.head, key));
      if (softmax.template step<0>(scores, modifiers, mask, key, key == first, [] {})) scale_rows(acc_o, softmax.rescale);
      if constexpr (kShrink != 1) scale_rows(scores, {kShrink, kShrink});
      gemm_rs<P>(acc_o, scores, shared.values);
    }

    Real normalizer[2];
    softmax.finish(normalizer, rows);  // every slice stores the same LSE
    clear_masked_rows<P>(acc_o, normalizer);
    scale_rows(acc_o, {normalizer[0] / kShrink, normalizer[1] / kShrink});
    store_fragment<typename P::Out, P::kQueries, P::kValueDim>(out, rows, col, acc_o);
  }
};
