// The epilogue of the Hopper backward: it scales, rounds and stores a gradient.
#pragma once
#include "common/attention_operands.cuh"
#include "common/threads.cuh"

// store_rows writes factor × a warp's 16 rows of an accumulator, from (row, col)
// on, clipped to Rows × Cols. The four threads of a row trade pairs first, so
// that each stores 16 bytes. met gives the other side's rows that a row meets.
template <class C, class Layout, int Rows, int Cols, class Elem, int N, class Met>
FG_INLINE void store_rows(Elem* head, int row, int col, const float (&acc)[N], float factor, Met met) {
  const u32 quarter = lane_id() % 4;
  row += lane_id() / 4, col += 8 * quarter;
  Elem* const at = head + Layout::at(0, 0, row) + col;
  const bool masked[2] = {kClearsMaskedRows<C> && met(row).empty(), kClearsMaskedRows<C> && met(row + 8).empty()};
#pragma unroll
  for (int i = 0; i < N; i += 16) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = pack2<Elem>(factor * acc[i + 4 * j + 2 * half], factor * acc[i + 4 * j + 2 * half + 1]);
#pragma unroll
      for (int bit = 1; bit <= 2; ++bit) {
        const bool upper = quarter & bit;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (j & bit) continue;
          const u32 got = __shfl_xor_sync(kAllLanes, upper ? pairs[j] : pairs[j + bit], bit);
          pairs[j] = upper ? got : pairs[j], pairs[j + bit] = upper ? pairs[j + bit] : got;
        }
      }
      if (u32(row + 8 * half) < Rows && (Cols % 64 == 0 || col + 2 * i < Cols)) {
        *reinterpret_cast<uint4*>(at + 8 * half * Layout::kRow + 2 * i) = masked[half] ? uint4{} : uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
}
