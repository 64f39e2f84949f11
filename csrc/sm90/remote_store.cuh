// Stores into the shared memory of another block of the cluster.
#pragma once
#include "sm90/mbarrier.cuh"

// store_in_block writes x at a shared address of the block `rank`, and counts its bytes
// on that block's `landed`. The sender need not wait, and may exit.
FG_INLINE void store_in_block(u32 address, f32 x, const Barrier& landed, u32 rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               ::"r"(in_block(address, rank)), "f"(x), "r"(in_block(landed.address(), rank)) : "memory");
}

FG_INLINE void store_in_block(u32 address, const f32 (&x)[4], const Barrier& landed, u32 rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
               ::"r"(in_block(address, rank)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(in_block(landed.address(), rank)) : "memory");
}
