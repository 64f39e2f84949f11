// The k largest elements of each row. An element and its column make one key, so no two keys of a row are equal.
//
// A block takes a span of a row, and leaves a list of its largest keys, in order. The same kernel then runs on those
// lists, until one is left. Where k is too large for that to make progress, merge_lists ranks their keys instead.
//
// X is generated for each launch: it gives the type Real, the kCount elements or keys of a row and the kStride
// between rows, the kSpans that share it and their length kSpan, kListed, kThreads, kHeld packs of kWidth for each, and kK.
#pragma once
#include "common/grid.cuh"
#include "common/pack.cuh"

// Key sorts as graph.Descending does, and then by column. All keys are above Key{}.
template <class Real> struct Key;

template <> struct Key<f32> {
  u64 bits;

  static FG_INLINE Key of(f32 x, u32 column) {
    const u32 word = __float_as_uint(x + 0.0f);  // the sum has no -0, and one NaN, which is positive
    return {u64(word ^ (u32(i32(word) >> 31) | 0x80000000u)) << 32 | ~column};
  }
  FG_INLINE u32 column() const { return ~u32(bits); }
  FG_INLINE bool operator>(Key other) const { return bits > other.bits; }
  FG_INLINE Key warp_max() const {
    const u32 high = __reduce_max_sync(~0u, u32(bits >> 32));
    return {u64(high) << 32 | __reduce_max_sync(~0u, bits >> 32 == high ? u32(bits) : 0)};
  }
};

template <> struct Key<f64> {
  u64 value, tie;

  static FG_INLINE Key of(f64 x, u32 column) {
    const i64 word = x != x ? ~least_integer<i64>() : x == 0 ? 0 : __double_as_longlong(x);
    return {u64(word ^ (word >> 63 | least_integer<i64>())), ~column};
  }
  FG_INLINE u32 column() const { return ~u32(tie); }
  FG_INLINE bool operator>(Key other) const { return value != other.value ? value > other.value : tie > other.tie; }
  FG_INLINE Key warp_max() const {
    const u64 high = Key<f32>{value}.warp_max().bits;
    return {high, __reduce_max_sync(~0u, value == high ? u32(tie) : 0)};
  }
};

// A sink takes the key that has some rank in a list. Lists keeps it for the next launch.
template <class X> struct Lists {
  Key<typename X::Real>* keys;
  FG_INLINE void put(u64 list, u32 rank, Key<typename X::Real> key) const { keys[list * X::kListed + rank] = key; }
};

// Results takes values from the matrix, since keys lose their signs of zero. Value is void if they are not wanted.
template <u64 kK, u64 kStride, class T, class Value> struct Results {
  const T* matrix;
  Value* values;
  i64* columns;

  template <class Real> FG_INLINE void put(u64 row, u32 rank, Key<Real> key) const {
    columns[row * kK + rank] = key.column();
    if constexpr (!kSame<Value, void>) values[row * kK + rank] = cast<Value>(cast<Real>(matrix[row * kStride + key.column()]));
  }
};

// load_keys gives this thread's share of row[first, end), and Key{} past its end.
template <class X, class T> FG_INLINE void load_keys(Key<typename X::Real> (&keys)[X::kHeld * X::kWidth], const T* row, u32 first, u32 end) {
  using K = Key<typename X::Real>;
  const auto column = [=](int h) { return first + (h * X::kThreads + threadIdx.x) * X::kWidth; };
  if constexpr (kSame<T, K>) {
#pragma unroll
    for (int h = 0; h < X::kHeld; ++h) keys[h] = column(h) < end ? row[column(h)] : K{};
  } else {
    Pack<T, X::kWidth> packs[X::kHeld] = {};
#pragma unroll
    for (int h = 0; h < X::kHeld; ++h) {
      const u32 col = column(h);
      if (col + X::kWidth <= end) {
        packs[h] = load_pack<X::kWidth, X::kWidth>(row + col, [](int) { return 0; });
      } else if (X::kCount % X::kWidth != 0 && col < end) {
        packs[h] = load_pack<X::kWidth, 1>(row, [=](int i) { return least(col + i, end - 1); });
      }
    }
#pragma unroll
    for (int i = 0; i < X::kHeld * X::kWidth; ++i) {
      const u32 col = column(i / X::kWidth) + i % X::kWidth;
      keys[i] = col < end ? K::of(packs[i / X::kWidth].template get<typename X::Real>(i % X::kWidth), col) : K{};
    }
  }
}

// bound_of returns a key that at least kListed of the block's reach, or Key{}. Each warp
// vouches for its share of them among its threads' largest. For a list of one it is the block's largest.
template <class X, class K, int N> FG_INLINE K bound_of(const K (&keys)[N], K (&bounds)[X::kThreads / 32]) {
  constexpr int kWarps = X::kThreads / 32, kShare = (X::kListed + kWarps - 1) / kWarps;
  K own = {}, bound = {};
  if constexpr (kShare <= 32) {
#pragma unroll
    for (int i = 0; i < N; ++i) own = keys[i] > own ? keys[i] : own;
#pragma unroll 1
    for (int i = 0; i < kShare; ++i) {
      bound = own.warp_max();
      own = bound > own ? own : K{};
    }
  }
  if (lane_id() == 0) bounds[threadIdx.x / 32] = bound;
  __syncthreads();
#pragma unroll
  for (int w = 0; w < kWarps; ++w) bound = (X::kListed == 1 ? bounds[w] > bound : bound > bounds[w]) ? bounds[w] : bound;
  return bound;
}

// sort_keys is a bitonic sort, of a power of two of keys, that puts the largest first.
template <class K> FG_INLINE void sort_keys(K* keys, u32 count) {
  for (u32 run = 2; run <= count; run *= 2) {
    for (u32 apart = run / 2; apart > 0; apart /= 2) {
      __syncthreads();
      for (u32 pair = threadIdx.x; pair < count / 2; pair += blockDim.x) {
        const u32 i = 2 * pair - (pair & (apart - 1));
        const K a = keys[i], b = keys[i + apart];
        if (i & run ? a > b : b > a) keys[i] = b, keys[i + apart] = a;
      }
    }
  }
  __syncthreads();
}

template <class X> struct Candidates {
  Key<typename X::Real> keys[X::kListed == 1 ? 1 : X::kThreads * X::kHeld * X::kWidth], bounds[X::kThreads / 32];
  u32 count;
};

template <class X, class T, class Sink> FG_INLINE void list_largest(const T* rows, Sink sink) {
  using K = Key<typename X::Real>;
  auto& shared = shared_storage<Candidates<X>>();
  const u32 first = blockIdx.x % X::kSpans * X::kSpan;
  K keys[X::kHeld * X::kWidth];
  load_keys<X>(keys, rows + u64(blockIdx.x / X::kSpans) * X::kStride, first, least(first + X::kSpan, X::kCount));
  if (threadIdx.x == 0) shared.count = 0;
  const K bound = bound_of<X>(keys, shared.bounds);
  if constexpr (X::kListed == 1) {
    if (threadIdx.x == 0) sink.put(blockIdx.x, 0, bound);
  } else {
#pragma unroll
    for (const K key : keys) {
      if (key > K{} && !(bound > key)) shared.keys[atomicAdd(&shared.count, 1)] = key;
    }
    __syncthreads();
    const u32 count = shared.count;
    for (u32 rank = count + threadIdx.x; rank < X::kListed; rank += X::kThreads) sink.put(blockIdx.x, rank, K{});  // a short span
    if (count <= X::kThreads) {  // counting the larger keys takes no barriers
      if (threadIdx.x >= count) return;
      const K own = shared.keys[threadIdx.x];
      u32 rank = 0;
#pragma unroll 8
      for (u32 i = 0; i < count; ++i) rank += shared.keys[i] > own;
      if (rank < X::kListed) sink.put(blockIdx.x, rank, own);
      return;
    }
    const u32 padded = 2u << (31 - __clz(count - 1));
    for (u32 i = count + threadIdx.x; i < padded; i += X::kThreads) shared.keys[i] = K{};
    sort_keys(shared.keys, padded);
    for (u32 rank = threadIdx.x; rank < least(count, X::kListed); rank += X::kThreads) sink.put(blockIdx.x, rank, shared.keys[rank]);
  }
}

// merge_lists gives each key of a row's lists a thread, which counts the larger keys in every list by bisection.
template <class X, u64 kRows, class K, class Sink> FG_INLINE void merge_lists(const K* lists, Sink sink) {
  constexpr u64 kKeys = u64(X::kSpans) * X::kListed;
  const u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x, row = at / kKeys;
  if (row >= kRows || !(lists[at] > K{})) return;
  const K own = lists[at];
  u32 rank = 0;
  for (const K* list = lists + row * kKeys; list < lists + (row + 1) * kKeys && rank < X::kK; list += X::kListed) {
    u32 low = 0;
    for (u32 high = X::kListed; low < high;) {
      const u32 middle = (low + high) / 2;
      if (list[middle] > own) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    rank += low;
  }
  if (rank < X::kK) sink.put(row, rank, own);
}
