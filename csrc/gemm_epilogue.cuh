// The epilogue of gemm.cuh. Each warp finishes its own rows, in chunks of 16 × 64,
// and never waits for another warp.
//
// A thread holds pairs of neighbouring columns, in wgmma's arrangement, and the
// generated Body computes on one pair at a time. Its operands arrive in four ways:
//   - 16-bit matrices by TMA, through the warp's slots in shared memory;
//   - row vectors and scalars one pair to a lane, fetched before the sums are done;
//   - dropout masks as bits, also drawn early, each Philox block by one thread only;
//   - anything else straight from global memory.
// Results leave through the slots if they are 16-bit matrices, or else straight.
#pragma once
#include "pack.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr int kChunkRows = 16, kChunkCols = kPanelCols, kChunkBytes = kChunkRows * kPanelRowBytes;

struct Place {
  u32 batch, row, col;
};

// Staged is a matrix that moves by TMA. batch_step is 0 if all batch entries share it.
struct Staged {
  const TensorMap* map;
  u32 batch_step;
};

template <class T> FG_INLINE Pack<T, 2> from_lane(Pack<T, 2> pair, u32 lane) {
  u32 words[sizeof pair / 4];
  memcpy(words, &pair, sizeof pair);
  for (u32& word : words) word = __shfl_sync(~0u, word, lane);
  memcpy(&pair, words, sizeof pair);
  return pair;
}

FG_INLINE Pack<f32, 2> kept_pair(u32 bits) { return {{bits & 1 ? 1.0f : 0.0f, bits & 2 ? 1.0f : 0.0f}}; }

FG_INLINE u32 kept_bits(uint4 block, u32 threshold) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) bits |= u32(keeps(block, i, threshold)) << i;
  return bits;
}

template <class Cfg, class Epilogue, int kBands> struct WarpEpilogue {
  using Body = typename Epilogue::Body;
  using Index = typename Body::Index;
  static constexpr int kLoads = Epilogue::kLoads, kStores = Epilogue::kStores, kMasks = Epilogue::kMasks;
  static constexpr int kAcross = Cfg::kTileN / kChunkCols, kChunks = kBands * kAcross;
  static constexpr int kPairs = 16;  // of one thread in one chunk
  static constexpr int kSlotsBytes = (kLoads * Cfg::kLoadDepth + Cfg::kStoreSlots) * kChunkBytes;
  static constexpr bool kPrepares = kLoads > 0 || kMasks > 0 || Epilogue::kHasVectors;

  // Prepared is what a chunk needs that does not depend on the sums. Arrays here
  // have a spare element, since C++ has no empty ones.
  struct Prepared {
    typename Epilogue::Vectors vectors;
    u32 masks[kMasks + 1];
  };

  const Epilogue& epilogue;
  const u32 slots;
  Barrier* const loaded;
  Cursor<Cfg::kLoadDepth> next_load, next_read;
  u32 store_slot = 0;

  static FG_INLINE Place chunk_of(Place first, int c) {
    return {first.batch, first.row + c / kAcross * 64, first.col + c % kAcross * kChunkCols};
  }

  // pair_of is where this thread's pair i lies.
  static FG_INLINE Place pair_of(Place chunk, u32 i) {
    return {chunk.batch, chunk.row + lane_id() / 4 + i % 2 * 8, chunk.col + lane_id() % 4 * 2 + i / 2 * 8};
  }

  // Tiles may overhang the edges. There a thread loads the last row or columns again, and stores nothing.
  static constexpr bool kRaggedM = Cfg::kM % (Cfg::kTileM * Cfg::kClusterM) != 0;
  static constexpr bool kRaggedN = Cfg::kN % (Cfg::kTileN * Cfg::kClusterN) != 0;
  static FG_INLINE bool inside(Place p) { return (!kRaggedM || p.row < Cfg::kM) && (!kRaggedN || p.col < Cfg::kN); }
  static FG_INLINE Index row_of(Place p) { return Index(p.batch) * Cfg::kM + (kRaggedM ? min(p.row, Cfg::kM - 1u) : p.row); }
  static FG_INLINE Index col_of(Place p) { return kRaggedN ? min(p.col, Cfg::kN - 2u) : p.col; }

  FG_INLINE SwizzledTile<kChunkRows> slot(u32 i) const { return {slots + i * kChunkBytes}; }

  FG_INLINE void start_loads(Place chunk) {
    if (elect_one()) {
      Barrier& full = loaded[next_load.stage];
      full.arrive_expecting(kLoads * kChunkBytes);
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const Staged m = epilogue.loads[k];
        tma_load(slot(next_load.stage * kLoads + k).base, *m.map, full, chunk.col, chunk.row, chunk.batch * m.batch_step);
      }
    }
    next_load.advance();
  }

  FG_INLINE void prefetch_loads(Place chunk) const {
    if (elect_one()) {
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const Staged m = epilogue.loads[k];
        tma_prefetch(*m.map, chunk.col, chunk.row, chunk.batch * m.batch_step);
      }
    }
  }

  // draw_mask draws, in thread t of a quad, for columns 16t to 16t+15 of the quad's
  // two rows. Byte j is the block that holds the quad's pairs number 4t+j.
  FG_INLINE u32 draw_mask(int k, Place chunk) const {
    u32 bits = 0;
#pragma unroll 1
    for (u32 j = 0; j < 4; j += 2) {
      const Place top{chunk.batch, chunk.row + lane_id() / 4, chunk.col + lane_id() % 4 * 16 + j * 4};
      const Place bottom{top.batch, top.row + 8, top.col};
      bits |= (epilogue.draw(k, row_of(top), top.col) | epilogue.draw(k, row_of(bottom), top.col) << 8) << 8 * j;
    }
    return bits;
  }

  // prepare must be called for each chunk of a tile, in order.
  FG_INLINE Prepared prepare(Place first, int c) {
    const Place chunk = chunk_of(first, c);
    if constexpr (kLoads > 0) c < Cfg::kLoadDepth ? start_loads(chunk) : prefetch_loads(chunk);
    Prepared prepared;
    if (c < kAcross) prepared.vectors = epilogue.vectors(col_of({0, 0, chunk.col + 2 * lane_id()}));
#pragma unroll
    for (int k = 0; k < kMasks; ++k) prepared.masks[k] = draw_mask(k, chunk);
    return prepared;
  }

  FG_INLINE void read_loads(u32 (&pairs)[kLoads + 1][4][4]) {
    loaded[next_read.stage].wait(next_read.lap);
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i) {
      load_matrices(pairs[i / 4][i % 4], slot(next_read.stage * kLoads + i / 4).fragment(0, i % 4 * 16));
    }
    next_read.advance();
  }

  FG_INLINE void store_staged(int k, Place chunk, const typename Body::Results (&results)[kPairs]) {
    const auto to = slot(kLoads * Cfg::kLoadDepth + store_slot);
    if (++store_slot == Cfg::kStoreSlots) store_slot = 0;
    if (elect_one()) wait_stores_read<(Cfg::kStoreSlots > 0 ? Cfg::kStoreSlots - 1 : 0)>();
    __syncwarp();
#pragma unroll
    for (int f = 0; f < 4; ++f) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = Epilogue::staged_result(k, results[4 * f + i]);
      store_matrices(to.fragment(0, 16 * f), pairs);
    }
    fence_async_shared();
    __syncwarp();
    if (elect_one()) {
      tma_store(*epilogue.stores[k].map, to.base, chunk.col, chunk.row, chunk.batch);
      commit_stores();
    }
  }

  template <int kSums>
  FG_INLINE void finish(Place first, const float (&sums)[kBands][kSums], const Prepared (&prepared)[kChunks]) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const Place chunk = chunk_of(first, c);
      u32 staged[kLoads + 1][4][4];
      if constexpr (kLoads > 0) {
        read_loads(staged);
        fence_async_shared();  // orders those reads before the loads that overwrite the slots
        __syncwarp();
        if (c + Cfg::kLoadDepth < kChunks) start_loads(chunk_of(first, c + Cfg::kLoadDepth));
      }
      const float* sum = &sums[c / kAcross][c % kAcross * 2 * kPairs];
      typename Body::Results results[kPairs];
#pragma unroll
      for (int f = 0; f < 4; ++f) {
        u32 masks[kMasks + 1];
#pragma unroll
        for (int k = 0; k < kMasks; ++k) masks[k] = __shfl_sync(~0u, prepared[c].masks[k], f, 4) >> lane_id() % 4 * 2;
        typename Epilogue::Vectors vectors;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int n = 4 * f + i;
          if (i % 2 == 0) vectors = Epilogue::vectors_from(prepared[c % kAcross].vectors, n * 2 + lane_id() % 4);
          u32 pairs[kLoads + 1], bits[kMasks + 1];
#pragma unroll
          for (int k = 0; k < kLoads; ++k) pairs[k] = staged[k][f][i];
#pragma unroll
          for (int k = 0; k < kMasks; ++k) bits[k] = masks[k] >> 8 * i;
          const Index row = row_of(pair_of(chunk, n)), col = col_of(pair_of(chunk, n));
          results[n] = epilogue.body.compute(epilogue.gather(row, col, pairs, vectors, bits), row, col, sum + 2 * n,
                                             sum + 2 * n + (Cfg::kProducts - 1) * kSums / 2);
        }
      }
      // Stores come last, or each would hold up the loads after it.
#pragma unroll
      for (int k = 0; k < kStores; ++k) store_staged(k, chunk, results);
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        const Place p = pair_of(chunk, n);
        if (inside(p)) epilogue.store_direct(results[n], Index(p.batch) * Cfg::kM + p.row, p.col);
      }
    }
  }

  // drain keeps the block's shared memory alive until TMA has read it.
  FG_INLINE void drain() const {
    if (kStores > 0 && elect_one()) wait_stores_read<0>();
  }
};
