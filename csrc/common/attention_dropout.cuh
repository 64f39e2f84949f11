// The dropout masks of attention, as bits in the order of a thread's accumulators.
#pragma once
#include "common/attention_fragment.cuh"

template <class P> FG_INLINE u32 kept_of_block(const RandomState& random, u64 block) {
  const uint4 draws = philox(random, P::kOrdinal, block);
  u32 kept = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) kept |= u32(keeps(draws, i, P::kThreshold)) << i;
  return kept;
}

// kept8 sets bit i if dropout keeps the weight of key+i in a row, for i < 8.
// key is a multiple of 8, so one draw serves unless rows start between draws.
template <class P> FG_INLINE u32 kept8(const RandomState& random, i64 row, int key) {
  const u64 element = P::first_element(row) + key;
  const u32 kept = kept_of_block<P>(random, element / 8);
  if constexpr (P::kRowsStartDraws) return kept;
  return (kept | kept_of_block<P>(random, element / 8 + 1) << 8) >> (element % 8) & 0xff;
}

// kept_in_row gives a thread's dropout bits for one row of an accumulator of N
// keys: bit 2j+e is for key + 8j + 2(lane%4) + e. The four threads of a row
// share the draws, so the whole warp must call it.
template <class P, int N> FG_INLINE u32 kept_in_row(const RandomState& random, i64 row, int key) {
  static_assert(N <= 128, "the bits must fit one word");
  const int quarter = threadIdx.x % 4;
  u32 drawn = 0, kept = 0;
#pragma unroll 2  // more draws at once would take too many registers
  for (int j = 0; j < tiles_of(N, 32); ++j) drawn |= kept8<P>(random, row, key + 32 * j + 8 * quarter) << 8 * j;
#pragma unroll
  for (int from = 0; from < 4; ++from) {
    kept |= (__shfl_sync(kAllLanes, drawn, from, 4) >> 2 * quarter & 0x03030303u) << 2 * from;
  }
  return kept;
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

// Draws for a score function. They are calls, since its code is repeated for every score that a thread holds.
__device__ __noinline__ inline bool keeps_element(const RandomState* random, u32 ordinal, u64 element, u32 threshold) {
  return keeps(philox(*random, ordinal, element / 8), element % 8, threshold);
}

__device__ __noinline__ inline float uniform_element(const RandomState* random, u32 ordinal, u64 element) {
  return uniform(philox(*random, ordinal, element / 4), element % 4);
}
