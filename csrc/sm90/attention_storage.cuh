// The shared memory of the Hopper forward kernel: rings of queries, keys and values.
#pragma once
#include "sm90/attention_schedule.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

template <class P, class T> struct HopperShared {
  static constexpr int kSize = sizeof(typename P::Elem), kCols = kPanelRowBytes / kSize;  // in a panel of queries or keys
  static constexpr bool kTransposed = kSize != 2;
  static constexpr int kPitch = kTransposed ? kSize : 1;  // a tile's columns for each element
  static constexpr int kStageRows = T::kKeys + Schedule<P, T>::kSkew, kValueCols = padded_to(P::kValueDim, T::kSliced ? T::kKeys : 16);
  static constexpr int kPanels = tiles_of(P::kDim, kCols), kValuePanels = tiles_of(kValueCols, kPanelCols);
  using RowTile = Either<kTransposed, ByteTile<kConsumerRows>, SwizzledTile<kConsumerRows>>;
  using KeyTile = Either<kTransposed, ByteTile<kStageRows>, SwizzledTile<kStageRows>>;
  // FP8 and TF32 values come as transpose_values leaves them: a row for each column, in panels of keys.
  static constexpr int kPanelKeys = (T::kKeys * kSize % 128 == 0 ? 128 : T::kKeys * kSize % 64 == 0 ? 64 : 32) / kSize;
  using ValueTile = Either<kTransposed, ByteTile<kValuePanels * kPanelCols, kPanelKeys * kSize>, KeyTile>;

  u8 keys[T::kStages][kPanels * KeyTile::kPanelBytes];
  u8 values[T::kStages][(kTransposed ? T::kKeys / kPanelKeys : kValuePanels) * ValueTile::kPanelBytes];
  // Each consumer's queries, and after them its output if that is staged.
  u8 rows[T::kConsumers][(kPanels + (T::kStagedOutput ? kValuePanels : 0)) * RowTile::kPanelBytes];
  Ring<T::kStages> key_ring, value_ring;
  Ring<1> query_ring[T::kConsumers];
};
