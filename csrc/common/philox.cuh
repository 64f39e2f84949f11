// Random numbers, bit for bit those of internal/base/philox.
#pragma once
#include "common/types.cuh"

// RandomState lives in device memory, so that a replayed CUDA graph draws afresh.
// It holds the words of philox.State.For, for the first ordinal of one step.
struct RandomState { u64 seed; u32 run, first; };

// philox returns block number `block` of the random op whose ordinal is `ordinal` XOR the step's first.
FG_INLINE uint4 philox(const RandomState& s, u32 ordinal, u64 block) {
  uint4 c{s.run, ordinal ^ s.first, u32(block), u32(block >> 32)};
  u32 k0 = u32(s.seed), k1 = u32(s.seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 a = u64(0xD2511F53u) * c.x, b = u64(0xCD9E8D57u) * c.z;
    c = {u32(b >> 32) ^ c.y ^ k0, u32(b), u32(a >> 32) ^ c.w ^ k1, u32(a)};
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  return c;
}

FG_INLINE u32 word_of(uint4 block, u32 i) { return i == 0 ? block.x : i == 1 ? block.y : i == 2 ? block.z : block.w; }

// keeps reports whether dropout keeps element `lane` of the eight that a block serves.
FG_INLINE bool keeps(uint4 block, u32 lane, u32 threshold) {
  return (word_of(block, lane / 2) >> (16 * (lane % 2)) & 0xffff) >= threshold;
}

// uniform gives element `lane` of the four that a block serves, in (0, 1).
FG_INLINE float uniform(uint4 block, u32 lane) { return (float(word_of(block, lane) >> 9) + 0.5f) * 0x1p-23f; }
