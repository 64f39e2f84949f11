// How the Hopper backward cuts the band into tiles, and what its warps share.
// C is the generated configuration: attention_problem.cuh's P with the
// gradients' Strides and the choices of attngrad's tiling.
#pragma once
#include "attention_grad_problem.cuh"
#include "relay.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

#ifndef XK
#define XK (kInProducts > 160 ? 208 : 192)
#endif
#ifndef XBULK
#define XBULK 0
#endif
#ifndef XTURNS
#define XTURNS 2
#endif
#ifndef XNOFENCE
#define XNOFENCE 0
#endif
#ifndef XNODQ
#define XNODQ 0
#endif
constexpr int kKeyTile = 128;  // 64 keys for each of two warpgroups
constexpr int kKeyWarps = 8, kQueryWarps = 4;
constexpr int kTurnStages = XTURNS;

// Registers shares the SM's registers among the warpgroups. A key owner needs
// about 32 beside those that its products use.
template <class C> struct Registers {
  static constexpr int kInProducts = (C::kDK * C::kWidth + C::kDV * C::kValueWidth) / 2 + C::kQueryTile * 3 / 4;
  static constexpr int kKeys = !C::kDK ? 232 : XK;
  static constexpr int kLoader = kKeys >= 208 ? 24 : 32;
  static constexpr int kQueries = kKeys > 208 ? 72 : 512 - 2 * kKeys - kLoader;
};

// Query tile t starts at query t·kQueryTile − kShift. The shift lines the band's
// edge up with the tiles, which saves one of them for each key tile.
template <class C> FG_INLINE int first_query(int tile) { return tile * C::kQueryTile - C::kShift; }

// query_tiles_of and key_tiles_of agree: each lists the tiles with which the
// given one has a visible pair. Relays count on it.
template <class C> FG_INLINE Span query_tiles_of(int key_tile) {
  const auto [first, end] = queries_seeing<C>(key_tile * kKeyTile, kKeyTile);
  if (end <= first) return {0, 0};
  return {int(u32(first + C::kShift) / C::kQueryTile), int(u32(end + C::kShift - 1) / C::kQueryTile + 1)};
}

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

// Walk visits a job's query tiles from the last to the first, so a lower key tile
// reaches a query tile no later than a higher one, as ordered relays need.
template <class C> struct Walk {
  Span tiles;
  int tile, member = 0;  // member counts the job's heads

  FG_INLINE explicit Walk(const Job& job) : tiles(query_tiles_of<C>(job.key_tile)), tile(tiles.end - 1) {}
  FG_INLINE bool done() const { return tile < tiles.first; }
  FG_INLINE void advance() {
    if constexpr (C::kJobHeads == 1) {
      --tile;
    } else if constexpr (C::kHeadsInner) {
      if (++member == C::kJobHeads) member = 0, --tile;
    } else {
      if (--tile < tiles.first && ++member < C::kJobHeads) tile = tiles.end - 1;
    }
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

template <class C> struct GradArgs {
  using Elem = typename C::Elem;
  const TensorMap &q, &k, &v, &dout;
  const float *scale, *bias;
  const RandomState* random;
  Elem *dq, *dk, *dv;
  const RowStats<C>* stats;
  u32 *next_job, *query_counts, *key_counts;  // all start as 0
  float *query_sums, *key_sums;
};

// QueryTurn is a turn at the relay of the query tile with the given Walk::number.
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
  u8 rest[kDSAt + (C::kDK ? C::kDSStages * kDSBytes + XBULK * 16384 : 0)];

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
  Ring<XBULK ? XBULK : 1> stage_ring;

  FG_INLINE SwizzledTile<kKeyTile> v(u32 stage) const { return {shared_address(rest) + stage * kVBytes}; }
  FG_INLINE SwizzledTile<kQueryTile> dout(u32 stage) const {
    if constexpr (C::kSwapping) return q[stage ^ 1];
    return {shared_address(rest) + kDOutAt + stage * kDOutBytes};
  }
  // ds holds the gradient of the scores, a row for each key.
  FG_INLINE SwizzledTile<kKeyTile> ds(u32 stage) const { return {shared_address(rest) + kDSAt + stage * kDSBytes}; }

  FG_INLINE void init() {
    constexpr int kWarps = kKeyWarps + (C::kDK ? kQueryWarps : 0);
    job_ring.init(kWarps + C::kDK), k_ring.init(kWarps), turn_ring.init(1);
    for (Barrier& b : deposited) b.init(kQueryWarps);
    for (int s = 0; s < XBULK; ++s) stage_ring.full[s].init(4), stage_ring.empty[s].init(1);
    v_ring.init(kKeyWarps), q_ring.init(kKeyWarps), dout_ring.init(kKeyWarps);
    for (int s = 0; s < C::kDSStages; ++s) ds_ring.full[s].init(kKeyWarps), ds_ring.empty[s].init(kQueryWarps);
  }
};

// release_stage gives up a stage for the whole warp, and moves on to the next.
template <int Stages> FG_INLINE void release_stage(Ring<Stages>& ring, Cursor<Stages>& at) {
  __syncwarp();
  if (elect_one()) ring.release(at);
  at.advance();
}

// receive_job hands the warp the block's next job, in uniform registers.
template <class C> FG_INLINE Job receive_job(GradStorage<C>& s, Cursor<2>& at) {
  s.job_ring.wait_full(at);
  const Job seen = s.jobs[at.stage];
  const Job job{__shfl_sync(kAllLanes, seen.batch, 0), __shfl_sync(kAllLanes, seen.head, 0), __shfl_sync(kAllLanes, seen.key_tile, 0)};
  release_stage(s.job_ring, at);
  return job;
}

// store_rows writes factor × a warp's 16 rows of an accumulator, from (row, col)
// on, clipped to Rows × Cols. The four threads of a row trade pairs first, so
// that each stores 16 bytes.
template <class Layout, int Rows, int Cols, class Elem, int N>
FG_INLINE void store_rows(Elem* head, int row, int col, const float (&sums)[N], float factor) {
  const u32 quarter = lane_id() % 4;
  row += lane_id() / 4, col += 8 * quarter;
  Elem* const at = head + Layout::at(0, 0, row) + col;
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
        *reinterpret_cast<uint4*>(at + 8 * half * Layout::kRow + 2 * i) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
}
