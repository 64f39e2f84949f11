// The ways in which the portable GEMM multiplies tiles. A core holds one
// thread's share of a block's kM × kN accumulators.
#pragma once
#include "sm80/mma.cuh"
#include "sm80/gemm_tiles.cuh"

// FmaCore uses ordinary arithmetic, on any element type. Threads form a 16 × 16
// grid. Each owns short runs of rows and of columns, spaced so that a warp reads
// consecutive runs from shared memory.
template <class T, class Real, int kM, int kN, int kDepth> struct FmaCore {
  template <class Operand, int kOuter> using TileOf = Tile<T, kOuter, kDepth, false>;

  template <int kOuter> struct Share {
    static constexpr int kCount = kOuter / 16, kRun = least(kCount, least(4, int(16 / sizeof(T))));
    static FG_INLINE u32 at(u32 thread, int i) { return (i / kRun * 16 + thread) * kRun + i % kRun; }
    template <class Tile> static FG_INLINE Pack<T, kCount> read(const Tile& tile, u32 thread, int k) {
      return load_pack<kCount, kRun>(tile.element, [=](int i) { return Tile::at(at(thread, i), k); });
    }
  };
  using Rows = Share<kM>;
  using Cols = Share<kN>;
  static FG_INLINE u32 down() { return threadIdx.x / 16; }
  static FG_INLINE u32 over() { return threadIdx.x % 16; }

  Real acc[Rows::kCount][Cols::kCount] = {};

  template <class A, class B> FG_INLINE void multiply(const A& a, const B& b) {
#pragma unroll 8
    for (int k = 0; k < kDepth; ++k) {
      const auto left = Rows::read(a, down(), k);
      const auto right = Cols::read(b, over(), k);
#pragma unroll
      for (int i = 0; i < Rows::kCount; ++i) {
#pragma unroll
        for (int j = 0; j < Cols::kCount; ++j) acc[i][j] += left.template get<Real>(i) * right.template get<Real>(j);
      }
    }
  }

  FG_INLINE void write(AccumulatorTile<Real, kM, kN>& out) const {
#pragma unroll
    for (int i = 0; i < Rows::kCount; ++i) {
#pragma unroll
      for (int j = 0; j < Cols::kCount; ++j) out.element[out.at(Rows::at(down(), i), Cols::at(over(), j))] = acc[i][j];
    }
  }
};

// WarpTiles is the accumulators of the tensor cores. Warps form a 2 × 4 grid.
template <class Real, int kM, int kN> struct WarpTiles {
  static constexpr int kDown = kM / 2 / 16, kOver = kN / 4 / 8;
  static FG_INLINE u32 top() { return threadIdx.x / 32 % 2 * (kM / 2); }
  static FG_INLINE u32 left() { return threadIdx.x / 64 * (kN / 4); }

  Real acc[kDown][kOver][4] = {};

  FG_INLINE void write(AccumulatorTile<Real, kM, kN>& out) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kOver; ++j) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          out.element[out.at(top() + 16 * i + e / 2 * 8 + lane_id() / 4, left() + 8 * j + lane_id() % 4 * 2 + e % 2)] = acc[i][j][e];
        }
      }
    }
  }
};

// MmaCore uses the tensor cores, on 16-bit elements. Tiles keep their operand's orientation, since ldmatrix can transpose.
template <class T, class Real, int kM, int kN, int kDepth> struct MmaCore : WarpTiles<Real, kM, kN> {
  static_assert(kDepth == 32 && kSame<Real, f32>, "one ldmatrix of B covers a depth of 32");
  template <class Operand, int kOuter> using TileOf = Tile<T, kOuter, kDepth, Operand::kKMajor>;
  using Warp = WarpTiles<Real, kM, kN>;
  using Warp::acc, Warp::kDown, Warp::kOver, Warp::left, Warp::top;

  // read loads four 8 × 8 matrices; each group of eight lanes passes the corner of one.
  template <class Tile> static FG_INLINE void read(u32 (&r)[4], const Tile& tile, u32 outer, u32 depth) {
    const u32 at = Tile::at(outer, depth) + lane_id() % 8 * Tile::kPitch;
    load_matrices<!Tile::kKMajor>(r, shared_address(tile.element + at));
  }

  template <class A, class B> FG_INLINE void multiply(const A& a, const B& b) {
    const u32 matrix = lane_id() / 8;
    u32 right[kOver][4];
#pragma unroll
    for (int j = 0; j < kOver; ++j) read(right[j], b, left() + 8 * j, 8 * matrix);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        u32 rows[4];
        read(rows, a, top() + 16 * i + matrix % 2 * 8, 16 * half + matrix / 2 * 8);
#pragma unroll
        for (int j = 0; j < kOver; ++j) add_16bit<T>(acc[i][j], rows, right[j][2 * half], right[j][2 * half + 1]);
      }
    }
  }
};

// Float64Core uses them on float64, which they round as FMAs do.
template <class T, class Real, int kM, int kN, int kDepth> struct Float64Core : WarpTiles<Real, kM, kN> {
  template <class Operand, int kOuter> using TileOf = Tile<T, kOuter, kDepth, Operand::kKMajor>;
  using Warp = WarpTiles<Real, kM, kN>;
  using Warp::acc, Warp::kDown, Warp::kOver, Warp::left, Warp::top;

  // Of a block of 8 × 8, a lane reads two neighbours along K, and gives one to each of two instructions.
  template <class Tile> static FG_INLINE Pack<T, 2> read(const Tile& tile, u32 outer, u32 depth) {
    return load_pack<2, Tile::kKMajor ? 2 : 1>(tile.element, [=](int i) { return Tile::at(outer + lane_id() / 4, depth + lane_id() % 4 * 2 + i); });
  }

  // add adds a (16 × 4) · b (4 × 8) to d.
  static FG_INLINE void add(Real (&d)[4], T upper, T lower, T b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3]) : "d"(upper), "d"(lower), "d"(b));
#else
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};" : "+d"(d[i]), "+d"(d[i + 1]) : "d"(i ? lower : upper), "d"(b));
    }
#endif
  }

  template <class A, class B> FG_INLINE void multiply(const A& a, const B& b) {
#pragma unroll
    for (int k = 0; k < kDepth; k += 8) {
      Pack<T, 2> right[kOver];
#pragma unroll
      for (int j = 0; j < kOver; ++j) right[j] = read(b, left() + 8 * j, k);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const Pack<T, 2> upper = read(a, top() + 16 * i, k), lower = read(a, top() + 16 * i + 8, k);
#pragma unroll
        for (int j = 0; j < 2 * kOver; ++j) add(acc[i][j % kOver], upper.raw(j / kOver), lower.raw(j / kOver), right[j % kOver].raw(j / kOver));
      }
    }
  }
};
