// The epilogue of the Hopper forward kernel: it normalizes, rounds and stores the output.
#pragma once
#include "common/attention_fragment.cuh"
#include "sm90/attention_storage.cuh"

// Output is where results go: through the map if they are staged, else to the pointer.
template <class P> struct Output {
  const TensorMap& map;
  typename P::Result* base;
};

// OutputTile is a warp's 16 finished rows.
template <class P, int kValueCols> struct OutputTile {
  using Result = typename P::Result;
  const f32 (&acc_o)[kValueCols / 2];
  const f32 (&normalizer)[2];
  const Rows to;

  // rounded gives 16 columns of the output, arranged as an operand in registers.
  FG_INLINE void rounded(u32 (&pairs)[4], int col) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack2<Result>(acc_o[col / 2 + 2 * i] * normalizer[i % 2], acc_o[col / 2 + 2 * i + 1] * normalizer[i % 2]);
    }
  }

  // Each warp sends its own 16 rows, and so waits for no other.
  FG_INLINE void store_staged(const TensorMap& map, SwizzledTile<kConsumerRows> tile) const {
    if (elect_one()) wait_stores_read<0>();
    __syncwarp();
#pragma unroll
    for (int col = 0; col < kValueCols; col += 16) {
      u32 pairs[4];
      rounded(pairs, col);
      store_matrices(tile.fragment(0, col), pairs);
    }
    fence_async_shared();
    __syncwarp();
    if (elect_one()) {
#pragma unroll
      for (int p = 0; p < tiles_of(kValueCols, kPanelCols); ++p) tma_store(map, tile.panel(p), p * kPanelCols, to.query, to.head, to.batch);
      commit_stores();
    }
  }

  FG_INLINE void store_wide(f32* base) const {
    f32* const upper = base + P::Out::at(to.batch, to.head, to.mine(0)) + first_column();
#pragma unroll
    for (int i = 0; i < kValueCols / 2; i += 2) {
      const int half = half_of(i);
      if (to.mine(half) < P::kQueries && first_column() + column_of(i) < P::kValueDim) {
        *reinterpret_cast<float2*>(upper + 8 * half * P::Out::kRow + column_of(i)) = {acc_o[i] * normalizer[half], acc_o[i + 1] * normalizer[half]};
      }
    }
  }

  // Neighbouring lanes swap pairs, so that each store fills whole 32-byte sectors.
  FG_INLINE void store_direct(Result* base) const {
    const bool odd = lane_id() % 2;
    const int first = lane_id() % 4 / 2 * 4 + odd * 8;
    Result* const upper = base + P::Out::at(to.batch, to.head, to.mine(0)) + first;
#pragma unroll
    for (int col = 0; col < kValueCols; col += 16) {
      u32 pairs[4];
      rounded(pairs, col);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 theirs = __shfl_xor_sync(kAllLanes, odd ? pairs[half] : pairs[2 + half], 1);
        if (to.mine(half) < P::kQueries && col + odd * 8 < P::kValueDim) {
          *reinterpret_cast<uint2*>(upper + 8 * half * P::Out::kRow + col) = odd ? uint2{theirs, pairs[2 + half]} : uint2{pairs[half], theirs};
        }
      }
    }
  }
};
