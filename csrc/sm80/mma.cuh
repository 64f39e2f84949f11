// The warp-wide tensor core MMA of sm_80 and later.
#pragma once
#include "common/types.cuh"

// add_16bit adds a (16 × 16) · b (16 × 8) to d[0..3].
template <class T> FG_INLINE void add_16bit(f32* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define FG_MMA_SYNC(type)                                                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, bf16>) FG_MMA_SYNC("bf16");
  else FG_MMA_SYNC("f16");
#undef FG_MMA_SYNC
}
