// Split-KV attention (flash decoding) for a few queries against many keys, where reading K and V is all the cost.
//
// The queries of all heads that share a KV head are the 16 rows of one GEMM,
// so each key is read once. The keys that they see are cut, at run time, into
// kSplits equal ranges, one a block. Tiles pass through a ring of kStages, and
// each warp takes 16 keys of a tile and keeps a softmax of its own. Warps are
// merged at the end of the block, and ranges by a second kernel.
//
// P is the generated Problem, with kWarps, kStages, kSplits and kSharedBytes added.
#pragma once
#include "common/grid.cuh"
#include "sm80/attention_gemm.cuh"
#include "sm80/decode_combine.cuh"
#include "sm80/decode_fp8.cuh"

namespace decode {

constexpr int kRows = 16, kWarpKeys = 16;

template <class P> struct Block {
  using Elem = typename P::Elem;
  using Stored = typename P::Stored;
  static constexpr bool kIsFP8 = kFP8<Stored>;
  static constexpr int kQueryParts = kIsFP8 ? kParts<typename P::Result> : 1;
  static constexpr int kThreads = 32 * P::kWarps, kTile = kWarpKeys * P::kWarps;
  static constexpr int kGroupRows = P::kHeads / P::kKVHeads * P::kQueries, kRowTiles = tiles_of(kGroupRows, kRows);
  static constexpr int kDim = padded_to(P::kDim, kIsFP8 ? 32 : 16), kValueDim = padded_to(P::kValueDim, kIsFP8 ? 32 : 16);
  template <int N> using Keys = PaddedTile<Stored, N, kDim, !kIsFP8>;
  template <int N> using Values = PaddedTile<Stored, N, kValueDim, false>;

  struct Shared {
    PaddedTile<Either<kIsFP8, bf16, Elem>, kRows, kDim, true> queries[kQueryParts];
    union {
      struct {
        Keys<kTile> keys;
        Values<kTile> values;
      } ring[P::kStages];
      Partial<P> parts[kRows][P::kWarps];
    };
  };
  static_assert(sizeof(Shared) <= P::kSharedBytes, "the launch gives too little shared memory");

  // Row is the running softmax of one of the two rows in a thread's fragment.
  struct Row {
    u64 number;
    const f32* bias;
    Span seen;
    f32 row_max, row_sum;
  };

  // Descales holds those of key lane%16 of a warp's 16. They are loaded a tile ahead.
  struct Descales {
    typename P::DescaleK::Stored key;
    typename P::DescaleV::Stored value;
  };

  Shared& shared = shared_storage<Shared>();
  // Neighbouring blocks take neighbouring KV heads, which often share memory pages.
  const int top = blockIdx.x % kRowTiles * kRows, kv_head = blockIdx.x / kRowTiles % P::kKVHeads;
  const int split = blockIdx.x / (kRowTiles * P::kKVHeads) % P::kSplits, batch = blockIdx.x / (kRowTiles * P::kKVHeads * P::kSplits);
  const int rows = min(kGroupRows - top, kRows), warp = threadIdx.x / 32;
  const u64 first_row = (u64(batch) * P::kKVHeads + kv_head) * kGroupRows + top;
  Row mine[2];
  f32 acc_o[kValueDim / 2] = {};

  FG_INLINE void load_queries(const Elem* q, const Optional<P>& optional) {
#pragma unroll 4
    for (int i = threadIdx.x; i < kRows * kDim; i += kThreads) {
      const int row = i / kDim, col = i % kDim, head = (first_row + row) / P::kQueries % P::kHeads;
      const int query = (top + row) % P::kQueries;
      const Elem element = row < rows && col < P::kDim ? q[P::Q::at(batch, head, query) + col] : Elem{};
      if constexpr (kIsFP8) {
        f32 rest = cast<f32>(element) * optional.descale_q.of(batch, head, query);
#pragma unroll
        for (auto& part : shared.queries) rest -= cast<f32>(part.at[row][query_place(col)] = cast<bf16>(rest));
      } else {
        shared.queries[0].at[row][col] = element;
      }
    }
  }

  // A key past the end takes the last one's, since its own may be NaN.
  FG_INLINE Descales load_descales(const Optional<P>& optional, int key, int end) const {
    key = max(min(key + warp * kWarpKeys + int(lane_id() % 16), end - 1), 0);
    return {optional.descale_k.load(batch, kv_head, key), optional.descale_v.load(batch, kv_head, key)};
  }

  static FG_INLINE void descale(f32 (&scores)[8], f32 own) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int upper = i / 2 * 4 + i % 2;
      const f32 factor = __shfl_sync(kAllLanes, own, column_at(upper));
      scores[upper] *= factor, scores[upper + 2] *= factor;
    }
  }

  // fetch commits a group of copies even past the end, so that waits can count groups.
  FG_INLINE void fetch(const Stored* k, const Stored* v, int stage, int key, int end) {
    if (key < end) {
      auto& to = shared.ring[stage];
      to.keys.template fetch<typename P::K, P::kDim, kThreads>(k + P::K::at(batch, kv_head, key), end - key, P::kDim);
      to.values.template fetch<typename P::V, P::kValueDim, kThreads>(v + P::V::at(batch, kv_head, key), end - key, P::kValueDim);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Element i of a thread's fragment is in its row i/2%2, and in this column.
  static FG_INLINE int column_at(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

  // update_row_max lifts a row max to cover its new scores, and rescales the accumulators to match.
  FG_INLINE void update_row_max(int half, const f32 (&scores)[8]) {
    Row& row = mine[half];
    f32 tile_max = fmax(fmax(scores[2 * half], scores[2 * half + 1]), fmax(scores[2 * half + 4], scores[2 * half + 5]));
    tile_max = fmax(tile_max, __shfl_xor_sync(kAllLanes, tile_max, 1));
    tile_max = fmax(tile_max, __shfl_xor_sync(kAllLanes, tile_max, 2));
    if (!(tile_max > row.row_max)) return;
    const f32 rescale = weight<P>(row.row_max, tile_max);
    row.row_max = tile_max, row.row_sum *= rescale;
#pragma unroll
    for (int i = 2 * half; i < kValueDim / 2; i += 4) acc_o[i] *= rescale, acc_o[i + 1] *= rescale;
  }

  // attend adds the warp's keys of a stage, the first of which is `key`.
  FG_INLINE void attend(const Optional<P>& optional, f32 scale, Descales descales, int stage, int key, int end) {
    constexpr int kHalves = kGroupRows > 8 ? 2 : 1;  // the lower rows are often all padding
    const auto column = [=](int i) { return min(key + column_at(i), P::kKeys - 1); };
    f32 bias[8], scores[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) bias[i] = P::kBias ? mine[i / 2 % 2].bias[column(i) * P::Bias::kCol] : 0;
    const auto& keys = reinterpret_cast<Keys<kWarpKeys>*>(&shared.ring[stage].keys)[warp];
    if constexpr (kIsFP8) {
      gemm_qk_fp8(scores, shared.queries, keys);
      descale(scores, cast<f32>(descales.key));
    } else {
      gemm_nt<P>(scores, shared.queries[0], 0, keys);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Row& row = mine[i / 2 % 2];
      f32 value = scores[i] * scale;
      if constexpr (P::kScore) value = optional.score(value, row.number, column(i)).value;
      if constexpr (P::kBias) value += bias[i];
      scores[i] = key + column_at(i) >= row.seen.first && key + column_at(i) < min(row.seen.end, end) ? value : -infinity<f32>();
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) update_row_max(half, scores);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Row& row = mine[i / 2 % 2];
      scores[i] = i / 2 % 2 < kHalves ? weight<P>(scores[i], row.row_max) : 0;
      row.row_sum += scores[i];
    }
    const auto& values = reinterpret_cast<Values<kWarpKeys>*>(&shared.ring[stage].values)[warp];
    if constexpr (kIsFP8) {
      descale(scores, cast<f32>(descales.value));
      gemm_pv_fp8<kQueryParts>(acc_o, scores, values);
    } else {
      gemm_rs<P>(acc_o, scores, values);
    }
  }

  // merge_warps writes the output, or this range's partials.
  FG_INLINE void merge_warps(const Results<P>& results) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Partial<P>& part = shared.parts[lane_id() / 4 + 8 * half][warp];
      f32 row_sum = mine[half].row_sum;
      row_sum += __shfl_xor_sync(kAllLanes, row_sum, 1);
      row_sum += __shfl_xor_sync(kAllLanes, row_sum, 2);
      if (lane_id() / 4 + 8 * half >= rows) continue;
      if (lane_id() % 4 == 0) part.row_max = mine[half].row_max, part.row_sum = row_sum;
#pragma unroll
      for (int i = 0; i < kValueDim / 2; ++i) {
        const int col = kIsFP8 ? value_column(i) : column_at(i);
        if (i / 2 % 2 == half && col < P::kValueDim) part.acc_o[col] = acc_o[i];
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < rows * P::kValueDim; i += kThreads) {
      const int row = i / P::kValueDim, col = i % P::kValueDim;
      if constexpr (P::kSplits == 1) {
        results.template finish<P::kWarps>(shared.parts[row], first_row + row, col);
      } else {
        const Merged all = merge<P::kWarps>(shared.parts[row], col, -infinity<f32>());
        Partial<P>& to = results.partials[(first_row + row) * P::kSplits + split];
        if (col == 0) to.row_max = all.row_max, to.row_sum = all.row_sum;
        to.acc_o[col] = all.acc_o;
      }
    }
  }

  // run is the first kernel.
  FG_INLINE void run(const Elem* q, const Stored* k, const Stored* v, const Results<P>& results) {
    const Optional<P>& optional = results.optional;
    const Span all = keys_of_rows(optional, batch, 0, P::kQueries);
    const int each = padded_to(tiles_of(max(all.end - all.first, 0), P::kSplits), kWarpKeys);
    const int first = all.first + split * each, end = min(first + each, all.end);
    Descales descales = load_descales(optional, first, end);
#pragma unroll 1
    for (int stage = 0; stage < P::kStages - 1; ++stage) fetch(k, v, stage, first + stage * kTile, end);
    load_queries(q, optional);
    if (blockIdx.x == 0 && warp == 0) check_sequences(optional);
    const f32 scale = score_scale<P>(optional.scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(int(lane_id()) / 4 + 8 * half, rows - 1), query = (top + row) % P::kQueries;
      const f32* bias = optional.bias + P::Bias::at(batch, (first_row + row) / P::kQueries % P::kHeads, query);
      mine[half] = {first_row + row, bias, visible_keys(optional, batch, query), -infinity<f32>(), 0};
    }
#pragma unroll 1
    for (int key = first, stage = 0; key < end; key += kTile, stage = (stage + 1) % P::kStages) {
      asm volatile("cp.async.wait_group %0;" ::"n"(P::kStages - 2) : "memory");
      __syncthreads();  // this stage has arrived, and every warp has left the one before
      const Descales next = load_descales(optional, key + kTile, end);  // first, or they would queue behind the tile
      fetch(k, v, (stage + P::kStages - 1) % P::kStages, key + (P::kStages - 1) * kTile, end);
      attend(optional, scale, descales, stage, key + warp * kWarpKeys, end);
      descales = next;
    }
    __syncthreads();
    merge_warps(results);
  }
};

}  // namespace decode
