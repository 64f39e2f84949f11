// Sums down the columns of an epilogue of sm90/gemm.cuh, such as a batch norm's statistics.
//
// All the tiles of a block have the same columns, so their sums stay in registers until the kernel ends: each
// thread's own if there is room, and else each warp's. The block then leaves its total in the Workspace, and the last to do so
// adds up all in a fixed order, so results repeat exactly. No block waits for another.
#pragma once
#include "sm90/gemm_producer.cuh"

struct ColumnMoments {
  double mean, variance;
};

// moments_of is given the sums of some values and of their squares.
FG_INLINE ColumnMoments moments_of(const double* sums, double count) {
  const double mean = sums[0] * (1 / count), variance = sums[1] * (1 / count) - mean * mean;
  return {mean, variance < 0 ? 0 : variance};
}

template <class Cfg, class Epilogue> class ColumnSums {
  using Tiles = Producer<Cfg>;
  using Conv = typename Cfg::Conv;
  static constexpr int kSums = Epilogue::kColumnSums, kAcross = Cfg::kTileN / kPanelCols;
  static constexpr u32 kWarps = 4 * Cfg::kConsumers, kThreads = 32 * kWarps, kFloats = kSums * Cfg::kTileN;

 public:
  static constexpr u32 kBarrier = 5;

  // Terms are a thread's for the 16 columns that it has in a chunk.
  using Terms = float[kSums + 1][16];

  // collect takes pair n of a chunk. Even ones are in the thread's upper row, and odd ones below them.
  template <class Results> static FG_INLINE void collect(Terms& terms, int n, const Results& out, bool inside) {
    if constexpr (kSums > 0) {
#pragma unroll
      for (int i = 0; i < 2 * kSums; ++i) {
        const float term = inside ? out.column_term[i / 2][i % 2] : 0.0f;
        float& both = terms[i / 2][n / 2 * 2 + i % 2];
        both = n % 2 ? both + term : term;
      }
    }
  }

  FG_INLINE void add(int across, Terms& terms) {
#pragma unroll
    for (int k = 0; k < kSums; ++k) {
      if constexpr (!Conv::kSumsByThread) add_rows(terms[k]);
#pragma unroll
      for (int i = 0; i < kKept; ++i) sums[k][across][i] += terms[k][i];
    }
  }

  // store is called once by every consumer, after its last tile. room is a stage.
  FG_INLINE void store(const Epilogue& epilogue, const Workspace& space, u8* room, u32 warp) {
    if constexpr (kSums > 0) {
      static_assert(Cfg::kRasterGroup == 1 && Cfg::kSplitK == 1 && Cfg::kBatch == 1 && (Tiles::kStreams || Tiles::kClusters % Tiles::kWorkTilesN == 0));
      static_assert(kWarps * kFloats * sizeof(float) < Tiles::kStageBytes && kGroups * kFloats * sizeof(double) < Tiles::kStageBytes);
      if (Tiles::helps()) return;
      const Coord first = Tiles::tile_of(Tiles::first_work());
      const u32 down = Tiles::first_work() / Tiles::kWorkTilesN * Cfg::kClusterM + Tiles::rank() % Cfg::kClusterM;
      const u32 part = Conv::kFirstSumPart + down * (Tiles::kStreams ? Cfg::kStreamParts : 1) + Tiles::part();
      float* const partials = space.partial_sums + first.col * kSums * Conv::kSumParts;
      store_part(partials + part * kFloats, reinterpret_cast<float*>(room), warp);
      if (!arrives_last(space.counters + Conv::kSumCounters + first.col / Cfg::kTileN, reinterpret_cast<u32*>(room + Tiles::kStageBytes)[-1])) return;
      double* const of_group = reinterpret_cast<double*>(room);
      add_parts(of_group, reinterpret_cast<const float4*>(partials));
      named_sync(kBarrier, kThreads);
      for (u32 col = threadIdx.x; col < Cfg::kTileN && first.col + col < Cfg::kN; col += kThreads) {
        double totals[kSums] = {};
#pragma unroll
        for (int i = 0; i < kGroups * kSums; ++i) totals[i % kSums] += of_group[i * Cfg::kTileN + col];
        epilogue.store_column(first.col + col, totals);
      }
      __syncwarp();
      named_sync(kBarrier, kThreads);  // racecheck forgets that a warp which has exited passed the barrier above
    }
  }

 private:
  static constexpr int kKept = Conv::kSumsByThread ? 16 : 2;
  float sums[kSums + 1][kAcross][kKept] = {};

  // add_rows sums over a warp's rows, and leaves a lane the pair of columns with its number. In each round it keeps half of those it has.
  static FG_INLINE void add_rows(float (&x)[16]) {
    unrolled<0, 3>([&]<int round>() {
      constexpr int kHalf = 8 >> round;
      const bool upper = lane_id() & 2 * kHalf;
#pragma unroll
      for (int i = 0; i < kHalf; ++i) x[i] = (upper ? x[kHalf + i] : x[i]) + __shfl_xor_sync(~0u, upper ? x[i] : x[kHalf + i], 2 * kHalf);
    });
  }

  // The last block's threads form groups, each of which reads whole parts.
  static constexpr u32 kVectors = kSums > 0 ? kFloats / 4 : 1, kGroups = kThreads > kVectors ? kThreads / kVectors : 1;

  FG_INLINE void store_part(float* to, float* of_warp, u32 warp) {
    named_sync(kBarrier, kThreads);
#pragma unroll
    for (int i = 0; i < kSums * kAcross; ++i) {
      auto& pair = sums[i / kAcross][i % kAcross];
      if constexpr (Conv::kSumsByThread) add_rows(pair);
      reinterpret_cast<float2*>(of_warp + warp * kFloats + i * kPanelCols)[lane_id()] = {pair[0], pair[1]};
    }
    named_sync(kBarrier, kThreads);
    for (u32 i = threadIdx.x; i < kFloats; i += kThreads) {
      float sum = 0;
#pragma unroll
      for (u32 w = 0; w < kWarps; ++w) sum += of_warp[w * kFloats + i];
      __stcg(to + i, sum);
    }
  }

  static FG_INLINE bool arrives_last(u32* arrivals, u32& earlier) {
    named_sync(kBarrier, kThreads);
    if (threadIdx.x == 0) asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(arrivals), "n"(Conv::kSumParts - 1) : "memory");
    __syncwarp();
    named_sync(kBarrier, kThreads);
    return earlier == Conv::kSumParts - 1;
  }

  // add_parts sums in float32 what it loads at once, since conversions to float64 are slow.
  static FG_INLINE void add_parts(double* of_group, const float4* partials) {
    constexpr u32 kAtOnce = least(24, ceil_div(Conv::kSumParts, kGroups));
#pragma unroll 1
    for (u32 item = threadIdx.x; item < kGroups * kVectors; item += kThreads) {
      double total[4] = {};
#pragma unroll 1
      for (u32 first = item; first < Conv::kSumParts * kVectors; first += kAtOnce * kGroups * kVectors) {
        float4 x[kAtOnce] = {}, sum = {};
#pragma unroll
        for (u32 i = 0; i < kAtOnce; ++i) {
          const u32 at = first + i * kGroups * kVectors;
          if (at < Conv::kSumParts * kVectors) x[i] = __ldcg(partials + at);
        }
#pragma unroll
        for (u32 i = 0; i < kAtOnce; ++i) sum.x += x[i].x, sum.y += x[i].y, sum.z += x[i].z, sum.w += x[i].w;
        total[0] += sum.x, total[1] += sum.y, total[2] += sum.z, total[3] += sum.w;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) of_group[4 * item + i] = total[i];
    }
  }
};
