// How the Hopper backward cuts the band into jobs, and each job into tiles.
// C is the generated configuration: common/attention_problem.cuh's P with the
// gradients' Strides and the choices of package backward's tiling.
#pragma once
#include "common/attention_grad_map.cuh"

// key_tiles_of gives the key tiles whose hull holds a query tile, where no map is used.
template <class C> FG_INLINE Span key_tiles_of(int query_tile) {
  const int query = max(first_query<C>(query_tile), 0);
  const Span keys = keys_seen_by<C>(query, first_query<C>(query_tile + 1) - query);
  return {int(u32(keys.first) / kKeyTile), int(u32(keys.end - 1) / kKeyTile + 1)};
}

// Job is a key tile with kJobHeads query heads that read it. A negative batch
// entry says that there are no more.
struct alignas(16) Job { int batch, head, key_tile; };

// job_at orders jobs by runs of kRun key tiles, then by head. The blocks of one
// run read the same queries at about the same time, from L2, and under a causal
// mask the shortest jobs come last, where they even out the blocks' loads.
template <class C> FG_INLINE Job job_at(u32 n) {
  constexpr u32 kPerBatch = C::kHeads / C::kJobHeads, kHeadSets = C::kBatch * kPerBatch;
  if (n >= kHeadSets * C::kKeyTiles) return {-1, 0, 0};
  const u32 start = n / (kHeadSets * C::kRun) * C::kRun, rest = n - start * kHeadSets;
  constexpr u32 kLastRun = (C::kKeyTiles - 1) % C::kRun + 1;
  const bool whole = start + C::kRun <= C::kKeyTiles;
  const u32 head_set = whole ? rest / C::kRun : rest / kLastRun;
  return {int(head_set / kPerBatch), int(head_set % kPerBatch * C::kJobHeads), int(start + rest - head_set * (whole ? C::kRun : kLastRun))};
}

// QueryWalk visits a job's query tiles from the last to the first, so a lower key tile
// reaches a query tile no later than a higher one, as ordered reductions need.
// The whole warp walks together.
template <class C> struct QueryWalk {
  static_assert(!C::kSkipsTiles || !C::kHeadsInner);
  Span tiles;
  int tile, member = 0;  // member counts the job's heads
  const u32* map_row;
  u32 ahead = 0;  // with kSkipsTiles: the map's bits for the tiles below this one in its word

  FG_INLINE QueryWalk(const Job& job, const TileMap<C>& map)
      : tiles(map.hull(job.batch, job.key_tile)), tile(tiles.end - 1), map_row(map.row(job.batch, job.head, job.key_tile)) {
    if constexpr (C::kSkipsTiles) tile = done() ? -1 : past_start(), advance();
  }
  FG_INLINE int past_start() const { return (tiles.end + 31) & -32; }
  FG_INLINE bool done() const { return tile < tiles.first; }

  FG_INLINE void advance() {
    if constexpr (C::kSkipsTiles) {
      advance_by_map();
    } else if constexpr (C::kHeadsInner || C::kJobHeads == 1) {
      if (C::kJobHeads == 1 || ++member == C::kJobHeads) member = 0, --tile;
    } else {
      --tile;
      if (done() && ++member < C::kJobHeads) tile = tiles.end - 1;
    }
  }

  FG_INLINE void advance_by_map() {
    while (ahead == 0) {
      tile = (tile & -32) - 1;  // the top of the next word
      if (done()) {
        if (++member >= C::kJobHeads || tiles.end == 0) return;
        tile = past_start() - 1;
      }
      constexpr i64 kPerHead = TileMap<C>::kHeads > 1 ? i64(C::kKeyTiles) * TileMap<C>::kWords : 0;
      ahead = __shfl_sync(kAllLanes, map_row[member * kPerHead + (tile >> 5)], 0);
    }
    const int top = 31 - __clz(ahead);
    tile = (tile & -32) + top, ahead ^= 1u << top;
  }

  // number counts query tiles over the batch and the heads.
  FG_INLINE u32 number(const Job& job) const { return (job.batch * C::kHeads + job.head + member) * C::kQueryTiles + tile; }
};
