// Loops that transpose, or that reduce short runs down the columns. Body is generated.
//
// A thread takes a patch: one pack in each of kHeight rows. It reads along the
// rows, and a view that is contiguous down the columns gets kHeight elements at
// a time from its registers. A warp is kLanes patches wide, so that it fills
// whole sectors both ways, and a block is kWarps warps wide.
#pragma once
#include "reduce.cuh"

// reduce_down finds each column's reductions over the patches of a Column team, which lies within a warp.
template <class Column, int kHeight, class Body, class Index, class Real>
FG_INLINE void reduce_down(const Body& body, const typename Body::Loaded (&in)[kHeight], Index row, Index col, Real* reduced) {
  static_assert(Column::kParts == 1);
#pragma unroll
  for (int stage = 0; stage < Body::kStages; ++stage) {
    Real own[Body::kReductions][Body::kWidth];
    const auto each = [=](auto f) {
#pragma unroll
      for (int k = 0; k < Body::kReductions; ++k) {
#pragma unroll
        for (int i = 0; i < Body::kWidth; ++i) {
          if (Body::stage(k) == stage) f(k, i);
        }
      }
    };
#pragma unroll
    for (int h = 0; h < kHeight; ++h) {
      const auto out = body.compute(in[h], row + h, col, nullptr, nullptr, reduced);
      each([&](int k, int i) { own[k][i] = h ? fold(Body::is_max(k), own[k][i], out.row_term[k][i]) : out.row_term[k][i]; });
    }
    each([&](int k, int i) {
      Column::post(Body::is_max(k), own[k][i], static_cast<Real*>(nullptr));
      reduced[k * Body::kWidth + i] = own[k][i];
    });
  }
}

// in_patches runs the loop. Its reductions, if any, are over aligned runs of kSpan rows.
template <int kThreads, int kLanes, int kWarps, int kSpan, class Body> FG_INLINE void in_patches(const Body& body) {
  using Index = typename Body::Index;
  constexpr int kHeight = Body::kHeight;
  constexpr Index kTileWide = kLanes * kWarps * Body::kWidth, kTileTall = kThreads / (kLanes * kWarps) * kHeight;
  constexpr Index kTilesWide = (Body::kCols + kTileWide - 1) / kTileWide, kTilesTall = (Body::kRows + kTileTall - 1) / kTileTall;
  const Index lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  take_turns<kTilesWide * kTilesTall>(body, [&](Index tile, Peaks<Body>& peaks) {
    const Index left = tile % kTilesWide * kTileWide + (warp % kWarps * kLanes + lane % kLanes) * Body::kWidth;
    const Index top = tile / kTilesWide * kTileTall + (warp / kWarps * (32 / kLanes) + lane / kLanes) * kHeight;
    const bool inside = (Body::kCols % kTileWide == 0 || left < Body::kCols) && (Body::kRows % kTileTall == 0 || top < Body::kRows);
    const Index row = inside ? top : 0, col = inside ? left : 0;
    typename Body::Loaded in[kHeight];
#pragma unroll
    for (int h = 0; h < kHeight; ++h) in[h] = body.load(row + h, col);
    typename Body::Real reduced[slots(Body::kReductions) * Body::kWidth] = {};
    if constexpr (Body::kReductions > 0) reduce_down<Team<kSpan / kHeight, kLanes, kThreads>>(body, in, row, col, reduced);
    if (!inside) return;
    typename Body::Results out[kHeight];
#pragma unroll
    for (int h = 0; h < kHeight; ++h) {
      out[h] = body.compute(in[h], row + h, col, nullptr, nullptr, reduced);
      peaks.add(out[h]);
    }
    body.store_patch(out, row, col);
  });
}
