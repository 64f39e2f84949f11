// A warp's GEMMs with 16 keys of E4M3, which it widens to bf16 in registers.
//
// That is exact. The other operand is split into as many bf16 parts as its own type
// needs: bf16 has float32's range, so no descale can make a part overflow or vanish.
#pragma once
#include "common/attention_problem.cuh"
#include "common/threads.cuh"
#include "sm80/mma.cuh"

namespace decode {

template <class T> constexpr int kParts = kSame<T, f32> ? 3 : kSame<T, f16> ? 2 : 1;

// widen4 widens four elements. The upper half of each result is the element as bf16.
FG_INLINE void widen4(u32 (&wide)[4], u32 word) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float2 pair = unpack2<f16>(widen2<e4m3>(u16(word >> 16 * i)));
    wide[2 * i] = __float_as_uint(pair.x), wide[2 * i + 1] = __float_as_uint(pair.y);
  }
}

FG_INLINE u32 upper_halves(u32 lo, u32 hi) { return __byte_perm(lo, hi, 0x7632); }

// A lane loads four neighbouring columns of a key, but mma gives it places 2q, 2q+1,
// 8+2q and 9+2q of the sum. query_place moves a query's columns to match.
FG_INLINE int query_place(int col) { return col / 16 * 16 + col / 2 % 2 * 8 + col / 4 % 4 * 2 + col % 2; }

// value_column is the column of element i of the accumulators, in which even and odd columns alternate.
FG_INLINE int value_column(int i) { return i / 8 * 16 + lane_id() % 4 * 4 + i % 2 * 2 + i / 4 % 2; }

// gemm_qk_fp8 sets scores to the product of the queries, a tile for each part, and the keys' transpose.
template <int Parts, class Queries, class Keys> FG_INLINE void gemm_qk_fp8(f32 (&scores)[8], const Queries (&queries)[Parts], const Keys& keys) {
  const int lane = lane_id();
  f32 lesser[8] = {};  // the tensor core truncates, so the small parts have their own sum
#pragma unroll
  for (int i = 0; i < 8; ++i) scores[i] = 0;
#pragma unroll
  for (int k = 0; k < Keys::kCols; k += 32) {
    u32 bytes[4];
    load_matrices(bytes, shared_address(&keys.at[lane % 16][k + lane / 16 * 16]));
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        u32 left[4], wide[4];
        load_matrices(left, shared_address(&queries[part].at[lane % 16][k + 16 * step + lane / 16 * 8]));
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          widen4(wide, bytes[2 * step + n]);
          add_16bit<bf16>((part ? lesser : scores) + 4 * n, left, upper_halves(wide[0], wide[1]), upper_halves(wide[2], wide[3]));
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 8 * (Parts > 1); ++i) scores[i] += lesser[i];
}

// gemm_pv_fp8 adds weights · values to acc_o.
template <int Parts, int Count, class Values> FG_INLINE void gemm_pv_fp8(f32 (&acc_o)[Count], const f32 (&weights)[8], const Values& values) {
  const int lane = lane_id();
  u32 left[Parts][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float2 rest{weights[2 * i], weights[2 * i + 1]};
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      const float2 taken = unpack2<bf16>(left[part][i] = pack2<bf16>(rest.x, rest.y));
      rest.x -= taken.x, rest.y -= taken.y;
    }
  }
#pragma unroll
  for (int col = 0; col < 2 * Count; col += 32) {
    u32 bytes[4];  // each holds two columns of two keys
    load_matrices<true>(bytes, shared_address(&values.at[lane % 16][col + lane / 16 * 16]));
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      u32 early[4], late[4];
      widen4(early, bytes[n / 2 * 2]), widen4(late, bytes[n / 2 * 2 + 1]);
      f32 *to = acc_o + col / 2 + 4 * n, tile[4] = {};
#pragma unroll
      for (int part = Parts - 1; part >= 0; --part) {
        add_16bit<bf16>(Parts > 2 ? tile : to, left[part], upper_halves(early[n % 2], early[2 + n % 2]), upper_halves(late[n % 2], late[2 + n % 2]));
      }
#pragma unroll
      for (int i = 0; i < 4 * (Parts > 2); ++i) to[i] += tile[i];
    }
  }
}

}  // namespace decode
