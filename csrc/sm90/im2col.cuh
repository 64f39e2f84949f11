// TMA's im2col mode, whose boxes are runs of pixels of channels-last images. A run goes
// along a row of the map's bounding box, and on into the next rows and images.
#pragma once
#include "sm90/tma.cuh"

struct Pixel {
  int image, y, x;
};

// Tap is a place in a window: a channel, and a displacement that is added to each pixel of a run.
struct Tap {
  u32 channel, down, across;
};

#define FG_RUN "{%0,%1,%2,%3}"
#define FG_RUN_OPERANDS(channel, first) "r"(channel), "r"(first.x), "r"(first.y), "r"(first.image)

template <Eviction E = Eviction::kNormal> FG_INLINE void im2col_load(u32 to, const TensorMap& map, Barrier& full, Pixel first, Tap tap) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.L2::cache_hint [%4], [%5, " FG_RUN
               "], [%6], {%7,%8}, %9;" ::FG_RUN_OPERANDS(tap.channel, first),
               "r"(to), "l"(&map), "r"(full.address()), "h"(u16(tap.across)), "h"(u16(tap.down)), "l"(u64(E))
               : "memory");
}

FG_INLINE void im2col_multicast(u32 to, const TensorMap& map, Barrier& full, u16 blocks, Pixel first, Tap tap) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster [%4], [%5, " FG_RUN
               "], [%6], {%7,%8}, %9;" ::FG_RUN_OPERANDS(tap.channel, first),
               "r"(to), "l"(&map), "r"(full.address()), "h"(u16(tap.across)), "h"(u16(tap.down)), "h"(blocks)
               : "memory");
}

FG_INLINE void im2col_prefetch(const TensorMap& map, Pixel first, u32 channel) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.im2col [%4, " FG_RUN "], {%5,%5};" ::FG_RUN_OPERANDS(channel, first), "l"(&map), "h"(u16(0))
               : "memory");
}

FG_INLINE void im2col_store(const TensorMap& map, u32 from, Pixel first, u32 channel) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [%4, " FG_RUN "], [%5];" ::FG_RUN_OPERANDS(channel, first),
               "l"(&map), "r"(from)
               : "memory");
}

#undef FG_RUN
#undef FG_RUN_OPERANDS
