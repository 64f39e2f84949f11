// The launch that writes an FP8 operand to scratch memory, for a kernel of a wider type.
#pragma once
#include "common/attention_problem.cuh"
#include "common/grid.cuh"

// widen_operand writes the descaled values of an operand of Size, row-major. A thread
// takes Width columns.
template <class Size, class From, int Width, class Factors, class To>
FG_INLINE void widen_operand(const e4m3* from, Factors descale, To* to) {
  struct alignas(Width) Narrow { e4m3 at[Width]; };
  struct alignas(Width * sizeof(To)) Wide { To at[Width]; };
  constexpr u64 kAcross = Size::kCols / Width, kCount = kAcross * Size::kRows * Size::kHeads * Size::kBatch;
  follow_prior_grid();
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < kCount; i += u64(gridDim.x) * blockDim.x) {
    const u64 line = i / kAcross;
    const int row = line % Size::kRows, head = line / Size::kRows % Size::kHeads, batch = line / Size::kRows / Size::kHeads;
    const Narrow narrow = *reinterpret_cast<const Narrow*>(from + From::at(batch, head, row) + i % kAcross * Width);
    const f32 factor = descale.of(batch, head, row);
    Wide wide;
#pragma unroll
    for (int c = 0; c < Width; ++c) {
      constexpr f32 kLargestF16 = 65504;  // which E4M3 rounds up to 65536
      const f32 x = cast<f32>(narrow.at[c]) * factor;
      wide.at[c] = cast<To>(kSame<To, f16> && fabs(x) > kLargestF16 ? copysignf(kLargestF16, x) : x);
    }
    reinterpret_cast<Wide*>(to)[i] = wide;
  }
}
