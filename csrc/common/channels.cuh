// Loops over tall matrices whose columns are channels, such as a batch norm's on channels-last images. Body is generated.
//
// A thread keeps one pack of columns while it goes down the rows, so whatever depends on the column alone is loaded
// and computed once, and stays in registers. Sums have one order, and results repeat exactly.
#pragma once
#include "common/absmax.cuh"
#include "common/grid.cuh"
#include "common/sums.cuh"

// Channels shapes a block as kGroups rows of kLanes packs, with any further threads idle. A band is kHeld times those rows,
// and a block takes every kSlabs-th. If kBackwards it starts with the last, which the kernel before it has left in the L2 cache.
// Bit k of kMoments asks for the moments of column term k, in place of its sum.
template <int Threads, int Lanes, int Held, u32 Slabs, u32 Moments, bool Backwards> struct Channels {
  static constexpr int kThreads = Threads, kLanes = Lanes, kGroups = Threads / Lanes, kHeld = Held;
  static constexpr u32 kSlabs = Slabs, kMoments = Moments;
  static constexpr bool kBackwards = Backwards;
};

// ChannelSums is a thread's share of the sums under one pack. For moments it sums the distances from
// its own first value, and their squares, so that a large mean cancels nothing.
template <class Body, class L> struct ChannelSums {
  using Real = typename Body::Real;
  using Index = typename Body::Index;
  static constexpr int kSums = slots(Body::kColumnSums), kWidth = Body::kWidth, kTile = L::kLanes * kWidth;
  Real sum[kSums][kWidth] = {}, squares[kSums][kWidth] = {}, origin[kSums][kWidth];
  u32 count = 0;

  static FG_INLINE constexpr bool is_moments(int k) { return L::kMoments >> k & 1; }

  // NVRTC's memcpy would copy only the first row of these arrays.
  FG_INLINE void start(const typename Body::Results& out) {
    if constexpr (L::kMoments != 0) {
#pragma unroll
      for (int k = 0; k < kSums; ++k) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) origin[k][i] = out.column_term[k][i];
      }
    }
  }

  FG_INLINE void add(const typename Body::Results& out) {
    if constexpr (Body::kColumnSums > 0) {
      ++count;
#pragma unroll
      for (int k = 0; k < kSums; ++k) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const Real x = is_moments(k) ? out.column_term[k][i] - origin[k][i] : out.column_term[k][i];
          sum[k][i] = plus(sum[k][i], x);
          if (is_moments(k)) squares[k][i] += x * x;
        }
      }
    }
  }

  // store joins the block's groups. A sum goes to the slab's row of its store. Moments take three rows, kSlabs
  // apart: the mean, the sum of squared distances from it, and the count.
  FG_INLINE void store(const Body& body, Index slab, Index first_col, u32 group, u32 lane) const {
    if constexpr (Body::kColumnSums > 0) {
      __shared__ Real totals[L::kGroups][kTile], spreads[L::kMoments ? L::kGroups : 1][kTile], counts[L::kGroups];
#pragma unroll
      for (int k = 0; k < kSums; ++k) {
        if (k > 0) __syncthreads();
        if (group < L::kGroups) post(k, totals[group] + lane * kWidth, spreads[is_moments(k) ? group : 0] + lane * kWidth);
        if (group < L::kGroups && lane == 0 && is_moments(k)) counts[group] = count;
        __syncthreads();
        for (u32 j = threadIdx.x; j < kTile && first_col + j < Body::kCols; j += L::kThreads) {
          Real total = 0, rows = 0, spread = 0;
#pragma unroll 8
          for (int g = 0; g < L::kGroups; ++g) {
            total = plus(total, is_moments(k) ? counts[g] * (totals[g][j] - totals[0][j]) : totals[g][j]);
            if (is_moments(k)) rows += counts[g];
          }
          if (is_moments(k)) {
            total = totals[0][j] + total / rows;
#pragma unroll 8
            for (int g = 0; g < L::kGroups; ++g) spread += spreads[g][j] + counts[g] * (totals[g][j] - total) * (totals[g][j] - total);
            body.store_sum(k, L::kSlabs + slab, first_col + j, spread);
            body.store_sum(k, 2 * L::kSlabs + slab, first_col + j, rows);
          }
          body.store_sum(k, slab, first_col + j, total);
        }
      }
    }
  }

  // post gives the thread's sums, or its means and its sums of squared distances from those.
  FG_INLINE void post(int k, Real* totals, Real* spreads) const {
    const Real share = count > 0 ? Real(1) / count : 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      totals[i] = is_moments(k) ? origin[k][i] + sum[k][i] * share : sum[k][i];
      if (is_moments(k)) spreads[i] = squares[k][i] - sum[k][i] * share * sum[k][i];
    }
  }
};

// by_channels runs a loop with no row reduction. Every slab must have a band.
template <class L, class Body> FG_INLINE void by_channels(const Body& body) {
  using Index = typename Body::Index;
  constexpr Index kTile = L::kLanes * Body::kWidth, kTiles = (Body::kCols + kTile - 1) / kTile;
  constexpr Index kBand = L::kGroups * L::kHeld, kBands = (Body::kRows + kBand - 1) / kBand;
  static_assert(L::kSlabs <= kBands);
  const u32 group = threadIdx.x / L::kLanes, lane = threadIdx.x % L::kLanes;
  const Index slab = blockIdx.x / kTiles, first_col = blockIdx.x % kTiles * kTile, own = first_col + lane * Body::kWidth;
  const bool inside = (Body::kCols % kTile == 0 || own < Body::kCols) && (L::kThreads % L::kLanes == 0 || group < L::kGroups);
  const Index col = inside ? own : 0;
  const auto top = [=](Index band) { return (L::kBackwards ? kBands - 1 - band : band) * kBand + (inside ? group : 0); };
  // A row beyond the last reads that one, which keeps the loads free of branches.
  const auto valid = [](Index row) { return Body::kRows % kBand == 0 || row < Body::kRows ? row : Body::kRows - 1; };

  ChannelSums<Body, L> sums;
  Amaxes<Body> amaxes;
  typename Body::Loaded in[L::kHeld];
#pragma unroll
  for (int h = 0; h < L::kHeld; ++h) in[h] = body.load(valid(top(slab) + h * L::kGroups), col);
  sums.start(body.compute(in[0], valid(top(slab)), col));
#pragma unroll 1
  for (Index band = slab; band < kBands; band += L::kSlabs) {
#pragma unroll
    for (int h = 0; h < L::kHeld; ++h) {
      const Index row = top(band) + h * L::kGroups;
      const auto out = body.compute(in[h], valid(row), col);
      // The next band's load is in flight while the rest of this one is computed.
      if (band + L::kSlabs < kBands) body.load_row(in[h], valid(top(band + L::kSlabs) + h * L::kGroups), col);
      if (row != valid(row)) continue;
      sums.add(out);
      if (!inside) continue;
      body.store(out, row, col);
      amaxes.add(out);
    }
  }
  sums.store(body, slab, first_col, group, lane);
  amaxes.store_by_blocks(body);
}
