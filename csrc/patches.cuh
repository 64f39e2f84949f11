// Loops that transpose, or that reduce short runs down the columns. Body is generated.
//
// A thread takes a patch: one pack in each of kHeight rows. It reads along the
// rows, and a view that is contiguous down the columns gets kHeight elements at
// a time from its registers. A warp is kLanes patches wide, so that it fills
// whole sectors both ways, and a block is kWarps warps wide.
#pragma once
#include "reduce.cuh"

// Spans says what a loop's reductions cover. The first kDown are each over an aligned
// run of kRows rows, and the others over one of kCols columns.
template <int Down, int Rows, int Cols> struct Spans {
  static constexpr int kDown = Down, kRows = Rows, kCols = Cols;
};

// Reduced holds the reductions as each row of a patch sees them. The compiler keeps equal values once.
template <class Body> struct Reduced {
  using Real = typename Body::Real;
  static constexpr int kHeight = Body::kHeight, kWidth = Body::kWidth;
  Real of_row[kHeight][slots(Body::kReductions) * kWidth] = {};

  // spread reduces each of kGroups groups of kCount terms over a team that lies within a warp.
  template <class T, int kGroups, int kCount, class Term, class Result>
  static FG_INLINE void spread(bool is_max, Term term, Result result) {
    static_assert(T::kParts == 1);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Real x = term(group, 0);
#pragma unroll
      for (int n = 1; n < kCount; ++n) x = fold(is_max, x, term(group, n));
      T::post(is_max, x, static_cast<Real*>(nullptr));
#pragma unroll
      for (int n = 0; n < kCount; ++n) result(group, n) = x;
    }
  }

  template <class S, int kLanes, class Index>
  FG_INLINE void find(const Body& body, const typename Body::Loaded (&in)[kHeight], Index row, Index col) {
    using Column = Team<slots(S::kRows / kHeight), kLanes, 32>;
    using Row = Team<slots(S::kCols / kWidth), 1, 32>;
#pragma unroll
    for (int stage = 0; stage < Body::kStages; ++stage) {
      typename Body::Results out[kHeight];
#pragma unroll
      for (int h = 0; h < kHeight; ++h) out[h] = body.compute(in[h], row + h, col, nullptr, nullptr, of_row[h]);
#pragma unroll
      for (int k = 0; k < Body::kReductions; ++k) {
        if (Body::stage(k) != stage) continue;
        const auto term = [&](int h, int i) { return out[h].row_term[k][i]; };
        const auto result = [&](int h, int i) -> Real& { return of_row[h][k * kWidth + i]; };
        if (k < S::kDown) {
          spread<Column, kWidth, kHeight>(Body::is_max(k), [&](int i, int h) { return term(h, i); }, [&](int i, int h) -> Real& { return result(h, i); });
        } else {
          spread<Row, kHeight, kWidth>(Body::is_max(k), term, result);
        }
      }
    }
  }
};

template <int kThreads, int kLanes, int kWarps, class S, class Body> FG_INLINE void in_patches(const Body& body) {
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
    Reduced<Body> reduced;
    if constexpr (Body::kReductions > 0) reduced.template find<S, kLanes>(body, in, row, col);
    if (!inside) return;
    typename Body::Results out[kHeight];
#pragma unroll
    for (int h = 0; h < kHeight; ++h) {
      out[h] = body.compute(in[h], row + h, col, nullptr, nullptr, reduced.of_row[h]);
      peaks.add(out[h]);
    }
    body.store_patch(out, row, col);
  });
}
