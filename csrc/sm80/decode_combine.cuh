// Merging the softmaxes of several ranges of keys, within a block of sm80/decode.cuh and across its splits.
#pragma once
#include "common/attention_operands.cuh"
#include "sm90/remote_store.cuh"

namespace decode {

// Combine says what merges the splits. Each way takes them in order, so results repeat exactly.
enum class Combine {
  kNone,       // there is one
  kCluster,    // they are a cluster, whose blocks share out the rows (sm_90a only)
  kLastBlock,  // the last of them to finish
  kKernel,     // a second kernel
};

// Partial is one row's softmax over some keys: their greatest score, and relative
// to it the sum of the weights and the accumulated output.
template <class P> struct Partial {
  f32 row_max, row_sum, acc_o[P::kValueDim];
};

// origin is what scores are measured from. A row that has seen no key has no row max.
FG_INLINE f32 origin(f32 row_max) { return row_max == -infinity<f32>() ? 0 : row_max; }

template <class P> FG_INLINE f32 weight(f32 score, f32 row_max) {
  return sizeof(typename P::Result) == 2 ? __expf(score - origin(row_max)) : expf(score - origin(row_max));
}

// Merged is one column of several partials, and of a sink, taken together.
struct Merged { f32 row_max, row_sum, acc_o; };

template <int kCount, class P> FG_INLINE Merged merge(const Partial<P>* parts, int col, f32 sink) {
  Merged all{sink, 0, 0};
#pragma unroll 16
  for (int i = 0; i < kCount; ++i) all.row_max = fmax(all.row_max, parts[i].row_max);
  all.row_sum = weight<P>(sink, all.row_max);
#pragma unroll 16
  for (int i = 0; i < kCount; ++i) {
    const f32 w = weight<P>(parts[i].row_max, all.row_max);
    all.row_sum += w * parts[i].row_sum;
    all.acc_o += w * parts[i].acc_o[col];
  }
  return all;
}

// Results turns partials into the output. Rows are numbered over [batch, head, query].
template <class P> struct Results {
  typename P::Result* out;
  Partial<P>* partials;  // [row][split]
  u32* tally;            // for each set of splits, the number that have finished
  Optional<P> optional;

  FG_INLINE void keep(const Merged& all, u64 row, int col, int split) const {
    Partial<P>& to = partials[row * P::kSplits + split];
    if (col == 0) to.row_max = all.row_max, to.row_sum = all.row_sum;
    to.acc_o[col] = all.acc_o;
  }

  // finish takes kCols neighbouring columns, and loads all that they need before it stores any.
  template <int kCount, int kCols = 1> FG_INLINE void finish(const Partial<P>* parts, u64 row, int col) const {
    const int head = row / P::kQueries % P::kHeads;
    const f32 sink = P::kSinks ? optional.sinks[head] : -infinity<f32>();
    Merged merged[kCols];
#pragma unroll
    for (int i = 0; i < kCols; ++i) merged[i] = merge<kCount>(parts, col + i, sink);
#pragma unroll
    for (int i = 0; i < kCols; ++i) {
      const Merged& all = merged[i];
      const f32 mean = all.row_sum == 0 ? 0 : all.acc_o / all.row_sum / kHeadroom<P>;
      out[P::Out::at(row / P::kQueries / P::kHeads, head, row % P::kQueries) + col + i] = cast<typename P::Result>(mean);
    }
    if (P::kLSE && col == 0) optional.lse[row] = origin(merged[0].row_max) + logf(merged[0].row_sum);
  }

  // finish_if_last follows a block's calls of keep.
  template <int kThreads> FG_INLINE void finish_if_last(u32 set, u64 first_row, int rows) const {
    u32 before = 0;
    __syncthreads();
    if (threadIdx.x == 0) {  // the last one leaves 0
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(tally + set), "n"(P::kSplits - 1) : "memory");
    }
    if (!__syncthreads_or(before == P::kSplits - 1)) return;
    constexpr int kCols = P::kValueDim % 128 == 0 && P::kSplits <= 16 ? 4 : P::kValueDim % 2 == 0 && P::kSplits <= 16 ? 2 : 1;
#pragma unroll 1
    for (int i = threadIdx.x * kCols; i < rows * P::kValueDim; i += kThreads * kCols) {
      const u64 row = first_row + i / P::kValueDim;
      finish<P::kSplits, kCols>(partials + row * P::kSplits, row, i % P::kValueDim);
    }
  }
};

// Inbox is where the blocks of a cluster send their partials, of at most kRows rows. Split s finishes rows s, s + kSplits, ...
template <class P, int kRows, bool = P::kCombine == Combine::kCluster> struct Inbox {};

template <class P, int kRows> struct Inbox<P, kRows, true> {
  Partial<P> parts[tiles_of(kRows, P::kSplits)][P::kSplits];
  Barrier complete;

  static FG_INLINE int own_rows(int rows, int split) { return (rows - split + P::kSplits - 1) / P::kSplits; }

  FG_INLINE void open(int rows, int split) {
    if (threadIdx.x == 0) complete.init(1), complete.arrive_expecting(own_rows(rows, split) * sizeof parts[0]);
    publish_barriers<P::kSplits>();
  }

  FG_INLINE void send(const Merged& all, int row, int col, int split) {
    const auto put = [&](f32& to, f32 x) { store_in_block(shared_address(&to), x, complete, row % P::kSplits); };
    Partial<P>& to = parts[row / P::kSplits][split];
    if (col == 0) put(to.row_max, all.row_max), put(to.row_sum, all.row_sum);
    put(to.acc_o[col], all.acc_o);
  }

  template <int kThreads> FG_INLINE void finish(const Results<P>& results, u64 first_row, int rows, int split) {
    complete.wait<true>(0);
    for (int i = threadIdx.x; i < own_rows(rows, split) * P::kValueDim; i += kThreads) {
      const int own = i / P::kValueDim;
      results.template finish<P::kSplits>(parts[own], first_row + own * P::kSplits + split, i % P::kValueDim);
    }
  }
};

// combine is the second kernel: a block for each row, and a thread for each column.
template <class P> FG_INLINE void combine(const Results<P>& results) {
  if (threadIdx.x >= P::kValueDim) return;
  results.template finish<P::kSplits>(results.partials + u64(blockIdx.x) * P::kSplits, blockIdx.x, threadIdx.x);
}

}  // namespace decode
