// A few consecutive elements of a row, held in registers, and their loads and stores.
//
// Where a function takes `at`, at(i) is the offset of element i, and elements
// come in runs of kRun that are contiguous and aligned to their length.
#pragma once
#include "common/philox.cuh"

// kSharing is how many of N elements of type T are converted and kept together.
template <class T, int N> constexpr int kSharing = kFP8<T> && N % 4 == 0 ? 4 : sizeof(T) == 2 && N % 2 == 0 ? 2 : 1;

// Pack keeps elements as they are stored, so that a load need not be waited
// for until its value is used.
template <class T, int N, int = kSharing<T, N>> struct Pack {
  T element[N];

  template <class Real> FG_INLINE Real get(int i) const { return cast<Real>(element[i]); }
  FG_INLINE T raw(int i) const { return element[i]; }
  FG_INLINE void set_raw(int i, T x) { element[i] = x; }
  template <class Real> FG_INLINE void set(const Real (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) element[i] = cast<T>(x[i]);
  }
};

// 16-bit elements go two to a register.
template <class T, int N> struct Pack<T, N, 2> {
  u32 word[N / 2];

  template <class Real> FG_INLINE Real get(int i) const {
    const float2 pair = unpack2<T>(word[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }
  FG_INLINE T raw(int i) const { return T{u16(word[i / 2] >> 16 * (i % 2))}; }
  // set_raw must be called in order of i.
  FG_INLINE void set_raw(int i, T x) { word[i / 2] = i % 2 ? word[i / 2] | u32(x.bits) << 16 : x.bits; }
  template <class Real> FG_INLINE void set(const Real (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 2) word[i / 2] = pack2<T>(float(x[i]), float(x[i + 1]));
  }
};

// FP8 elements go four to a register.
template <class T, int N> struct Pack<T, N, 4> {
  u32 word[N / 4];

  template <class Real> FG_INLINE Real get(int i) const {
    const float2 pair = unpack2<f16>(widen2<T>(word[i / 4] >> 16 * (i / 2 % 2)));
    return i % 2 ? pair.y : pair.x;
  }
  FG_INLINE T raw(int i) const { return T{u8(word[i / 4] >> 8 * (i % 4))}; }
  // set_raw must be called in order of i.
  FG_INLINE void set_raw(int i, T x) { word[i / 4] = i % 4 ? word[i / 4] | u32(x.bits) << 8 * (i % 4) : x.bits; }
  template <class Real> FG_INLINE void set(const Real (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 4) word[i / 4] = narrow4<T>(float(x[i]), float(x[i + 1]), float(x[i + 2]), float(x[i + 3]));
  }
};

// A lone pair of FP8 elements, as a tensor core leaves its accumulators, takes one conversion.
template <class T> requires kFP8<T> struct Pack<T, 2, 1> {
  u16 pair;

  template <class Real> FG_INLINE Real get(int i) const { return cast<Real>(f16{u16(widen2<T>(pair) >> 16 * i)}); }
  FG_INLINE T raw(int i) const { return T{u8(pair >> 8 * i)}; }
  FG_INLINE void set_raw(int i, T x) { pair = i ? pair | x.bits << 8 : x.bits; }
  template <class Real> FG_INLINE void set(const Real (&x)[2]) { pair = narrow2<T>(float(x[0]), float(x[1])); }
};

// Bits is a type that one instruction moves.
template <int kBytes> struct Bits;
template <> struct Bits<2> { using Type = u16; };
template <> struct Bits<4> { using Type = u32; };
template <> struct Bits<8> { using Type = uint2; };
template <> struct Bits<16> { using Type = uint4; };

template <int N, int kRun, class T, class At> FG_INLINE Pack<T, N> load_pack(const T* base, At at) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; i += kRun) {
    if constexpr (kRun == 1) {
      pack.set_raw(i, base[at(i)]);
    } else {
      const auto bits = *reinterpret_cast<const typename Bits<kRun * sizeof(T)>::Type*>(base + at(i));
      memcpy(reinterpret_cast<char*>(&pack) + i * sizeof(T), &bits, sizeof bits);
    }
  }
  return pack;
}

template <int N, int kRun, class T, class At> FG_INLINE void store_pack(T* base, const Pack<T, N>& pack, At at) {
#pragma unroll
  for (int i = 0; i < N; i += kRun) {
    if constexpr (kRun == 1) {
      base[at(i)] = pack.raw(i);
    } else {
      typename Bits<kRun * sizeof(T)>::Type bits;
      memcpy(&bits, reinterpret_cast<const char*>(&pack) + i * sizeof(T), sizeof bits);
      *reinterpret_cast<decltype(bits)*>(base + at(i)) = bits;
    }
  }
}

// load_ragged is load_pack where a row's last pack, which is not `whole`, has only kRest elements. The others are arbitrary.
template <int N, int kRun, int kRest, class T, class At> FG_INLINE Pack<T, N> load_ragged(const T* base, bool whole, At at) {
  if constexpr (kRun == 1) {  // with no branch, behind which packing would wait for the loads
    return load_pack<N, 1>(base, [=](int i) { return i < kRest || whole ? at(i) : at(0); });
  } else {
    if (whole) return load_pack<N, kRun>(base, at);
    return load_pack<N, 1>(base, [=](int i) { return at(i < kRest ? i : 0); });
  }
}

// store_first stores the kRest elements that a ragged pack has.
template <int kRest, int N, class T, class At> FG_INLINE void store_first(T* base, const Pack<T, N>& pack, At at) {
#pragma unroll
  for (int i = 0; i < kRest; ++i) base[at(i)] = pack.raw(i);
}

// store_shifted stores a pack of 8 or 16 bytes that is contiguous but starts anywhere. Where the next lane holds the pack after
// it, the end of this one and the start of that go out as one aligned vector. What no vector covers goes element by element.
template <int N, class T> FG_INLINE void store_shifted(T* to, const Pack<T, N>& pack) {
  constexpr u32 kBytes = sizeof pack, kWords = kBytes / 4;
  const u32 active = __activemask(), lane = threadIdx.x % 32;
  const u64 address = reinterpret_cast<u64>(to);
  const bool leads = (__shfl_down_sync(active, address, 1) == address + kBytes) & (active >> lane >> 1);
  const bool follows = __ballot_sync(active, leads) << 1 >> lane & 1;
  const u32 head = -u32(address) % kBytes;  // the bytes before the boundary
  u32 words[2 * kWords];
  memcpy(words, &pack, kBytes);
#pragma unroll
  for (int w = 0; w < kWords; ++w) words[kWords + w] = __shfl_down_sync(active, words[w], 1);
#pragma unroll
  for (int by = kWords / 2; by > 0; by /= 2) {  // registers cannot be indexed by head
#pragma unroll
    for (int w = 0; w < kWords + by; ++w) words[w] = head / 4 & by ? words[w + by] : words[w];
  }
  if constexpr (sizeof(T) < 4) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[w] = __funnelshift_r(words[w], words[w + 1], head * 8);
  }
  typename Bits<kBytes>::Type bits;
  memcpy(&bits, words, kBytes);
  const bool covered = leads || head == 0;
  if (covered) *reinterpret_cast<decltype(bits)*>(to + head / sizeof(T)) = bits;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (!(i * sizeof(T) < head ? follows : covered)) to[i] = pack.raw(i);
  }
}

// unaligned_keep_bits has bit i set where dropout keeps element first + i, for i below 8. Those span two Philox blocks.
template <class Index> FG_INLINE u32 unaligned_keep_bits(const RandomState& random, u32 ordinal, u32 threshold, Index first) {
  const uint4 low = philox(random, ordinal, first / 8), high = philox(random, ordinal, first / 8 + 1);
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) bits |= u32(keeps(low, i, threshold)) << i | u32(keeps(high, i, threshold)) << (8 + i);
  return bits >> u32(first % 8) & 0xff;
}

// draw_unaligned_keep is draw_keep for N consecutive elements that start anywhere.
template <int N, class At> FG_INLINE Pack<f32, N> draw_unaligned_keep(const RandomState& random, u32 ordinal, u32 threshold, At at) {
  const u32 bits = unaligned_keep_bits(random, ordinal, threshold, at(0));
  Pack<f32, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.element[i] = bits >> i & 1 ? 1.0f : 0.0f;
  return pack;
}

// draw_keep gives 1 where dropout keeps an element and 0 elsewhere, from one Philox block a run.
template <int N, int kRun, class At>
FG_INLINE Pack<f32, N> draw_keep(const RandomState& random, u32 ordinal, u32 threshold, At at) {
  Pack<f32, N> pack;
#pragma unroll
  for (int i = 0; i < N; i += kRun) {
    const auto first = at(i);
    const uint4 block = philox(random, ordinal, first / 8);
    const u32 lane = first & (8 - kRun);  // written so that the compiler knows the low bits
#pragma unroll
    for (int j = 0; j < kRun; ++j) pack.element[i + j] = keeps(block, lane | j, threshold);
  }
  return pack;
}

template <int N, int kRun, class At> FG_INLINE Pack<f32, N> draw_uniform(const RandomState& random, u32 ordinal, At at) {
  Pack<f32, N> pack;
#pragma unroll
  for (int i = 0; i < N; i += kRun) {
    const auto first = at(i);
    const uint4 block = philox(random, ordinal, first / 4);
    const u32 lane = first & (4 - kRun);
#pragma unroll
    for (int j = 0; j < kRun; ++j) pack.element[i + j] = uniform(block, lane | j);
  }
  return pack;
}
