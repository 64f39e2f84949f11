// Which tiles the backward pass visits, where that is only known at run time:
// sequences bound them, and a bias hides those in which it is -Inf throughout.
#pragma once
#include "common/attention_grad_problem.cuh"
#include "common/attention_live.cuh"
#include "common/threads.cuh"

constexpr int kKeyTile = 128;

// Query tile t starts at query t·kQueryTile − kShift. The shift lines the band's
// edge up with the tiles, which saves one of them for each key tile.
template <class P> FG_INLINE int first_query(int tile) { return tile * P::kQueryTile - P::kShift; }

template <class P> FG_INLINE Span tiles_holding(Span queries) {
  if (queries.end <= queries.first) return {0, 0};
  return {int(u32(queries.first + P::kShift) / P::kQueryTile), int(u32(queries.end + P::kShift - 1) / P::kQueryTile + 1)};
}

// TileMap lies in scratch memory. Entries and heads that share a bias share a map.
template <class P> struct TileMap {
  static constexpr bool kUsed = P::kSequences || P::kSkipsTiles;
  static constexpr int kBatch = P::kSequences || P::Bias::kBatch != 0 ? P::kBatch : 1, kHeads = P::kSkipsTiles && P::Bias::kHead != 0 ? P::kHeads : 1;
  static constexpr int kWords = tiles_of(P::kQueryTiles, 32);

  TileBits* bits;  // [batch, head, key tile, word]: the live query tiles are visited
  Span* hulls;     // with sequences, [batch, key tile]: the query tiles that see any of its keys
  Span* seeing;    // with sequences, [batch, key], to a whole tile: the queries that see the key

  FG_INLINE TileBits* row(int batch, int head, int key_tile) const {
    return bits + ((i64(kBatch > 1 ? batch : 0) * kHeads + (kHeads > 1 ? head : 0)) * P::kKeyTiles + key_tile) * kWords;
  }
  FG_INLINE bool visits(int batch, int head, int key_tile, u32 tile) const { return row(batch, head, key_tile)[tile / 32].live >> tile % 32 & 1; }
  FG_INLINE Span& queries_of(int batch, int key) const { return seeing[i64(batch) * P::kKeyTiles * kKeyTile + key]; }

  // hull bounds the query tiles that a key tile visits. The whole warp calls it.
  FG_INLINE Span hull(int batch, int key_tile) const {
    if constexpr (!P::kSequences) return tiles_holding<P>(queries_seeing<P>(key_tile * kKeyTile, kKeyTile));
    const Span tiles = hulls[i64(batch) * P::kKeyTiles + key_tile];
    return {__shfl_sync(kAllLanes, tiles.first, 0), __shfl_sync(kAllLanes, tiles.end, 0)};
  }
};

// queries_in_sequence gives the queries that see a key. Neither end of a query's
// visible keys ever falls as the query rises, so two bisections find them.
template <class P> FG_INLINE Span queries_in_sequence(const Optional<P>& optional, int batch, int key) {
  const auto first_past = [&](int Span::*bound) {
    int low = 0;
    for (int high = P::kQueries; low < high;) {
      const int middle = (low + high) / 2;
      if (visible_keys<P>(optional, batch, middle).*bound > key) high = middle;
      else low = middle + 1;
    }
    return low;
  };
  const Span queries{first_past(&Span::end), first_past(&Span::first)};
  return queries.first < queries.end ? queries : Span{0, 0};
}

// fill_map takes a row of the map for each x of the grid. The blocks along y
// share its bytes.
template <class P> FG_INLINE void fill_map(const TileMap<P>& map, const Optional<P>& optional) {
  __shared__ Span seen;
  const int key_tile = blockIdx.x % P::kKeyTiles, head = blockIdx.x / P::kKeyTiles % map.kHeads, batch = blockIdx.x / P::kKeyTiles / map.kHeads;
  if (blockIdx.x + blockIdx.y == 0 && threadIdx.x < 32) check_sequences(optional);
  if (threadIdx.x == 0) seen = P::kSequences ? Span{P::kQueries, 0} : queries_seeing<P>(key_tile * kKeyTile, kKeyTile);
  __syncthreads();
  const bool records = P::kSequences && head == 0 && blockIdx.y == 0;
  if (P::kSequences && threadIdx.x < kKeyTile) {
    const int key = key_tile * kKeyTile + threadIdx.x;
    const Span own = queries_in_sequence<P>(optional, batch, key);
    if (records) map.queries_of(batch, key) = own;
    if (own.first < own.end) atomicMin(&seen.first, own.first), atomicMax(&seen.end, own.end);
  }
  __syncthreads();
  const Span hull = tiles_holding<P>(seen);
  if (records && threadIdx.x == 0) map.hulls[i64(batch) * P::kKeyTiles + key_tile] = hull;

  for (u32 byte = blockIdx.y; byte < map.kWords * kBytesAWord; byte += gridDim.y) {
    const int tile = tile_of_warp(byte);
    TileBits own{tile >= hull.first && tile < hull.end, true};
    if constexpr (P::kSkipsTiles) {
      using Live = LiveTiles<P, P::kQueryTile, kKeyTile>;
      if (own.live) own = Live::classify(optional.bias + P::Bias::at(batch, head, 0), max(first_query<P>(tile), 0), key_tile * kKeyTile);
    }
    store_byte(map.row(batch, head, key_tile), byte, own);
  }
}
