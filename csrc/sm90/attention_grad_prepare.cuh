// The pass before the Hopper backward. It fills each query tile's RowStats,
// clears the counters, and writes the zeros that no block of the main kernel
// may come by: dQ of queries that see no key, and the bias's gradient.
#pragma once
#include "sm90/attention_grad_storage.cuh"

constexpr int kPrepareRows = 64, kPrepareThreads = 256;

template <class Elem> FG_INLINE float dot8(uint4 a, uint4 b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = unpack2<Elem>(word_of(a, i)), y = unpack2<Elem>(word_of(b, i));
    sum += x.x * y.x + x.y * y.y;
  }
  return sum;
}

// find_visitors has the block read a query tile's column of the map.
template <class C> FG_INLINE Visitors find_visitors(const TileMap<C>& map, int batch, int head, int tile) {
  __shared__ Visitors found;
  if (threadIdx.x == 0) found = {C::kKeyTiles, 0};
  __syncthreads();
  for (int j = threadIdx.x; j < C::kKeyTiles; j += kPrepareThreads) {
    if (map.visits(batch, head, j, tile)) atomicMin(&found.first, j), atomicAdd(&found.count, 1);
  }
  __syncthreads();
  return found;
}

// Four threads share a row. Heads vary fastest over the grid, so blocks that run
// together read neighbouring memory whichever of head and position is outermost.
template <class C, class Elem = typename C::Elem>
FG_INLINE void prepare_rows(const Elem* out, const Elem* dout, const float* lse, const TileMap<C>& map, Elem* dq, float* dbias,
                            RowStats<C>* stats, Visitors* visitors, u32* counters) {
  allow_next_grid();
  wait_for_prior_grid();
  for (u64 i = u64(blockIdx.x) * kPrepareThreads + threadIdx.x; i < C::kCounters; i += u64(gridDim.x) * kPrepareThreads) counters[i] = 0;

  constexpr u32 kBlocks = C::kQueryTiles * C::kQueryTile / kPrepareRows;
  const u32 block = gridDim.x - 1 - blockIdx.x;  // what the main kernel needs first is then still in L2
  const int head = block % C::kHeads, batch = block / C::kHeads / kBlocks;
  const u32 row = block / C::kHeads % kBlocks * kPrepareRows + threadIdx.x / 4;
  const int query = row - C::kShift, first_col = threadIdx.x % 4 * 8;
  const u32 number = (batch * C::kHeads + head) * C::kQueryTiles + row / C::kQueryTile;
  const Span keys = keys_seen_by<C>(query, 1);
  bool masked = keys.end <= keys.first;
  if constexpr (TileMap<C>::kUsed) {
    const Visitors found = find_visitors(map, batch, head, row / C::kQueryTile);
    if (threadIdx.x == 0) visitors[number] = found;
    masked = found.count == 0;
  }
  if constexpr (C::kDBias) {
    const int first = query - int(threadIdx.x / 4);
    clear_dbias<C>(dbias, batch, head, {first, first + kPrepareRows});
  }

  float delta = 0, minus_lse = -infinity<float>();
  if (u32(query) < C::kQueries) {
    const float log_sum = lse[row_number<C>(batch, head, query)];
#pragma unroll
    for (int i = 0; i < C::kValueDim; i += 32) {
      const int col = first_col + i;
      if (col >= C::kValueDim) break;
      delta += dot8<Elem>(*reinterpret_cast<const uint4*>(out + C::Out::at(batch, head, query) + col),
                          *reinterpret_cast<const uint4*>(dout + C::DOut::at(batch, head, query) + col));
    }
    if (log_sum != -infinity<float>()) minus_lse = -kLog2E * log_sum;
    if (masked) {
      for (int col = first_col; col < C::kDim; col += 32) *reinterpret_cast<uint4*>(dq + C::DQ::at(batch, head, query) + col) = {};
    }
  }
  delta += __shfl_xor_sync(kAllLanes, delta, 1);
  delta += __shfl_xor_sync(kAllLanes, delta, 2);
  if (first_col == 0) {
    RowStats<C>& tile = stats[number];
    const int place = tile.place(row % C::kQueryTile);
    tile.minus_lse[place] = minus_lse, tile.delta[place] = delta;
  }
}
