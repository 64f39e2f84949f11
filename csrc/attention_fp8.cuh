// The launches that lay FP8 operands out for the forward kernels, in scratch memory.
#pragma once
#include "attention_problem.cuh"
#include "grid.cuh"

// turn_values transposes V, since FP8 wgmma reads only operands that run along the
// summed axis. It also reorders each 16 keys. A lane's scores are those of keys 2q,
// 2q+1, 8+2q and 9+2q, and wgmma takes its weights for places 4q to 4q+3. With the
// keys moved to those places, no weight has to change lanes.
//
// A thread takes 16 keys by 4 columns, and a warp 64 by 32. Keys past the last are zeros.
template <class P, class Turned> FG_INLINE void turn_values(const e4m3* v, e4m3* turned) {
  constexpr u64 kAcross = tiles_of(P::kValueDim, 32), kAlong = tiles_of(P::kKeys, 64);
  follow_prior_grid();
  const u64 warp = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32, plane = warp / (kAcross * kAlong);
  const int col = warp % kAcross * 32 + lane_id() % 8 * 4, key = warp / kAcross % kAlong * 64 + lane_id() / 8 * 16;
  const int batch = plane / P::kKVHeads, head = plane % P::kKVHeads;
  if (batch >= P::kBatch || col >= P::kValueDim || key >= P::kKeys) return;
  u32 rows[16], columns[4][4];
#pragma unroll
  for (int i = 0; i < 16; ++i) rows[i] = key + i < P::kKeys ? *reinterpret_cast<const u32*>(v + P::V::at(batch, head, key + i) + col) : 0;
#pragma unroll
  for (int q = 0; q < 4; ++q) {
#pragma unroll
    for (int c = 0; c < 4; c += 2) {
      const u32 zip = c ? 0x7362 : 0x5140;  // columns c and c+1 of two keys
      const u32 low = __byte_perm(rows[2 * q], rows[2 * q + 1], zip), high = __byte_perm(rows[8 + 2 * q], rows[9 + 2 * q], zip);
      columns[c][q] = __byte_perm(low, high, 0x5410), columns[c + 1][q] = __byte_perm(low, high, 0x7632);
    }
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    *reinterpret_cast<uint4*>(turned + Turned::at(batch, head, col + c) + key) = {columns[c][0], columns[c][1], columns[c][2], columns[c][3]};
  }
}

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
