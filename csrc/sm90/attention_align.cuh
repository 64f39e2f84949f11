// FP8 attention whose keys and values have a power of two for each row.
//
// The wgmma kernel wants one descale a head. So the launch before it shifts every row's codes to
// the head's greatest, which is exact until they leave E4M3's normal range. Where the descales of a head
// lie too far apart for that, the launch after it computes the head again in 16 bits, from the rows as they came.
#pragma once
#include "common/attention_fp8.cuh"
#include "sm80/attention.cuh"

// A shift of up to so many places moves no element by more than 2^-9 of its row's largest.
constexpr u32 kWidestShift = 8;
// Rows of zeros have the least descales, and lose nothing by any shift.
constexpr u32 kZeroRowExponent = 1;

// AlignedHeads is what the first launch leaves of one operand.
struct AlignedHeads {
  e4m3* codes;     // [batch, head, key, column]
  e8m0* descales;  // [batch, head]
  u8* spread;      // [batch, head]: set if some row is shifted too far
};

// align_rows takes one head for each x of the grid, and shares its rows among the blocks along y.
// Rows that no query sees count for nothing, and become zeros.
template <class P, class From, int Cols, class Factors>
FG_INLINE void align_rows(const e4m3* from, Factors descale, const Optional<P>& optional, u32 plane, const AlignedHeads& to) {
  __shared__ u32 top, bottom;
  const int batch = plane / P::kKVHeads, head = plane % P::kKVHeads;
  const Span seen = keys_of_rows(optional, batch, 0, P::kQueries);
  if (threadIdx.x == 0) top = 0, bottom = 0xff;
  __syncthreads();
  u32 most = 0, least = 0xff;
#pragma unroll 8
  for (int key = seen.first + threadIdx.x; key < seen.end; key += blockDim.x) {
    const u32 exponent = descale.load(batch, head, key).bits;
    most = max(most, exponent), least = exponent > kZeroRowExponent ? min(least, exponent) : least;
  }
  most = __reduce_max_sync(kAllLanes, most), least = __reduce_min_sync(kAllLanes, least);
  if (lane_id() == 0) atomicMax(&top, most), atomicMin(&bottom, least);
  __syncthreads();
  most = top;
  if (blockIdx.y + threadIdx.x == 0) to.descales[plane] = {u8(most)}, to.spread[plane] = most > bottom + kWidestShift;

  constexpr u32 kAcross = Cols / 16;
  uint4* const aligned = reinterpret_cast<uint4*>(to.codes) + u64(plane) * P::kKeys * kAcross;
#pragma unroll 2
  for (u64 i = blockIdx.y * blockDim.x + threadIdx.x; i < u64(P::kKeys) * kAcross; i += gridDim.y * blockDim.x) {
    const int key = i / kAcross;
    u32 words[4] = {};
    if (key >= seen.first && key < seen.end) {
      const auto codes = *reinterpret_cast<const Codes<16>*>(from + From::at(batch, head, key) + i % kAcross * 16);
      const f32 factor = __uint_as_float((127 - min(most - descale.load(batch, head, key).bits, 126u)) << 23);
      const auto shifted = [&](int c) { return cast<f32>(codes.at[c]) * factor; };
#pragma unroll
      for (int c = 0; c < 16; c += 4) words[c / 4] = narrow4<e4m3>(shifted(c), shifted(c + 1), shifted(c + 2), shifted(c + 3));
    }
    aligned[i] = {words[0], words[1], words[2], words[3]};
  }
}

// align_heads takes the keys in the first half of the grid's x, and the values in the second.
template <class P> FG_INLINE void align_heads(const e4m3* k, const e4m3* v, const Optional<P>& optional, const AlignedHeads& keys, const AlignedHeads& values) {
  constexpr u32 kPlanes = P::kBatch * P::kKVHeads;
  if (blockIdx.x < kPlanes) {
    align_rows<P, typename P::K, P::kDim>(k, optional.descale_k, optional, blockIdx.x, keys);
  } else {
    align_rows<P, typename P::V, P::kValueDim>(v, optional.descale_v, optional, blockIdx.x - kPlanes, values);
  }
}

// CodedOperand is an FP8 operand of the portable kernel, which widens it on the way to shared memory.
template <class S, int Width, class Factors> struct CodedOperand {
  const e4m3* base;
  Factors descale;

  template <int Threads, class T, int Height, int Cols, bool Along>
  FG_INLINE void fetch(PaddedTile<T, Height, Cols, Along>& tile, Rows from, int end, int first_col) const {
    constexpr int kStep = 8, kAcross = Cols / kStep;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < Height * kAcross; i += Threads) {
      const int row = from.query + i / kAcross, col = first_col + i % kAcross * kStep;
      Widened<T, kStep> wide{};
      if (row < end && col < Width) wide = widen<T, kStep>(base + S::at(from.batch, from.head, row) + col, descale.of(from.batch, from.head, row));
      *reinterpret_cast<Widened<T, kStep>*>(&tile.at[i / kAcross][i % kAcross * kStep]) = wide;
    }
  }
};

// redo_spread_heads runs a PortableAttention on the heads whose keys or values are spread.
template <class P, class Attention> FG_INLINE void redo_spread_heads(const Attention& attention, const u8* keys, const u8* values) {
  bool any = false;
  for (u32 plane = threadIdx.x; plane < P::kBatch * P::kKVHeads; plane += blockDim.x) any |= keys[plane] | values[plane];
  if (!__syncthreads_or(any)) return;
  attention.run([&](u64 head) { return keys[head / P::kGroup] | values[head / P::kGroup]; });
}
