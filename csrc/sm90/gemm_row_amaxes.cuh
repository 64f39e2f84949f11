// The amaxes of rows in the epilogue of sm90/gemm.cuh, with which one pointwise loop can cast a matrix both ways.
//
// They are the last Epilogue::kRowAmaxes of the Body's amaxes. An earlier launch has zeroed the results, and each
// chunk raises those of its rows. Magnitudes order as their bits do, so the order of arrival does not matter.
#pragma once
#include "common/absmax.cuh"
#include "sm90/wgmma.cuh"

template <class Epilogue> class RowAmaxes {
  using Body = typename Epilogue::Body;
  static constexpr int kCount = Epilogue::kRowAmaxes;
  f32 amax[kCount + 1][2] = {};

 public:
  // Others is the Body with only the amaxes of the whole result.
  struct Others : Body {
    static constexpr int kAmaxes = Body::kAmaxes - kCount;
  };

  // add counts a pair of the thread's upper or lower row.
  FG_INLINE void add(int lower, const typename Body::Results& out) {
    if constexpr (kCount > 0) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) amax[k][lower] = fmaxf(amax[k][lower], out.amax[Others::kAmaxes + k]);
    }
  }

  // store is called by the whole warp. Even lanes speak for their upper row and odd ones for the lower, which is `row`.
  FG_INLINE void store(const Body& body, typename Body::Index row, bool inside) const {
    if constexpr (kCount > 0) {
      const bool lower = lane_id() % 2;
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        f32 most = fmaxf(lower ? amax[k][1] : amax[k][0], __shfl_xor_sync(~0u, lower ? amax[k][0] : amax[k][1], 1));
        most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
        if (inside && lane_id() % 4 < 2) {
          asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(body.amax_at(Others::kAmaxes + k) + row), "r"(__float_as_uint(most)));
        }
      }
    }
  }
};
