// MXFP8 for sm90/gemm.cuh. Hopper has no instruction for it, so every block of K is
// promoted, and multiplied on the way by the scales of its row and its column.
//
// The producer's three spare warps, in rotation, fetch a step's scales, in any
// layout, and leave them as floats in a ring of their own. Cfg has a struct for
// the scales of each operand, with
//
//   static u32 fetch(const u8* base, u32 batch, u32 mn, u32 block);  // four blocks' bytes
#pragma once
#include "sm90/gemm_promote.cuh"

constexpr int kScaleWarps = 3;

// StepScales holds the scales of one step of a tile.
template <class Cfg> struct alignas(16) StepScales {
  static constexpr int kBlocks = kPanelRowBytes / kBlock, kWidth = Cfg::kTileN * Cfg::kGemms;
  float rows[kBlocks][Cfg::kTileM], cols[kBlocks][kWidth];

  // place_of orders columns so that a thread's four in every sixteen lie together.
  static FG_INLINE u32 place_of(u32 col) { return col / 16 * 16 + col % 8 / 2 * 4 + col % 16 / 8 * 2 + col % 2; }

  // Fetched has a lane's rows, then its columns.
  static constexpr int kLaneRows = Cfg::kTileM / 32, kLaneCols = kWidth / 32;
  using Fetched = u32[kLaneRows + kLaneCols];

  static FG_INLINE void fetch(Fetched& words, const u8* const (&bases)[3], Coord tile, u32 block) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      words[i] = Cfg::ScaleA::fetch(bases[0], tile.batch, min(tile.row + 32 * i + lane_id(), Cfg::kM - 1u), block);
    }
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i) {
      const u32 col = min(tile.col + 32 * i % Cfg::kTileN + lane_id(), Cfg::kN - 1u);
      words[kLaneRows + i] = 32 * i < Cfg::kTileN ? Cfg::ScaleB::fetch(bases[1], tile.batch, col, block)
                                                  : Cfg::ScaleB2::fetch(bases[2], tile.batch, col, block);
    }
  }

  FG_INLINE void put(const Fetched& words) {
#pragma unroll
    for (int i = 0; i < kLaneRows + kLaneCols; ++i) {
#pragma unroll
      for (int k = 0; k < kBlocks; ++k) {
        float& scale = i < kLaneRows ? rows[k][32 * i + lane_id()] : cols[k][32 * (i - kLaneRows) + place_of(lane_id())];
        scale = cast<float>(e8m0{u8(words[i] >> 8 * k)});
      }
    }
  }

  // add scales the part of one block into its accumulators. The scales multiply it one after
  // the other: their product could overflow, which would make NaN of a part that is 0.
  FG_INLINE void add(float* acc, const float (&part)[kWidth / 2], int block) const {
    const u32 row = threadIdx.x / 32 * kChunkRows + lane_id() / 4;
    const float down[2] = {rows[block][row], rows[block][row + 8]};
    float across[kWidth / 4];
#pragma unroll
    for (int i = 0; i < kWidth / 4; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&cols[block][4 * i + lane_id() % 4 * 4]);
      across[i] = four.x, across[i + 1] = four.y, across[i + 2] = four.z, across[i + 3] = four.w;
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) acc[i] = fmaf(part[i] * down[i / 2 % 2], across[i / 4 * 2 + i % 2], acc[i]);
  }
};

// fetch_scales gives the bytes of four blocks of kBlocks, where at(block) is a byte's offset.
// Past the end of K it repeats the last.
template <bool kWhole, u32 kBlocks, class At> FG_INLINE u32 fetch_scales(const u8* base, u32 first, At at) {
  if constexpr (kWhole) return *reinterpret_cast<const u32*>(base + at(min(first, kBlocks - 4)));
  u32 word = 0;
#pragma unroll
  for (int k = 0; k < 4; ++k) word |= base[at(min(first + k, kBlocks - 1))] << 8 * k;
  return word;
}

// NoScales stands for the scales of an operand that has none.
struct NoScales {
  static FG_INLINE u32 fetch(const u8*, u32, u32, u32) { return 0x7f7f7f7f; }
};

template <class Cfg, bool = Cfg::kScaled> struct ScaleRing {
  StepScales<Cfg> stages[kScaleWarps];
  Ring<kScaleWarps> ring;

  // Every lane arrives for itself, since racecheck cannot follow an order that rests on __syncwarp.
  FG_INLINE void init() {
    for (int s = 0; s < kScaleWarps; ++s) ring.full[s].init(32), ring.empty[s].init(128 * Cfg::kConsumers);
  }

  // supply is called by the whole warp that owns the stage.
  FG_INLINE void supply(Cursor<kScaleWarps> at, const u8* const (&bases)[3], Coord tile, u32 block) {
    typename StepScales<Cfg>::Fetched words;
    StepScales<Cfg>::fetch(words, bases, tile, block);
    ring.wait_empty(at);
    stages[at.stage].put(words);
    ring.full[at.stage].arrive();
  }

  template <class Use> FG_INLINE void use_next(Cursor<kScaleWarps>& at, Use use) {
    ring.wait_full(at);
    use(stages[at.stage]);
    ring.release(at);
    at.advance();
  }
};

template <class Cfg> struct ScaleRing<Cfg, false> {
  FG_INLINE void init() {}
  template <class Use> FG_INLINE void use_next(Cursor<kScaleWarps>&, Use use) { use(Unscaled{}); }
};
