// How sm90/gemm_epilogue.cuh stores a 16-bit matrix whose rows TMA cannot address.
#pragma once
#include "sm90/gemm_producer.cuh"

// copy_out has a warp write a chunk of staged store k from its slot. Neighbouring lanes take neighbouring
// columns, so an instruction touches two or three sectors, where the accumulators' own arrangement touches eight or more.
template <class Cfg, class Epilogue, int kRows> FG_INLINE void copy_out(const Epilogue& epilogue, int k, SwizzledTile<kRows> slot, Coord chunk) {
  using Index = typename Epilogue::Index;
  constexpr int kAtOnce = 4, kHalves = kPanelCols / 32;
#pragma unroll 1
  for (u32 top = 0; top < kRows; top += kAtOnce) {
    u16 bits[kAtOnce * kHalves];
#pragma unroll
    for (int i = 0; i < kAtOnce * kHalves; ++i) {
      asm volatile("ld.shared.b16 %0, [%1];" : "=h"(bits[i]) : "r"(slot.at(top + i / kHalves, lane_id()) ^ i % kHalves * 64) : "memory");
    }
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) {
      const u32 row = chunk.row + top + r, col = chunk.col + lane_id();
#pragma unroll
      for (int h = 0; h < kHalves; ++h) {
        u16* const to = epilogue.unaligned_at(k, Index(chunk.batch) * Cfg::kM + row, col + 32 * h);
        if (row < Cfg::kM && col + 32 * h < Cfg::kN) *to = bits[r * kHalves + h];
      }
    }
  }
}
