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

// StepScales holds the scales of one step of a tile. They multiply a part one after the
// other, the row's first, since their product could overflow or vanish where the result does neither.
template <class Cfg> struct alignas(16) StepScales {
  static constexpr int kBlocks = kPanelRowBytes / kBlock, kWidth = Cfg::kTileN * Cfg::kGemms;
  float rows[kBlocks][Cfg::kTileM], cols[kBlocks][kWidth];
  u32 huge;  // whether any row's scale is

  // A part is a multiple of 2^-32, and below 2^37. The rows' scales borrow 2^kLift from the columns', which makes the first
  // product exact, unless a scale is over 2^kHuge. Such a one is held without its factor kRest, and negated to say so.
  static constexpr int kLift = 10, kHuge = 80;
  static constexpr float kRest = 0x1p47f;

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
    u32 over = 0;  // in the top bit of each byte
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) over |= (words[i] & 0x7f7f7f7f) + (128 - kHuge) * 0x01010101 & words[i];
    const bool any = __any_sync(~0u, over & 0x80808080);
    if (lane_id() == 0) huge = any;
    if (any) {
      put_rows(words, [](u8 bits) { return cast<float>(e8m0{bits}) * ((bits >= 128 + kHuge ? -1 / kRest : 1) * (1 << kLift)); });
    } else {
      put_rows(words, [](u8 bits) { return __uint_as_float(bits + kLift << 23); });
    }
#pragma unroll
    for (int i = 0; i < kLaneCols * kBlocks; ++i) {
      const u8 bits = words[kLaneRows + i / kBlocks] >> i % kBlocks * 8;
      cols[i % kBlocks][i / kBlocks * 32 + place_of(lane_id())] = cast<float>(e8m0{bits}) * (1.0f / (1 << kLift));
    }
  }

  template <class Held> FG_INLINE void put_rows(const Fetched& words, Held held) {
#pragma unroll
    for (int i = 0; i < kLaneRows * kBlocks; ++i) rows[i % kBlocks][i / kBlocks * 32 + lane_id()] = held(words[i / kBlocks] >> i % kBlocks * 8);
  }

  // Scaled is a thread's scales for one block.
  template <bool kMayBeHuge> struct Scaled {
    float down[2], across[kWidth / 4];

    FG_INLINE void add(float* acc, const float (&part)[kWidth / 2]) const {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float first = down[i / 2 % 2], second = across[i / 4 * 2 + i % 2];
        acc[i] = kMayBeHuge ? fmaf(part[i] * first * second, first < 0 ? -kRest : 1, acc[i]) : fmaf(part[i] * first, second, acc[i]);
      }
    }
  };

  template <bool kMayBeHuge> FG_INLINE Scaled<kMayBeHuge> of_block(int block) const {
    const u32 row = threadIdx.x / 32 * kChunkRows + lane_id() / 4;
    Scaled<kMayBeHuge> s{{rows[block][row], rows[block][row + 8]}};
#pragma unroll
    for (int i = 0; i < kWidth / 4; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&cols[block][4 * i + lane_id() % 4 * 4]);
      s.across[i] = four.x, s.across[i + 1] = four.y, s.across[i + 2] = four.z, s.across[i + 3] = four.w;
    }
    return s;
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

  // each_step calls step(scales_of) that many times, each after wait(): see promote_step. From the
  // first huge scale on it takes a loop of its own, since a branch in the usual one costs that its schedule.
  template <class Wait, class Step> FG_INLINE void each_step(Cursor<kScaleWarps>& at, int steps, Wait wait, Step step) {
    unrolled<0, 2>([&]<int kMayBeHuge>() {
#pragma unroll 1
      for (; steps > 0; --steps, at.advance()) {
        const StepScales<Cfg>& scales = stages[at.stage];
        ring.wait_full(at);
        const u32 huge = scales.huge;
        wait();
        if (!kMayBeHuge && huge) break;
        step([&](int block) { return scales.template of_block<kMayBeHuge>(block); });
        ring.release(at);
      }
    });
  }
};

template <class Cfg> struct ScaleRing<Cfg, false> {
  FG_INLINE void init() {}

  template <class Wait, class Step> FG_INLINE void each_step(Cursor<kScaleWarps>&, int steps, Wait wait, Step step) {
#pragma unroll 1
    for (int s = 0; s < steps; ++s) wait(), step([](int) { return Unscaled{}; });
  }
};
