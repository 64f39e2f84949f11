// Attention for a few queries against many keys, where reading K and V is all the cost.
//
// The queries of all heads that share a KV head are the 16 rows of one product,
// so each key is read once. The keys that they see are cut, at run time, into
// kSplits equal ranges, one a block. Tiles pass through a ring of kStages, and
// each warp takes 16 keys of a tile and keeps a softmax of its own. Warps are
// merged at the end of the block, and ranges by a second kernel.
//
// P is the generated Problem, with kWarps, kStages, kSplits and kSharedBytes added.
#pragma once
#include "common/attention_operands.cuh"
#include "sm80/attention_warp.cuh"
#include "sm80/decode_fp8.cuh"
#include "common/grid.cuh"

namespace decode {

constexpr int kRows = 16, kWarpKeys = 16;

// Partial is one row's softmax over some keys: their greatest score, and the sums
// of the weights and of the weighted values, both relative to it.
template <class P> struct Partial {
  f32 peak, total, sum[P::kValueDim];
};

// origin is what scores are measured from. A row that has seen no key has no peak.
FG_INLINE f32 origin(f32 peak) { return peak == -infinity<f32>() ? 0 : peak; }

template <class P> FG_INLINE f32 weight(f32 score, f32 peak) {
  return sizeof(typename P::Result) == 2 ? __expf(score - origin(peak)) : expf(score - origin(peak));
}

// Merged is one column of several partials, and of a sink, taken together.
struct Merged { f32 peak, total, sum; };

template <int kCount, class P> FG_INLINE Merged merge(const Partial<P>* parts, int col, f32 sink) {
  Merged all{sink, 0, 0};
#pragma unroll 16
  for (int i = 0; i < kCount; ++i) all.peak = fmax(all.peak, parts[i].peak);
  all.total = weight<P>(sink, all.peak);
#pragma unroll 16
  for (int i = 0; i < kCount; ++i) {
    const f32 w = weight<P>(parts[i].peak, all.peak);
    all.total += w * parts[i].total;
    all.sum += w * parts[i].sum[col];
  }
  return all;
}

// Results turns partials into the output. Rows are numbered over [batch, head, query].
template <class P> struct Results {
  typename P::Result* out;
  Partial<P>* partials;  // [row][split]
  Optional<P> optional;

  template <int kCount> FG_INLINE void finish(const Partial<P>* parts, u64 row, int col) const {
    const int head = row / P::kQueries % P::kHeads;
    const Merged all = merge<kCount>(parts, col, P::kSinks ? optional.sinks[head] : -infinity<f32>());
    const f32 mean = all.total == 0 ? 0 : all.sum / all.total;
    out[P::Out::at(row / P::kQueries / P::kHeads, head, row % P::kQueries) + col] = cast<typename P::Result>(mean);
    if (P::kLSE && col == 0) optional.lse[row] = origin(all.peak) + logf(all.total);
  }
};

// combine is the second kernel: a block for each row, and a thread for each column.
template <class P> FG_INLINE void combine(const Results<P>& results) {
  if (threadIdx.x >= P::kValueDim) return;
  results.template finish<P::kSplits>(results.partials + u64(blockIdx.x) * P::kSplits, blockIdx.x, threadIdx.x);
}

template <class P> struct Block {
  using Elem = typename P::Elem;
  using Stored = typename P::Stored;
  static constexpr bool kBytes = kFP8<Stored>;
  static constexpr int kQueryParts = kBytes ? kParts<typename P::Result> : 1;
  static constexpr int kThreads = 32 * P::kWarps, kTile = kWarpKeys * P::kWarps;
  static constexpr int kGroupRows = P::kHeads / P::kKVHeads * P::kQueries, kRowTiles = tiles_of(kGroupRows, kRows);
  static constexpr int kDim = padded_to(P::kDim, kBytes ? 32 : 16), kValueDim = padded_to(P::kValueDim, kBytes ? 32 : 16);
  template <int N> using Keys = PaddedTile<Stored, N, kDim, !kBytes>;
  template <int N> using Values = PaddedTile<Stored, N, kValueDim, false>;

  struct Shared {
    PaddedTile<Either<kBytes, bf16, Elem>, kRows, kDim, true> queries[kQueryParts];
    union {
      struct {
        Keys<kTile> keys;
        Values<kTile> values;
      } ring[P::kStages];
      Partial<P> parts[kRows][P::kWarps];
    };
  };
  static_assert(sizeof(Shared) <= P::kSharedBytes, "the launch gives too little shared memory");

  // Row is the running softmax of one of the two rows in a thread's part of a product.
  struct Row {
    u64 number;
    const f32* bias;
    Span seen;
    f32 peak, total;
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
  f32 sums[kValueDim / 2] = {};

  FG_INLINE void load_queries(const Elem* q, const Optional<P>& optional) {
#pragma unroll 4
    for (int i = threadIdx.x; i < kRows * kDim; i += kThreads) {
      const int row = i / kDim, col = i % kDim, head = (first_row + row) / P::kQueries % P::kHeads;
      const int query = (top + row) % P::kQueries;
      const Elem element = row < rows && col < P::kDim ? q[P::Q::at(batch, head, query) + col] : Elem{};
      if constexpr (kBytes) {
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

  // Element i of a thread's part of a product is in its row i/2%2, and in this column.
  static FG_INLINE int column_at(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

  // raise lifts a row's peak to cover its new scores, and shrinks the sums to match.
  FG_INLINE void raise(int half, const f32 (&scores)[8]) {
    Row& row = mine[half];
    f32 peak = fmax(fmax(scores[2 * half], scores[2 * half + 1]), fmax(scores[2 * half + 4], scores[2 * half + 5]));
    peak = fmax(peak, __shfl_xor_sync(kAllLanes, peak, 1));
    peak = fmax(peak, __shfl_xor_sync(kAllLanes, peak, 2));
    if (!(peak > row.peak)) return;
    const f32 shrink = weight<P>(row.peak, peak);
    row.peak = peak, row.total *= shrink;
#pragma unroll
    for (int i = 2 * half; i < kValueDim / 2; i += 4) sums[i] *= shrink, sums[i + 1] *= shrink;
  }

  // absorb adds the warp's keys of a stage, the first of which is `key`.
  FG_INLINE void absorb(const Optional<P>& optional, f32 scale, Descales descales, int stage, int key, int end) {
    constexpr int kHalves = kGroupRows > 8 ? 2 : 1;  // the lower rows are often all padding
    const auto column = [=](int i) { return min(key + column_at(i), P::kKeys - 1); };
    f32 bias[8], scores[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) bias[i] = P::kBias ? mine[i / 2 % 2].bias[column(i) * P::Bias::kCol] : 0;
    const auto& keys = reinterpret_cast<Keys<kWarpKeys>*>(&shared.ring[stage].keys)[warp];
    if constexpr (kBytes) {
      score_bytes(scores, shared.queries, keys);
      descale(scores, cast<f32>(descales.key));
    } else {
      multiply_transposed<P>(scores, shared.queries[0], 0, keys);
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
    for (int half = 0; half < kHalves; ++half) raise(half, scores);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Row& row = mine[i / 2 % 2];
      scores[i] = i / 2 % 2 < kHalves ? weight<P>(scores[i], row.peak) : 0;
      row.total += scores[i];
    }
    const auto& values = reinterpret_cast<Values<kWarpKeys>*>(&shared.ring[stage].values)[warp];
    if constexpr (kBytes) {
      descale(scores, cast<f32>(descales.value));
      add_bytes<kQueryParts>(sums, scores, values);
    } else {
      add_product<P>(sums, scores, values);
    }
  }

  // leave merges the warps, into the output or into this range's partials.
  FG_INLINE void leave(const Results<P>& results) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Partial<P>& part = shared.parts[lane_id() / 4 + 8 * half][warp];
      f32 total = mine[half].total;
      total += __shfl_xor_sync(kAllLanes, total, 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (lane_id() / 4 + 8 * half >= rows) continue;
      if (lane_id() % 4 == 0) part.peak = mine[half].peak, part.total = total;
#pragma unroll
      for (int i = 0; i < kValueDim / 2; ++i) {
        const int col = kBytes ? value_column(i) : column_at(i);
        if (i / 2 % 2 == half && col < P::kValueDim) part.sum[col] = sums[i];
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
        if (col == 0) to.peak = all.peak, to.total = all.total;
        to.sum[col] = all.sum;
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
      absorb(optional, scale, descales, stage, key + warp * kWarpKeys, end);
      descales = next;
    }
    __syncthreads();
    leave(results);
  }
};

}  // namespace decode
