// What both backward paths add to common/attention_problem.cuh. They work on transposed
// scores: a warp's accumulator has 16 keys as rows, and queries as columns.
#pragma once
#include "common/attention_operands.cuh"

// queries_seeing gives the queries that see any of `count` keys from `key` on.
template <class P> FG_INLINE Span queries_seeing(int key, int count) {
  return {max(key - P::kHi, 0), min(min(key + count, P::kKeys) - P::kLo, P::kQueries)};
}

// clear_dbias has the block, or its first threads, zero the bias's gradient for a head's queries, as far as it has them.
template <class P> FG_INLINE void clear_dbias(typename P::Real* dbias, int batch, int head, Span queries, u32 threads = blockDim.x) {
  const i64 first = row_number<P>(batch, head, max(queries.first, 0)), end = row_number<P>(batch, head, min(queries.end, P::kQueries));
  for (i64 i = first * P::kKeys + threadIdx.x; i < end * P::kKeys; i += threads) dbias[i] = 0;
}
