// Merging the softmaxes of several ranges of keys, within a block of sm80/decode.cuh and across its splits.
#pragma once
#include "common/attention_operands.cuh"

namespace decode {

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
  Optional<P> optional;

  template <int kCount> FG_INLINE void finish(const Partial<P>* parts, u64 row, int col) const {
    const int head = row / P::kQueries % P::kHeads;
    const Merged all = merge<kCount>(parts, col, P::kSinks ? optional.sinks[head] : -infinity<f32>());
    const f32 mean = all.row_sum == 0 ? 0 : all.acc_o / all.row_sum;
    out[P::Out::at(row / P::kQueries / P::kHeads, head, row % P::kQueries) + col] = cast<typename P::Result>(mean);
    if (P::kLSE && col == 0) optional.lse[row] = origin(all.row_max) + logf(all.row_sum);
  }
};

// combine is the second kernel: a block for each row, and a thread for each column.
template <class P> FG_INLINE void combine(const Results<P>& results) {
  if (threadIdx.x >= P::kValueDim) return;
  results.template finish<P::kSplits>(results.partials + u64(blockIdx.x) * P::kSplits, blockIdx.x, threadIdx.x);
}

}  // namespace decode
