// Copies channels-last images into a form that TMA can read, and that fills its boxes. A pixel of
// the copy holds those of kTaps rows, one after another, and then zeros up to kPitch channels.
//
// P is generated:
//
//   using Element, Index;
//   static constexpr u32 kImages, kHeight, kWidth, kChannels;  // of the original
//   static constexpr u32 kDown, kAcross, kPitch;               // of the copy
//   static constexpr u32 kTaps, kStride, kDilation, kTop, kLeft;  // kTop and kLeft are padding
#pragma once
#include "common/grid.cuh"
#include "common/pack.cuh"

// A thread writes the same 16 bytes of kRepackRows rows, so that it finds its taps and channels once.
constexpr u32 kRepackRows = 4;

template <class P> FG_INLINE void conv_repack(const typename P::Element* from, typename P::Element* to) {
  using Element = typename P::Element;
  using Index = typename P::Index;
  constexpr u32 kRun = 16 / sizeof(Element), kRuns = P::kPitch / kRun, kBands = (P::kDown + kRepackRows - 1) / kRepackRows;
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, band = thread / (P::kAcross * kRuns), image = band / kBands;
  const u32 in_row = thread % (P::kAcross * kRuns), x = in_row / kRuns - P::kLeft, top = band % kBands * kRepackRows;
  if (image >= P::kImages) return;
  Pack<Element, kRun> runs[kRepackRows];
#pragma unroll
  for (u32 i = 0; i < kRun; ++i) {
    const u32 place = in_row % kRuns * kRun + i, tap = P::kTaps > 1 ? place / P::kChannels : 0;
    const u32 y = top * P::kStride + tap * P::kDilation - P::kTop;
    const bool inside = place < P::kTaps * P::kChannels && x < P::kWidth;
    const Element* first = from + (((i64(image) * P::kHeight + int(y)) * P::kWidth + int(x)) * P::kChannels + (place - tap * P::kChannels));
#pragma unroll
    for (u32 r = 0; r < kRepackRows; ++r) {
      runs[r].set_raw(i, inside && y + r * P::kStride < P::kHeight ? first[i64(r) * P::kStride * P::kWidth * P::kChannels] : Element{});
    }
  }
#pragma unroll
  for (u32 r = 0; r < kRepackRows; ++r) {
    const Index at = ((image * P::kDown + top + r) * (P::kAcross * kRuns) + in_row) * kRun;
    if (top + r < P::kDown) store_pack<kRun, kRun>(to, runs[r], [=](int) { return at; });
  }
}
