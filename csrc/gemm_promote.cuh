// Two-level accumulation for the FP8 products of gemm.cuh.
//
// An FP8 tensor core keeps 14 bits of its sums. So it sums a short run of K from
// zero, into a part, and ordinary instructions add the part to the true sums. No
// thread has room for a part as large as its sums, so a step goes over its tile
// in passes, a slice of the columns at a time.
#pragma once
#include "gemm_epilogue.cuh"

constexpr int kBlock = 32;  // of K: what one instruction sums, and what one MXFP8 scale covers

template <class Cfg, int kBands> class Promotion {
  using Square = ByteTile<kSquare>;
  static constexpr int kWidth = Cfg::kTileN * Cfg::kProducts, kSlices = kWidth / Cfg::kSlice;
  static constexpr int kStepBlocks = kPanelRowBytes / kBlock, kRun = Cfg::kPromote / kBlock;
  static constexpr int kPasses = kStepBlocks / kRun * kBands * kSlices;
  using Part = float[Cfg::kSlice / 2];

  template <int p> struct Pass {
    static constexpr int kCol = p % kSlices * Cfg::kSlice, kBand = p / kSlices % kBands, kFirstBlock = p / kSlices / kBands * kRun;
  };

  template <class P> static FG_INLINE void start(Part& part, u32 a, u32 (&held)[kStepBlocks][4], u32 b) {
    using TA = typename Cfg::TA;
    using TB = typename Cfg::TB;
    if constexpr (Cfg::kOrdered) named_sync(1 + warpgroup_id(), 2 * kWarpgroupThreads);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int k = P::kFirstBlock + i;
      const auto right = Square{b}.k_major(P::kCol, k * kBlock);
      if constexpr (Cfg::kHoldA) {
        wgmma<TA, TB>(part, held[k], right, i > 0);
      } else {
        wgmma<TA, TB>(part, Square{a}.k_major(P::kBand * kSquare, k * kBlock), right, i > 0);
      }
    }
    wgmma_commit();
    if constexpr (Cfg::kOrdered) named_arrive(2 - warpgroup_id(), 2 * kWarpgroupThreads);
  }

 public:
  // step adds the product of the warpgroup's squares at a and b to its sums, and
  // calls release once it has read them. With two parts, the tensor cores fill
  // one while the other is added.
  template <class Scales, class Release>
  static FG_INLINE void step(float (&sums)[kBands][kWidth / 2], u32 a, u32 b, u32 warp, const Scales& scales, Release release) {
    Part parts[Cfg::kParts];
    u32 held[kStepBlocks][4];
    if constexpr (Cfg::kHoldA) {
      static_assert(kBands == 1);
#pragma unroll
      for (int k = 0; k < kStepBlocks; ++k) load_matrices(held[k], Square{a}.fragment(warp % 4 * kChunkRows, k * kBlock));
    }
    unrolled<0, kPasses + Cfg::kParts - 1>([&]<int next>() {
      if constexpr (next < kPasses) start<Pass<next>>(parts[next % Cfg::kParts], a, held, b);
      if constexpr (constexpr int p = next + 1 - Cfg::kParts; p >= 0) {
        using P = Pass<p>;
        Part& part = parts[p % Cfg::kParts];
        wgmma_wait<least(Cfg::kParts, kPasses - p) - 1>(part);
        if constexpr (p + 1 == kPasses) release();
        float* slice = sums[P::kBand] + P::kCol / 2;
        scales.add(slice, part, P::kFirstBlock, warp * kChunkRows, P::kCol);
#pragma unroll
        for (int i = 0; i < Cfg::kSlice / 2; ++i) pin(slice[i]);
      }
    });
  }
};

// Unscaled adds parts as they are.
struct Unscaled {
  template <int N> FG_INLINE void add(float* sums, const float (&part)[N], int, u32, int) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += part[i];
  }
};
