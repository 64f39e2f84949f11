// BF16x6: float32 on tensor cores, with all 24 bits.
//
// A float is the exact sum of three bf16 terms. Of the nine products of two floats' terms the six
// largest are summed; the others are below 2^-24 of the whole. Tensor cores round their sums towards zero, so
// they sum only a short run of K, from zero, and ordinary instructions add that part to the accumulators.
#pragma once
#include "common/types.cuh"

enum Term { kHigh, kMiddle, kLow, kTerms };

// Floats are split at kTermScale times their size, where even the least is a normal bf16, and no product
// that float32 could hold underflows. What overflows instead leaves its part infinite or NaN, and is multiplied again.
constexpr float kTermScale = 0x1p24f, kPartScale = 1 / (kTermScale * kTermScale);

// split_pair leaves each term of two floats in terms[term][at].
template <int N> FG_INLINE void split_pair(u32 (&terms)[kTerms][N], int at, float x, float y) {
  x *= kTermScale, y *= kTermScale;
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    terms[term][at] = pack2<bf16>(x, y);
    const float2 taken = unpack2<bf16>(terms[term][at]);
    x -= taken.x, y -= taken.y;
  }
}

struct TermProduct {
  Term left, right;
};

constexpr int kTermProducts = 6;

// term_product lists them from the smallest up. Summed in that order, only the last is truncated at the size of the whole.
FG_INLINE constexpr TermProduct term_product(int i) {
  constexpr TermProduct kAll[] = {{kLow, kHigh}, {kHigh, kLow}, {kMiddle, kMiddle}, {kMiddle, kHigh}, {kHigh, kMiddle}, {kHigh, kHigh}};
  return kAll[i];
}
