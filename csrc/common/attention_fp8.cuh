// Widening an FP8 operand, for a kernel of a wider type.
#pragma once
#include "common/attention_problem.cuh"
#include "common/grid.cuh"

template <int Width> struct alignas(Width) Codes { e4m3 at[Width]; };
template <class T, int Width> struct alignas(Width * sizeof(T)) Widened { T at[Width]; };

// widen gives the real values of Width neighbouring codes.
template <class To, int Width> FG_INLINE Widened<To, Width> widen(const e4m3* from, f32 descale) {
  const auto codes = *reinterpret_cast<const Codes<Width>*>(from);
  Widened<To, Width> wide;
#pragma unroll
  for (int c = 0; c < Width; ++c) {
    constexpr f32 kLargestF16 = 65504;  // which E4M3 rounds up to 65536
    const f32 x = cast<f32>(codes.at[c]) * descale;
    wide.at[c] = cast<To>(kSame<To, f16> && fabs(x) > kLargestF16 ? copysignf(kLargestF16, x) : x);
  }
  return wide;
}

// widen_operand is the launch that writes the real values of an operand of Size to scratch
// memory, row-major. A thread takes Width columns.
template <class Size, class From, int Width, class Factors, class To>
FG_INLINE void widen_operand(const e4m3* from, Factors descale, To* to) {
  constexpr u64 kAcross = Size::kCols / Width, kCount = kAcross * Size::kRows * Size::kHeads * Size::kBatch;
  follow_prior_grid();
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < kCount; i += u64(gridDim.x) * blockDim.x) {
    const u64 line = i / kAcross;
    const int row = line % Size::kRows, head = line / Size::kRows % Size::kHeads, batch = line / Size::kRows / Size::kHeads;
    reinterpret_cast<Widened<To, Width>*>(to)[i] = widen<To, Width>(from + From::at(batch, head, row) + i % kAcross * Width, descale.of(batch, head, row));
  }
}
