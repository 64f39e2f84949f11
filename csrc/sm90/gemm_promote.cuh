// Two-level accumulation for the FP8 GEMMs of sm90/gemm.cuh.
//
// An FP8 tensor core keeps 14 bits of a sum. So it sums a short run of K from
// zero, into a part, and ordinary instructions add the part to the true accumulators. No
// thread has room for a part as large as its accumulators, so a step goes over its tile
// in passes, a slice of the columns at a time. While one warpgroup adds, the
// tensor cores work for the other.
#pragma once
#include "sm90/gemm_epilogue.cuh"

constexpr int kBlock = 32;  // of K: what one instruction sums, and what one MXFP8 scale covers

// promote_step adds the product of a warpgroup's boxes at a and b to its accumulators, and
// calls release once it has read them. scales_of(block) adds the part that starts at that block of the step.
template <class Cfg, int kBands, int kAcc, class ScalesOf, class Release>
FG_INLINE void promote_step(float (&acc)[kBands][kAcc], ByteTile<kBoxRows> a, ByteTile<kBoxRows> b, ScalesOf scales_of, Release release) {
  constexpr int kSlices = 2 * kAcc / Cfg::kSlice, kPasses = kPanelRowBytes / Cfg::kPromote * kBands * kSlices;
  unrolled<0, kPasses>([&]<int pass>() {
    constexpr int kCol = pass % kSlices * Cfg::kSlice, kBand = pass / kSlices % kBands, kFirst = pass / kSlices / kBands * Cfg::kPromote;
    float part[Cfg::kSlice / 2];
    wgmma_begin();
#pragma unroll
    for (int k = kFirst; k < kFirst + Cfg::kPromote; k += kBlock) {
      wgmma<typename Cfg::TA, typename Cfg::TB>(part, a.k_major(kBand * kBoxRows, k), b.k_major(kCol, k), k > kFirst);
    }
    wgmma_commit();
    wgmma_wait<0>(part);
    if constexpr (pass + 1 == kPasses) release();
    float* slice = acc[kBand] + kCol / 2;
    scales_of(kFirst / kBlock).add(slice, part);
#pragma unroll
    for (int i = 0; i < Cfg::kSlice / 2; ++i) pin(slice[i]);  // or the next part would need registers of its own
  });
}

// Unscaled adds parts as they are.
struct Unscaled {
  template <int N> FG_INLINE void add(float* acc, const float (&part)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) acc[i] += part[i];
  }
};
