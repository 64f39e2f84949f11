// epilogue(A·B, A·B2) for sm_80 and later, on operands in any view: with
// overlapping windows it is a convolution that never stores its patches.
//
// A block accumulates one kM × kN tile, over one of kSplits ranges of K. The epilogue
// sees the ranges as further batch entries. P is generated:
//
//   using Index, Core;
//   static constexpr Index kBatch, kRows, kCols, kK, kSplits, kSplitDepth;
//   static constexpr int kM, kN, kDepth, kSharedBytes;
//   static constexpr bool kDual;
//   static constexpr bool kAcross;  // the epilogue's memory is contiguous along rows
#pragma once
#include "common/absmax.cuh"
#include "sm80/gemm_cores.cuh"

template <class P, class A, class B, class B2, class Real> union GemmStorage {
  struct Stage {
    typename P::Core::template TileOf<A, P::kM> a;
    typename P::Core::template TileOf<B, P::kN> b;
    typename P::Core::template TileOf<B2, P::kDual ? P::kN : 8> b2;
  } stage[2];
  AccumulatorTile<Real, P::kM, P::kN> acc[P::kDual ? 2 : 1];
};

// finish_tile runs the epilogue on the tile whose corner is (top, left) in batch entry `entry`.
template <class P, class Epilogue, class AccumulatorTile, class Index>
FG_INLINE void finish_tile(const Epilogue& epilogue, const AccumulatorTile* acc, Index entry, Index top, Index left) {
  using Real = typename Epilogue::Real;
  constexpr int kWidth = Epilogue::kWidth, kPacks = P::kN / kWidth;
  Amaxes<Epilogue> amaxes;
#pragma unroll 2
  for (u32 p = threadIdx.x; p < P::kM * kPacks; p += kGemmThreads) {
    const u32 down = P::kAcross ? p % P::kM : p / kPacks, over = (P::kAcross ? p / P::kM : p % kPacks) * kWidth;
    if (top + down >= P::kRows || left + over >= P::kCols) continue;
    const typename Epilogue::Index row = entry * P::kRows + top + down, col = left + over;
    const auto read = [=](const AccumulatorTile& from) {
      return load_pack<kWidth, least(kWidth, int(16 / sizeof(Real)))>(from.element, [=](int i) { return AccumulatorTile::at(down, over + i); });
    };
    const auto first = read(acc[0]), second = read(acc[P::kDual]);
    const auto results = epilogue.compute(epilogue.load(row, col), row, col, first.element, second.element);
    epilogue.store(results, row, col);
    amaxes.add(results);
  }
  amaxes.store_by_blocks(epilogue);
}

template <class P, class A, class B, class B2, class Epilogue>
FG_INLINE void portable_gemm(const A& a, const B& b, const B2& b2, const Epilogue& epilogue) {
  using Index = typename P::Index;
  using Storage = GemmStorage<P, A, B, B2, typename Epilogue::Real>;
  static_assert(sizeof(Storage) <= P::kSharedBytes, "the launch gives too little shared memory");
  auto& shared = shared_storage<Storage>();

  constexpr Index kTilesDown = (P::kRows + P::kM - 1) / P::kM, kTilesOver = (P::kCols + P::kN - 1) / P::kN;
  const Index left = blockIdx.x % kTilesOver * P::kN, top = blockIdx.x / kTilesOver % kTilesDown * P::kM;
  const Index entry = blockIdx.x / (kTilesOver * kTilesDown), batch = entry % P::kBatch;
  const Index begin = P::kSplits > 1 ? entry / P::kBatch * P::kSplitDepth : 0, end = least(begin + P::kSplitDepth, P::kK);

  Fetcher<A, P::kM, P::kDepth> from_a(a, batch, top);
  Fetcher<B, P::kN, P::kDepth> from_b(b, batch, left);
  Fetcher<B2, P::kN, P::kDepth> from_b2(b2, batch, left);
  const auto fetch = [&](Index k) {
    from_a.fetch(k, end);
    from_b.fetch(k, end);
    if constexpr (P::kDual) from_b2.fetch(k, end);
  };

  // One barrier a step is enough: a stage is refilled two steps after it was
  // read, and every thread has passed the barrier in between.
  typename P::Core first, second;
  fetch(begin);
#pragma unroll 1
  for (Index k = begin, step = 0; k < end; k += P::kDepth, ++step) {
    auto& stage = shared.stage[step % 2];
    from_a.put(stage.a);
    from_b.put(stage.b);
    if constexpr (P::kDual) from_b2.put(stage.b2);
    __syncthreads();
    fetch(k + P::kDepth);
    first.multiply(stage.a, stage.b);
    if constexpr (P::kDual) second.multiply(stage.a, stage.b2);
  }

  __syncthreads();
  first.write(shared.acc[0]);
  if constexpr (P::kDual) second.write(shared.acc[1]);
  __syncthreads();
  finish_tile<P>(epilogue, shared.acc, entry, top, left);
}
