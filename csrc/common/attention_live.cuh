// Skipping the tiles that a bias hides. A launch before the attention writes a
// bit for each tile of Rows queries by Keys keys, set unless the tile's bias is
// -Inf throughout. Axes over which the bias is broadcast have one entry.
#pragma once
#include "common/attention_operands.cuh"
#include "common/grid.cuh"

template <class P, int Rows, int Keys> struct LiveTiles {
  using Bias = typename P::Bias;
  static constexpr u32 kHeads = Bias::kHead ? P::kHeads : 1, kRowTiles = Bias::kRow ? tiles_of(P::kQueries, Rows) : 1;
  static constexpr u32 kWords = tiles_of(P::kKeys, 32 * Keys);

  // word holds the bits of the tiles of keys from 32·index on.
  static FG_INLINE u32 word(const u32* live, int batch, int head, int query, int index) {
    const u32 plane = (Bias::kBatch ? batch : 0) * kHeads + (Bias::kHead ? head : 0);
    return live[(plane * kRowTiles + (Bias::kRow ? query / Rows : 0)) * kWords + index];
  }

  // mark is the launch: a block for each word, and a warp for each bit.
  static FG_INLINE void mark(const typename P::Real* bias, u32* live) {
    __shared__ bool found[32];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, plane = blockIdx.x / kWords / kRowTiles;
    const int query = blockIdx.x / kWords % kRowTiles * Rows, key = (blockIdx.x % kWords * 32 + warp) * Keys;
    const bool any = key < P::kKeys && any_visible(bias + Bias::at(plane / kHeads, plane % kHeads, 0), query, key);
    if (lane == 0) found[warp] = any;
    __syncthreads();
    const u32 bits = __ballot_sync(kAllLanes, found[lane]);
    if (threadIdx.x == 0) live[blockIdx.x] = bits;
  }

  // The first row alone settles most tiles that are live, so those cost little to mark.
  static FG_INLINE bool any_visible(const typename P::Real* plane, int query, int key) {
    constexpr int kRowsAtOnce = 8;
    const int last_key = min(key + Keys, P::kKeys) - 1, last_row = min(query + Rows, P::kQueries) - 1;
    const auto visible = [&](int row) {
      bool any = false;
#pragma unroll
      for (int col = 0; col < Keys; col += 32) {
        any |= plane[Bias::at(0, 0, min(row, last_row), min(key + col + int(threadIdx.x % 32), last_key))] != -infinity<typename P::Real>();
      }
      return any;
    };
    if (__any_sync(kAllLanes, visible(query))) return true;
#pragma unroll 1
    for (int row = query + 1; Bias::kRow && row <= last_row; row += kRowsAtOnce) {
      bool any = false;
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) any |= visible(row + i);
      if (__any_sync(kAllLanes, any)) return true;
    }
    return false;
  }
};

// Walk steps through the tiles of Keys keys that Rows queries of Heads heads need.
template <class P, int Rows, int Keys, int Heads> struct Walk {
  int batch, head, query;  // the first of each
  Span keys;               // may start below 0

  // start is where the first tile would lie if none were skipped. Dropout draws eight keys
  // at a time, and values are reordered in eights for TF32 and in sixteens for FP8.
  FG_INLINE int start() const { return P::kSkipsTiles ? keys.first / Keys * Keys : keys.first & (kFP8<typename P::Elem> ? ~15 : ~7); }

  // from gives the first tile at or after `key` that is not skipped, which may lie past the end.
  FG_INLINE int from(const Optional<P>& o, int key) const {
    if constexpr (P::kSkipsTiles) {
      using Live = LiveTiles<P, Rows, Keys>;
#pragma unroll 1
      for (u32 tile = u32(key) / Keys; int(tile * Keys) < keys.end; tile = (tile | 31) + 1) {
        u32 bits = 0;
#pragma unroll
        for (int h = 0; h < (P::Bias::kHead ? Heads : 1); ++h) bits |= Live::word(o.live, batch, head + h, query, tile / 32);
        if (bits >>= tile % 32) return (tile + __ffs(bits) - 1) * Keys;
      }
      return keys.end;
    }
    return key;
  }
};
