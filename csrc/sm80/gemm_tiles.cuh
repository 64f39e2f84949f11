// How the portable GEMM moves its operands from any view to shared memory.
//
// An operand has an outer axis (the rows of A, the columns of B) and a depth
// (K). Its struct is generated:
//
//   using Element, Index;
//   static constexpr Index kExtent;  // of the outer axis
//   static constexpr bool kKMajor;   // neighbours in memory differ in depth
//   static constexpr int kRun;       // that many neighbours make one aligned load
//   static constexpr int kRest;      // if not 0, the last run along K has so many, and then padding
//   const Element* base;
//   static Index batch(Index), outer(Index), depth(Index);  // offsets, which add up
//   static constexpr bool kScaled;   // MXFP8: Scales is then such a struct too, with a depth of K/32
//   Scales scales;
//
// FP8 elements become bf16 on their way to a tile, times their scale. That is exact.
#pragma once
#include "common/grid.cuh"
#include "common/pack.cuh"

constexpr int kGemmThreads = 256;

// Tile holds kOuter × kDepth elements, with depth innermost if kKMajor. Lines are
// padded by 16 bytes, which spreads them over the banks and keeps them aligned.
template <class T, int kOuter, int kDepth, bool KMajor> struct alignas(16) Tile {
  static constexpr bool kKMajor = KMajor;
  static constexpr int kPitch = (kKMajor ? kDepth : kOuter) + 16 / sizeof(T);
  T element[(kKMajor ? kOuter : kDepth) * kPitch];
  static FG_INLINE u32 at(u32 outer, u32 depth) { return kKMajor ? outer * kPitch + depth : depth * kPitch + outer; }
};

// Fetcher carries one thread's part of each tile, through registers, so that the
// next tile is on its way while this one is multiplied.
template <class Operand, int kOuter, int kDepth> struct Fetcher {
  using T = typename Operand::Element;
  using Index = typename Operand::Index;
  static constexpr bool kKMajor = Operand::kKMajor;
  static constexpr int kRun = Operand::kRun;
  static constexpr int kLinePacks = (kKMajor ? kDepth : kOuter) / kRun, kLines = kKMajor ? kOuter : kDepth;
  static constexpr int kStep = kGemmThreads / kLinePacks, kPacks = (kLines + kStep - 1) / kStep;

  const T* base;
  Index start[kKMajor ? kPacks : 1];  // the batch and outer offsets, which never change
  Pack<T, kRun> held[kPacks];
  bool ragged;  // those packs end in padding
  static constexpr int kPackScales = kKMajor ? 1 : kRun;
  const e8m0* scales;
  Index scales_start[kKMajor ? kPacks : kRun];
  e8m0 held_scales[kPacks][kPackScales];

  static FG_INLINE u32 line(int p) { return threadIdx.x / kLinePacks + p * kStep; }
  static FG_INLINE u32 place() { return threadIdx.x % kLinePacks * kRun; }
  static FG_INLINE u32 outer(int p) { return kKMajor ? line(p) : place(); }
  static FG_INLINE u32 depth(int p) { return kKMajor ? place() : line(p); }
  static FG_INLINE bool needed(int p) { return kStep <= kLines || line(p) < kLines; }

  // Beyond its extent an operand repeats its first line: those accumulators are never stored.
  FG_INLINE Fetcher(const Operand& operand, Index batch, Index first) : base(operand.base) {
#pragma unroll
    for (int p = 0; p < (kKMajor ? kPacks : 1); ++p) {
      const Index i = first + outer(p);
      start[p] = Operand::batch(batch) + Operand::outer(i < Operand::kExtent ? i : 0);
    }
    if constexpr (Operand::kScaled) {
      scales = operand.scales.base;
#pragma unroll
      for (int j = 0; j < (kKMajor ? kPacks : kRun); ++j) {
        const Index i = first + (kKMajor ? outer(j) : outer(0) + j);
        scales_start[j] = Operand::Scales::batch(batch) + Operand::Scales::outer(i < Operand::kExtent ? i : 0);
      }
    }
  }

  // fetch reads the tile at depth `first`, with zeros from `end` on.
  FG_INLINE void fetch(Index first, Index end) {
    ragged = Operand::kRest > 0 && first + depth(0) + kRun > end;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Index k = first + depth(p), offset = start[kKMajor ? p : 0] + Operand::depth(k);
      held[p] = {};
      if (k < end && needed(p)) held[p] = load_pack<kRun, kRun>(base, [=](int) { return offset; });
      if constexpr (Operand::kScaled) {
#pragma unroll
        for (int j = 0; j < kPackScales; ++j) {
          held_scales[p][j] = k < end ? scales[Index(scales_start[kKMajor ? p : j] + Operand::Scales::depth(k / 32))] : e8m0{};
        }
      }
    }
  }

  // without_padding is not part of fetch, which would then wait for its loads.
  FG_INLINE Pack<T, kRun> without_padding(int p) const {
    if constexpr (Operand::kRest == 0) return held[p];
    Pack<T, kRun> pack;
#pragma unroll
    for (int i = 0; i < kRun; ++i) pack.set_raw(i, i < Operand::kRest || !ragged ? held[p].raw(i) : T{});
    return pack;
  }

  FG_INLINE auto expanded(int p) const {
    const Pack<T, kRun> pack = without_padding(p);
    if constexpr (kFP8<T>) {
      float values[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        values[i] = pack.template get<float>(i);
        if constexpr (Operand::kScaled) values[i] *= cast<float>(held_scales[p][i % kPackScales]);
      }
      Pack<bf16, kRun> wide;
      wide.set(values);
      return wide;
    } else {
      return pack;
    }
  }

  template <class Tile> FG_INLINE void put(Tile& tile) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!needed(p)) continue;
      store_pack<kRun, Tile::kKMajor == kKMajor ? kRun : 1>(tile.element, expanded(p), [=](int i) {
        return kKMajor ? Tile::at(outer(p), depth(p) + i) : Tile::at(outer(p) + i, depth(p));
      });
    }
  }
};

// AccumulatorTile passes a block's results from the threads that accumulated them to those that store them.
template <class Real, int kM, int kN> using AccumulatorTile = Tile<Real, kM, kN, true>;
