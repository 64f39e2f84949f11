// What both backward paths add to common/attention_problem.cuh. They work on transposed
// scores: a warp's accumulator has 16 keys as rows, and queries as columns.
#pragma once
#include "common/attention_softmax.cuh"

// queries_seeing gives the queries that see any of `count` keys from `key` on.
template <class P> FG_INLINE Span queries_seeing(int key, int count) {
  return {max(key - P::kHi, 0), min(min(key + count, P::kKeys) - P::kLo, P::kQueries)};
}

// kept_in_columns sets bit i if dropout keeps element i of a thread's transposed
// accumulator, for N queries from row number `row` on. key is a multiple of 8.
// The lanes share the draws, so the whole warp must call it.
template <class P, int N> FG_INLINE u32 kept_in_columns(const RandomState& random, i64 row, int key) {
  static_assert(N <= 64, "the bits must fit one word");
  // Lane 4i+c draws eight keys for element i of the lanes with l%4 = c.
  const u32 lane = threadIdx.x % 32;
  row += column_of(lane / 4) + lane % 4 * 2, key += 8 * half_of(lane / 4);
  u32 drawn = 0, kept = 0;
#pragma unroll 1
  for (int j = 0; j < tiles_of(N, 16); ++j) drawn |= kept8<P>(random, row + 16 * j, key) << 8 * j;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32 bits;  // the mask 0x300 takes the source lane's low bits from this lane's
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 0x31f, 0xffffffff;" : "=r"(bits) : "r"(drawn), "r"(4 * i));
    kept |= (bits >> lane / 4 & 0x01010101u) << i;
  }
  return kept;
}

// clear_dbias has the block zero the bias's gradient for a head's queries, as far as it has them.
template <class P> FG_INLINE void clear_dbias(typename P::Real* dbias, int batch, int head, Span queries) {
  const i64 first = row_number<P>(batch, head, max(queries.first, 0)), end = row_number<P>(batch, head, min(queries.end, P::kQueries));
  for (i64 i = first * P::kKeys + threadIdx.x; i < end * P::kKeys; i += blockDim.x) dbias[i] = 0;
}
