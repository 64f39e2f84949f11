// GEMMs of one warp on the tensor cores of sm_80 and later, for every
// element type, from padded tiles in shared memory. Accumulators are 16 rows high,
// in the layout that common/attention_fragment.cuh describes.
//
// Float32 keeps its accuracy by splitting each operand into two TF32 numbers and
// taking three of the four products. The tensor core truncates as it sums, so
// the two small products have their own sum, and no sum runs past one tile.
// An infinite operand makes that sum NaN, and the large product alone then stands.
#pragma once
#include "common/attention_problem.cuh"
#include "sm80/attention_tile.cuh"
#include "sm80/mma.cuh"

// Terms holds terms 2(l%4) and 2(l%4)+1 of eight, for lane l. The instruction
// numbers them otherwise, but a sum has no order, and this one lets the accumulators of
// one GEMM serve as terms of the next. add(d, small, upper, lower, b) adds a
// GEMM of 16 × 8 by 8 × 8 to d[0..3] + small[0..3].
template <class T, bool TF32> struct Terms;

template <bool TF32> struct Terms<f32, TF32> {
  u32 high[2], low[2];

  Terms() = default;
  FG_INLINE Terms(f32 first, f32 second) { split(0, first), split(1, second); }

  template <bool kSwapped = false> static FG_INLINE void add(f32* d, f32* small, const Terms& upper, const Terms& lower, const Terms& b) {
    if constexpr (!TF32) {
      if constexpr (!kSwapped) mma(small, upper.low, lower.low, b.high);
      mma(small, upper.high, lower.high, b.low);
      if constexpr (kSwapped) mma(small, upper.low, lower.low, b.high);
    }
    mma(d, upper.high, lower.high, b.high);
  }

 private:
  FG_INLINE void split(int i, f32 x) {
    // The tensor core drops the low bits. Growing x by half a unit of TF32, on average, makes
    // that a rounding, at half the cost of cvt.rna. Towards zero, the product never overflows.
    high[i] = __float_as_uint(__fmul_rz(x, 1.00035f));
    if constexpr (!TF32) low[i] = __float_as_uint(x - __uint_as_float(high[i] &= 0xffffe000));
  }

  static FG_INLINE void mma(f32* d, const u32* upper, const u32* lower, const u32* b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]));
  }
};

template <bool TF32> struct Terms<f64, TF32> {
  f64 value[2];

  Terms() = default;
  FG_INLINE Terms(f64 first, f64 second) : value{first, second} {}

  template <bool = false> static FG_INLINE void add(f64* d, f64*, const Terms& upper, const Terms& lower, const Terms& b) {
#pragma unroll
    for (int i = 0; i < 2; ++i) mma(d, upper.value[i], b.value[i]), mma(d + 2, lower.value[i], b.value[i]);
  }

 private:
  static FG_INLINE void mma(f64* d, f64 a, f64 b) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};" : "+d"(d[0]), "+d"(d[1]) : "d"(a), "d"(b));
  }
};

// total joins the two sums of a split product.
FG_INLINE f32 total(f32 large, f32 small) { return fabs(large) < infinity<f32>() ? large + small : large; }

// gemm_nt sets d to rows [row, row+16) of a, times the transpose of b. With
// kSwapped it sums in the order of b·aᵀ, and so gives the same bits.
template <class P, bool kSwapped = false, class Real, int Count, class A, class B>
FG_INLINE void gemm_nt(Real (&d)[Count], const A& a, int row, const B& b) {
  using T = typename P::Elem;
  const int lane = lane_id();
#pragma unroll
  for (int i = 0; i < Count; ++i) d[i] = 0;
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int k = 0; k < A::kCols; k += 16) {
      u32 left[4], right[4];
      load_matrices(left, shared_address(&a.at[row + lane % 16][k + lane / 16 * 8]));
#pragma unroll
      for (int n = 0; n < 2 * Count; n += 16) {
        load_matrices(right, shared_address(&b.at[n + lane % 8 + lane / 16 * 8][k + lane / 8 % 2 * 8]));
        add_16bit<T>(d + n / 2, left, right[0], right[1]);
        add_16bit<T>(d + n / 2 + 4, left, right[2], right[3]);
      }
    }
  } else {
    using Part = Terms<T, P::kTF32>;
    Real small[Count] = {};
#pragma unroll 4
    for (int k = 0; k < A::kCols; k += 8) {
      const auto terms = [&](const T* line) {
        const auto pair = *reinterpret_cast<const Two<T>*>(line + k + lane % 4 * 2);
        return Part(pair.first, pair.second);
      };
      const Part upper = terms(a.at[row + lane / 4]), lower = terms(a.at[row + lane / 4 + 8]);
#pragma unroll
      for (int n = 0; n < 2 * Count; n += 8) Part::template add<kSwapped>(d + n / 2, small + n / 2, upper, lower, terms(b.at[n + lane / 4]));
    }
    if constexpr (kSame<T, f32> && !P::kTF32) {
#pragma unroll
      for (int i = 0; i < Count; ++i) d[i] = total(d[i], small[i]);
    }
  }
}

// gemm_rs adds a · b to d, where a is in registers, as the accumulators of an earlier GEMM.
template <class P, class Real, int Count, int Depth, class B>
FG_INLINE void gemm_rs(Real (&d)[Count], const Real (&a)[Depth], const B& b) {
  using T = typename P::Elem;
  const int lane = lane_id();
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int k = 0; k < 2 * Depth; k += 16) {
      u32 left[4], right[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) left[i] = pack2<T>(a[k / 2 + 2 * i], a[k / 2 + 2 * i + 1]);
#pragma unroll
      for (int n = 0; n < 2 * Count; n += 16) {
        load_matrices<true>(right, shared_address(&b.at[k + lane % 16][n + lane / 16 * 8]));
        add_16bit<T>(d + n / 2, left, right[0], right[1]);
        add_16bit<T>(d + n / 2 + 4, left, right[2], right[3]);
      }
    }
  } else {
    using Part = Terms<T, P::kTF32>;
    constexpr bool kSplit = kSame<T, f32> && !P::kTF32;
    Part left[Depth / 2];
#pragma unroll
    for (int i = 0; i < Depth / 2; ++i) left[i] = Part(a[2 * i], a[2 * i + 1]);
#pragma unroll
    for (int n = 0; n < 2 * Count; n += 8) {
      Real large[4] = {}, small[4] = {};
#pragma unroll
      for (int k = 0; k < 2 * Depth; k += 8) {
        const int row = k + lane % 4 * 2, col = n + lane / 4;
        Part::add(kSplit ? large : d + n / 2, small, left[k / 4], left[k / 4 + 1], Part(b.at[row][col], b.at[row + 1][col]));
      }
      if constexpr (kSplit) {
#pragma unroll
        for (int i = 0; i < 4; ++i) d[n / 2 + i] += total(large[i], small[i]);
      }
    }
  }
}
