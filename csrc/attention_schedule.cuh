// How the Hopper forward kernel deals out work. schedule.go mirrors this file.
//
// A team is one cluster. Each of its consumer warpgroups takes 64 queries of one
// head, and all read the same tiles of keys. T::kPackedHeads of them take the
// same queries of heads that share a KV head, which wastes no keys; the others
// take the queries that follow. Under T::kSkewed a stage holds extra keys, and
// each warpgroup reads the part that lies under its own queries.
#pragma once
#include "attention_problem.cuh"

constexpr int kConsumerRows = 64;

// Item is what a team does at one time.
struct Item {
  int batch, head, query;  // the first of each
  int key, tiles;          // at least one tile, even if no key is visible
};

template <class P, class T> class Schedule {
 public:
  static constexpr int kRows = kConsumerRows * T::kConsumers * T::kCluster / T::kPackedHeads;
  static constexpr int kSkew = T::kSkewed ? kRows - kConsumerRows : 0;

  static FG_INLINE int head_of(u32 member) { return member % T::kPackedHeads; }
  static FG_INLINE int query_of(u32 member) { return member / T::kPackedHeads * kConsumerRows; }

  FG_INLINE bool done() const { return index() >= kItems; }

  // Items run through sections of T::kSection bundles of heads, whose keys fit
  // in L2. Sections take their queries in alternate directions, the last one
  // downwards, so that under a causal band cost changes slowly and ends small.
  FG_INLINE Item next() {
    const u32 i = index(), section = i / (T::kSection * kRowTiles), tile = i / T::kSection % kRowTiles;
    const u32 bundle = section * T::kSection + i % T::kSection;
    const int query = ((kSections - section) % 2 ? kRowTiles - 1 - tile : tile) * kRows;
    const int first = max(query + P::kLo, -kSkew) & ~7;  // dropout draws eight keys at a time
    const int end = keys_seen_by<P>(query, kRows - kSkew).end;
    ++round;
    return {int(bundle / kBundles), int(bundle % kBundles * T::kPackedHeads), query, first, max(tiles_of(end - first, T::kKeys), 1)};
  }

 private:
  static constexpr u32 kBundles = P::kHeads / T::kPackedHeads, kRowTiles = tiles_of(P::kQueries, kRows);
  static constexpr u32 kSections = P::kBatch * kBundles / T::kSection, kItems = P::kBatch * kBundles * kRowTiles;
  u32 round = 0;

  // Dealing back and forth gives each team the same sum of steadily changing costs.
  FG_INLINE u32 index() const {
    const u32 team = blockIdx.x / T::kCluster;
    return round * T::kTeams + (round % 2 ? T::kTeams - 1 - team : team);
  }
};
