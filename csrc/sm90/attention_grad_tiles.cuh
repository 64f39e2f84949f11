// How the Hopper backward cuts the band into tiles, and what its warps share.
// C is the generated configuration: common/attention_problem.cuh's P with the
// gradients' Strides and the choices of attngrad's tiling.
#pragma once
#include "common/attention_grad_map.cuh"
#include "sm90/ordered_reduction.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

constexpr int kKeyWarps = 8, kQueryWarps = 4;  // the key warps are two warpgroups, of 64 keys each
constexpr int kTurnStages = 3;

// Registers shares the SM's registers among the warpgroups. A key owner needs
// about 32 beside those that its products use, and a score function more.
template <class C> struct Registers {
  static constexpr int kInProducts = (C::kDK * C::kWidth + C::kDV * C::kValueWidth) / 2 + C::kQueryTile * 3 / 4;
  static constexpr int kKeys = !C::kDK ? 232 : kInProducts > 160 || C::kScore ? 208 : 192;
  static constexpr int kLoader = kKeys >= 208 ? 24 : 32;
  static constexpr int kQueries = 512 - 2 * kKeys - kLoader;
};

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
  constexpr u32 kPerBatch = C::kHeads / C::kJobHeads, kSequences = C::kBatch * kPerBatch;
  if (n >= kSequences * C::kKeyTiles) return {-1, 0, 0};
  const u32 start = n / (kSequences * C::kRun) * C::kRun, rest = n - start * kSequences;
  constexpr u32 kLastRun = (C::kKeyTiles - 1) % C::kRun + 1;
  const bool whole = start + C::kRun <= C::kKeyTiles;
  const u32 sequence = whole ? rest / C::kRun : rest / kLastRun;
  return {int(sequence / kPerBatch), int(sequence % kPerBatch * C::kJobHeads), int(start + rest - sequence * (whole ? C::kRun : kLastRun))};
}

// QueryWalk visits a job's query tiles from the last to the first, so a lower key tile
// reaches a query tile no later than a higher one, as ordered relays need.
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

// RowStats holds what the softmax's gradient needs of each query of a tile, in
// an order that gives a thread its four of every 16 queries in one load.
template <class C> struct alignas(16) RowStats {
  float minus_lse[C::kQueryTile];  // in base 2; −Inf for a query that is padding or sees nothing
  float delta[C::kQueryTile];      // dOut · Out

  static FG_INLINE int place(int row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }
};

// Visitors describes the key tiles that the map sends to a query tile.
struct alignas(8) Visitors { int first, count; };

template <class C> struct GradArgs {
  using Elem = typename C::Elem;
  const TensorMap &q, &k, &v, &dout;
  Optional<C> optional;
  TileMap<C> map;
  Elem *dq, *dk, *dv;
  float* dbias;
  const Visitors* visitors;
  const RowStats<C>* stats;
  u32 *next_job, *dq_tickets, *dkv_tickets;  // all start as 0
  float *dq_accum, *dkv_accum;
};

// QueryTurn is a turn at the relay of the query tile with the given QueryWalk::number.
struct alignas(8) QueryTurn { int tile; Turn turn; };

// Staged is a ring of tiles in shared memory.
template <int Rows, int Cols, int Stages> struct alignas(1024) Staged {
  static constexpr u32 kBytes = Rows * Cols * 2;
  u8 bytes[Stages * kBytes];
  FG_INLINE SwizzledTile<Rows> operator[](u32 stage) const { return {shared_address(bytes) + stage * kBytes}; }
};

// GradStorage is the block's shared memory. With kSwapping, Q and dOut have only
// two buffers between them, and trade them at each step.
template <class C> struct GradStorage {
  static constexpr int kQueryTile = C::kQueryTile, kWidest = C::kWidth > C::kValueWidth ? C::kWidth : C::kValueWidth;

  Staged<kKeyTile, C::kWidth, C::kKStages> k;
  Staged<kQueryTile, C::kSwapping ? kWidest : C::kWidth, C::kQStages> q;
  // The rest depend on the pass, and C++ has no empty arrays.
  static constexpr u32 kVBytes = kKeyTile * C::kValueWidth * 2, kDOutBytes = kQueryTile * C::kValueWidth * 2, kDSBytes = kKeyTile * kQueryTile * 2;
  static constexpr u32 kDOutAt = C::kDK ? C::kVStages * kVBytes : 0, kDSAt = kDOutAt + (C::kSwapping ? 0 : C::kDOutStages * kDOutBytes);
  u8 rest[kDSAt + (C::kDK ? C::kDSStages * kDSBytes : 0)];

  RowStats<C> stats[C::kQStages];
  Job jobs[2];
  Ring<2> job_ring;
  Ring<C::kKStages> k_ring;
  Ring<C::kVStages> v_ring;
  Ring<C::kQStages> q_ring;  // with stats
  Ring<C::kDOutStages> dout_ring;
  Ring<C::kDSStages> ds_ring;
  QueryTurn turns[kTurnStages];
  Ring<kTurnStages> turn_ring;
  Barrier deposited[kTurnStages];  // between a turn's full and its empty

  FG_INLINE SwizzledTile<kKeyTile> v(u32 stage) const { return {shared_address(rest) + stage * kVBytes}; }
  FG_INLINE SwizzledTile<kQueryTile> dout(u32 stage) const {
    if constexpr (C::kSwapping) return q[stage ^ 1];
    return {shared_address(rest) + kDOutAt + stage * kDOutBytes};
  }
  // ds holds the gradient of the scores, a row for each key.
  FG_INLINE SwizzledTile<kKeyTile> ds(u32 stage) const { return {shared_address(rest) + kDSAt + stage * kDSBytes}; }

  FG_INLINE void init() {
    constexpr int kWarps = kKeyWarps + (C::kDK ? kQueryWarps : 0);
    job_ring.init(32 * (kWarps + C::kDK)), k_ring.init(kWarps), turn_ring.init(32);
    for (Barrier& b : deposited) b.init(kQueryWarps);
    v_ring.init(kKeyWarps), q_ring.init(32 * kKeyWarps), dout_ring.init(kKeyWarps);
    for (int s = 0; s < C::kDSStages; ++s) ds_ring.full[s].init(kKeyWarps), ds_ring.empty[s].init(kQueryWarps);
  }
};

// release_stage gives up a stage for the whole warp, and moves on to the next.
template <int Stages> FG_INLINE void release_stage(Ring<Stages>& ring, Cursor<Stages>& at) {
  __syncwarp();
  if (elect_one()) ring.release(at);
  at.advance();
}

// release_by_lanes is for a stage that lanes read themselves. It takes no longer,
// and racecheck cannot follow an order that rests on __syncwarp.
template <int Stages> FG_INLINE void release_by_lanes(Ring<Stages>& ring, Cursor<Stages>& at) {
  ring.release(at);
  at.advance();
}

// receive_job hands the warp the block's next job, in uniform registers.
template <class C> FG_INLINE Job receive_job(GradStorage<C>& s, Cursor<2>& at) {
  s.job_ring.wait_full(at);
  const Job seen = s.jobs[at.stage];
  const Job job{__shfl_sync(kAllLanes, seen.batch, 0), __shfl_sync(kAllLanes, seen.head, 0), __shfl_sync(kAllLanes, seen.key_tile, 0)};
  release_by_lanes(s.job_ring, at);
  return job;
}

// store_rows writes factor × a warp's 16 rows of an accumulator, from (row, col)
// on, clipped to Rows × Cols. The four threads of a row trade pairs first, so
// that each stores 16 bytes. met gives the other side's rows that a row meets.
template <class C, class Layout, int Rows, int Cols, class Elem, int N, class Met>
FG_INLINE void store_rows(Elem* head, int row, int col, const float (&sums)[N], float factor, Met met) {
  const u32 quarter = lane_id() % 4;
  row += lane_id() / 4, col += 8 * quarter;
  Elem* const at = head + Layout::at(0, 0, row) + col;
  const bool blind[2] = {kClearsBlindRows<C> && met(row).empty(), kClearsBlindRows<C> && met(row + 8).empty()};
#pragma unroll
  for (int i = 0; i < N; i += 16) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = pack2<Elem>(factor * sums[i + 4 * j + 2 * half], factor * sums[i + 4 * j + 2 * half + 1]);
#pragma unroll
      for (int bit = 1; bit <= 2; ++bit) {
        const bool upper = quarter & bit;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (j & bit) continue;
          const u32 got = __shfl_xor_sync(kAllLanes, upper ? pairs[j] : pairs[j + bit], bit);
          pairs[j] = upper ? got : pairs[j], pairs[j + bit] = upper ? pairs[j + bit] : got;
        }
      }
      if (u32(row + 8 * half) < Rows && (Cols % 64 == 0 || col + 2 * i < Cols)) {
        *reinterpret_cast<uint4*>(at + 8 * half * Layout::kRow + 2 * i) = blind[half] ? uint4{} : uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
}
