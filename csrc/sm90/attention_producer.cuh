// The producer of the Hopper forward kernel. One thread feeds each ring by TMA.
#pragma once
#include "sm90/attention_rows.cuh"
#include "sm90/attention_storage.cuh"

template <class P, class T> FG_INLINE void load_queries(HopperShared<P, T>& shared, const TensorMap& map, const Optional<P>& optional) {
  using Shared = HopperShared<P, T>;
  Cursor<1> at;
  for (Schedule<P, T> schedule; !schedule.done(); at.advance()) {
    const auto item = schedule.next(optional);
#pragma unroll 1
    for (int consumer = 0; consumer < T::kConsumers; ++consumer) {
      const int query = schedule.first_query(item, consumer), head = item.head + schedule.head_of(consumer);
      const typename Shared::RowTile tile{shared_address(shared.rows[consumer])};
      if constexpr (!T::kQueriesInRegisters) {
        // The buffer comes free only one step before it is needed.
        for (int p = 0; p < Shared::kPanels; ++p) tma_prefetch(map, p * Shared::kCols, query, head, item.batch);
      }
      Barrier& full = shared.query_ring[consumer].acquire(at, Shared::kPanels * tile.kPanelBytes);
      for (int p = 0; p < Shared::kPanels; ++p) {
        tma_load<Eviction::kFirst>(tile.panel(p), map, full, p * Shared::kCols, query, head, item.batch);
      }
    }
  }
}

enum class Feed { kKeys, kValues };

// load_tiles feeds keys or values. Padding in the keys does no harm, as hidden scores are replaced.
template <class P, class T, Feed kFeed, int Bytes>
FG_INLINE void load_tiles(u8 (&stages)[T::kStages][Bytes], Ring<T::kStages>& ring, const TensorMap& map, const Optional<P>& optional) {
  using Shared = HopperShared<P, T>;
  using Tile = Either<kFeed == Feed::kValues, typename Shared::ValueTile, typename Shared::KeyTile>;
  Cursor<T::kStages> at;
  for (Schedule<P, T> schedule; !schedule.done();) {
    const auto item = schedule.next(optional);
    const int real = real_keys(optional, item.batch);
    int key = item.first_tile(optional);
#pragma unroll 1
    do {
      const Tile tile{shared_address(stages[at.stage])};
      Barrier& full = ring.acquire(at, Bytes);
#pragma unroll
      for (int p = 0; p < Bytes / Tile::kPanelBytes; ++p) {
        const int head = item.head / P::kGroup;
        if constexpr (kFeed == Feed::kKeys) {
          tma_load(tile.panel(p), map, full, p * Shared::kCols, key, head, item.batch);
        } else if constexpr (Shared::kTransposed) {
          tma_load(tile.panel(p), map, full, key + p * Shared::kPanelKeys, 0, head, item.batch);
        } else {
          load_real_rows<P, P::kKeys>(tile.panel(p), map, full, {item.batch, head, key, real}, p * Shared::kCols);
        }
      }
      at.advance();
      key = item.from(optional, key + T::kKeys);
    } while (key < item.keys.end);
  }
}
