// The statistics of a norm in the epilogue of sm90/gemm.cuh, whose operand has replaced the accumulators.
//
// The tiles that span a row go to neighbouring blocks, at the same time. Each warp finds the sum of its part of a row,
// and the sum of squares about that part's mean. The parts meet in L2, where every block combines them in the same
// order (Chan et al.), so one exchange is as accurate as two passes. The grid need not be resident all at once.
#pragma once
#include "sm90/gemm_epilogue.cuh"

template <class Cfg, int kBands, bool kCentred> struct RowMoments {
  using Tiles = Producer<Cfg>;
  static constexpr u32 kParts = Tiles::kWorkTilesN, kRows = 2 * kBands;  // of a thread
  static constexpr u32 kLastCols = Cfg::kN - (kParts - 1) * Cfg::kTileN;
  static_assert(Cfg::kClusterN == 1 && Cfg::kRasterGroup == 1 && Tiles::kClusters % kParts == 0 && !Tiles::kStreams);

  // find gives each of this thread's rows its sum and centred sum of squares, or else its plain sum of squares alone.
  // The warp starts at `first`, has had `turn` tiles before, and will have more unless this is the last.
  template <int kAcc>
  static FG_INLINE void find(const Workspace& space, Coord first, u32 warp, u32 turn, bool last, const float (&acc)[kBands][kAcc],
                             float (&moments)[kRows][2]) {
    const u32 part = first.col / Cfg::kTileN;
    float2 own[kRows];
#pragma unroll
    for (u32 r = 0; r < kRows; ++r) own[r] = of_part(acc[r / 2], r % 2, part);
    if constexpr (kParts > 1) {
      constexpr u32 kPaddedM = Tiles::kWorkTilesM * Cfg::kClusterM * Cfg::kTileM;
      float2* const parts = reinterpret_cast<float2*>(space.partials) + (u64(first.batch) * kPaddedM + first.row + lane_id() / 4) * kParts;
      const auto of_row = [=](u32 r) { return parts + (r / 2 * kBoxRows + r % 2 * 8) * kParts; };
#pragma unroll
      for (u32 r = 0; r < kRows; ++r) {
        if (lane_id() % 4 == r % 4) __stcg(of_row(r) + part, own[r]);
      }
      meet(space.counters + (Tiles::cluster() / kParts * Cfg::kClusterM + Tiles::rank()) * 4 * Cfg::kConsumers + warp, turn, last);
      float2 all[kRows][kHeld];
#pragma unroll
      for (u32 i = 0; i < kRows * kHeld; ++i) all[i / kHeld][i % kHeld] = __ldcg(of_row(i / kHeld) + min(held(i % kHeld), kParts - 1));
#pragma unroll
      for (u32 r = 0; r < kRows; ++r) own[r] = combined(all[r]);
    }
#pragma unroll
    for (u32 r = 0; r < kRows; ++r) moments[r][0] = kCentred ? own[r].x : own[r].y, moments[r][1] = own[r].y;
  }

 private:
  static constexpr u32 kHeld = ceil_div(kParts, 4);  // the lanes of a quad deal out a row's parts
  static FG_INLINE u32 held(u32 h) { return 4 * h + lane_id() % 4; }
  static FG_INLINE u32 columns(u32 part) { return part + 1 < kParts ? Cfg::kTileN : kLastCols; }
  static FG_INLINE float mean(float sum, u32 part) { return sum * (part + 1 < kParts ? 1.0f / Cfg::kTileN : 1.0f / kLastCols); }

  static FG_INLINE float across_quad(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
  }

  // of_part takes the upper or lower of a thread's two rows in a band.
  template <int kAcc> static FG_INLINE float2 of_part(const float (&acc)[kAcc], u32 lower, u32 part) {
    const int inside = columns(part) - lane_id() % 4 * 2;
    const auto sum = [&](auto add) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < kAcc / 2; ++i) {
        if (i / 2 * 8 + 8 <= kLastCols || i / 2 * 8 + i % 2 < inside) sums[i % 2] = add(sums[i % 2], acc[i / 2 * 4 + lower * 2 + i % 2]);
      }
      return across_quad(sums[0] + sums[1]);
    };
    const float total = kCentred ? sum([](float s, float x) { return s + x; }) : 0, centre = mean(total, part);
    return {total, sum([=](float s, float x) { return fmaf(x - centre, x - centre, s); })};
  }

  static FG_INLINE float2 combined(const float2 (&parts)[kHeld]) {
    float total = 0, squares = 0;
#pragma unroll
    for (u32 h = 0; h < kHeld; ++h) total += held(h) < kParts ? parts[h].x : 0;
    total = across_quad(total);
#pragma unroll
    for (u32 h = 0; h < kHeld; ++h) {
      const float apart = kCentred ? mean(parts[h].x, held(h)) - total * (1.0f / Cfg::kN) : 0;
      squares += held(h) < kParts ? fmaf(columns(held(h)) * apart, apart, parts[h].y) : 0;
    }
    return {total, across_quad(squares)};
  }

  // Each warp counts once more when it has seen all arrive for their last tile, and the last of those wraps the counter to 0.
  static FG_INLINE void meet(u32* arrivals, u32 turn, bool last) {
    __syncwarp();
    if (lane_id() == 0) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
    u32 seen;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
    } while (__any_sync(~0u, seen < kParts * (turn + 1)));
    if (last && lane_id() == 0) asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(arrivals), "r"(kParts * (turn + 2) - 1) : "memory");
  }
};
