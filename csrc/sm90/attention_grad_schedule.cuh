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

// job_at orders jobs by sections of kSection sets of heads, then by runs of kRun key tiles, then by head.
// The jobs of a section read the same queries, from L2, and under a causal mask
// the shortest come last, where they even out the blocks' loads.
template <class C> FG_INLINE Job job_at(u32 n) {
  constexpr u32 kPerBatch = C::kHeads / C::kJobHeads, kHeadSets = C::kBatch * kPerBatch;
  constexpr u32 kLastSection = (kHeadSets - 1) % C::kSection + 1, kLastRun = (C::kKeyTiles - 1) % C::kRun + 1;
  if (n >= kHeadSets * C::kKeyTiles) return {-1, 0, 0};
  const u32 first_set = n / (C::kSection * C::kKeyTiles) * C::kSection, in_section = n - first_set * C::kKeyTiles;
  const bool whole_section = first_set + C::kSection <= kHeadSets;
  const u32 start = (whole_section ? in_section / (C::kSection * C::kRun) : in_section / (kLastSection * C::kRun)) * C::kRun;
  const u32 rest = in_section - start * (whole_section ? C::kSection : kLastSection);
  const bool whole_run = start + C::kRun <= C::kKeyTiles;
  const u32 set = whole_run ? rest / C::kRun : rest / kLastRun, head_set = first_set + set;
  return {int(head_set / kPerBatch), int(head_set % kPerBatch * C::kJobHeads), int(start + rest - set * (whole_run ? C::kRun : kLastRun))};
}

// QueryWalk visits a job's query tiles from the last to the first, so a lower key tile
// reaches a query tile no later than a higher one, as ordered reductions need.
// Jobs that all start at once would then queue for the same tile, so with kAscending each starts at its first.
// The whole warp walks together.
template <class C> struct QueryWalk {
  static_assert(!C::kSkipsTiles || !C::kHeadsInner);
  static_assert(!C::kAscending || (C::kHeadsInner && !C::kDeterministic));
  Span tiles;
  int tile, member = 0;  // member counts the job's heads
  const TileBits* map_row;
  u32 ahead = 0;  // with kSkipsTiles: the map's bits for the tiles below this one in its word
  u32 biased_bits = 0;

  FG_INLINE QueryWalk(const Job& job, const TileMap<C>& map)
      : tiles(map.hull(job.batch, job.key_tile)), tile(C::kAscending ? tiles.first : tiles.end - 1), map_row(map.row(job.batch, job.head, job.key_tile)) {
    if constexpr (C::kSkipsTiles) tile = done() ? -1 : past_start(), advance();
  }
  FG_INLINE int past_start() const { return (tiles.end + 31) & -32; }
  FG_INLINE bool done() const { return C::kAscending ? tile >= tiles.end : tile < tiles.first; }

  FG_INLINE void advance() {
    if constexpr (C::kSkipsTiles) {
      advance_by_map();
    } else if constexpr (C::kHeadsInner || C::kJobHeads == 1) {
      if (C::kJobHeads == 1 || ++member == C::kJobHeads) member = 0, tile += C::kAscending ? 1 : -1;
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
      const TileBits& word = map_row[member * kPerHead + (tile >> 5)];
      ahead = __shfl_sync(kAllLanes, word.live, 0);
      biased_bits = __shfl_sync(kAllLanes, word.biased, 0);
    }
    const int top = 31 - __clz(ahead);
    tile = (tile & -32) + top, ahead ^= 1u << top;
  }

  FG_INLINE bool biased() const { return !C::kSkipsTiles || biased_bits >> (tile & 31) & 1; }

  // number counts query tiles over the batch and the heads.
  FG_INLINE u32 number(const Job& job) const { return (job.batch * C::kHeads + job.head + member) * C::kQueryTiles + tile; }
};
