// Element types and their conversions. Kernels include no toolkit header.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct e8m0 { u8 bits; };

#define FG_INLINE __device__ __forceinline__

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

template <class T> constexpr bool kFP8 = kSame<T, e4m3> || kSame<T, e5m2>;

template <class T> constexpr bool kInteger = kSame<T, i32> || kSame<T, i64>;

// least_integer is the most negative value of i32 or i64.
template <class T> FG_INLINE constexpr T least_integer() { return T(1ull << (8 * sizeof(T) - 1)); }

// round_fp8 is the conversion instruction of sm_89, for cards that lack it.
template <class T> FG_INLINE u32 round_fp8(float x) {
  constexpr bool k43 = kSame<T, e4m3>;
  constexpr u32 kBias = k43 ? 7 : 15, kDropped = k43 ? 20 : 21;  // of the 23 bits of a float's fraction
  // Floats near kGrid are as far apart as T's subnormals, so adding it rounds to them.
  constexpr float kLeastNormal = k43 ? 0x1p-6f : 0x1p-14f, kGrid = kLeastNormal * (1 << kDropped);
  const float size = fminf(fabsf(x), k43 ? 448.0f : 57344.0f);
  const u32 bits = __float_as_uint(size) - ((127 - kBias) << 23);
  const u32 normal = (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const u32 subnormal = __float_as_uint(__fadd_rn(size, kGrid)) & 0xff;
  return x != x ? 0x7f : (size < kLeastNormal ? subnormal : normal) | (__float_as_uint(x) >> 24 & 0x80);
}

// narrow2 rounds two floats to nearest even as a pair of FP8 elements, lo at the
// lower address. It saturates, infinities too, and turns any NaN into 0x7f.
template <class T> FG_INLINE u16 narrow2(float lo, float hi) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  if constexpr (kSame<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(hi), "f"(lo));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(hi), "f"(lo));
  }
  return pair;
#else
  return round_fp8<T>(lo) | round_fp8<T>(hi) << 8;
#endif
}

// narrow4 is narrow2 for a whole register, with a at the lowest address.
template <class T> FG_INLINE u32 narrow4(float a, float b, float c, float d) {
  u32 word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(narrow2<T>(a, b)), "h"(narrow2<T>(c, d)));
  return word;
}

// widen2 turns a pair of FP8 elements into a pair of f16, which is exact.
template <class T> FG_INLINE u32 widen2(u16 pair) {
  const u32 high = __byte_perm(pair, 0, 0x1404);  // an e5m2 is the upper byte of an f16
  if constexpr (kSame<T, e5m2>) return high;
  u32 halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#else
  // One more bit of exponent makes it an f16 that is 256 times too small. Only NaN's seven ones carry.
  const u32 size = high >> 1 & 0x3f803f80u, nan = (size + 0x00800080u) & 0x40004000u;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(size | nan | (high & 0x80008000u)), "r"(0x5c005c00u));
#endif
  return halves;
}

// ceil_e8m0 is the least power of two from 2^-127 to 2^127 that is no less than x, or NaN.
// It holds no asm, which the compiler would repeat for each element of a block.
FG_INLINE float ceil_e8m0(float x) {
  const float up = __uint_as_float(min((__float_as_uint(x) + 0x7fffffu) & 0x7f800000u, 0x7f000000u));
  const float low = x <= 0x1p-127f ? 0x1p-127f : x;
  return x > 0x1p-127f ? up : low;
}

// cast converts between element types, rounding to nearest even. FP8 saturates, and e8m0 rounds up.
template <class To, class From> FG_INLINE To cast(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<From, bf16>) {
    return cast<To>(__uint_as_float(u32(x.bits) << 16));
  } else if constexpr (kSame<From, f16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return cast<To>(wide);
  } else if constexpr (kFP8<From>) {
    return cast<To>(f16{u16(widen2<From>(x.bits))});
  } else if constexpr (kSame<From, e8m0>) {
    return cast<To>(__uint_as_float(max(u32(x.bits) << 23, 0x00400000u) | (x.bits + 1 & 256) << 14));
  } else if constexpr (kFP8<To>) {
    return To{u8(narrow2<To>(float(x), 0.0f))};
  } else if constexpr (kSame<To, e8m0>) {
    return e8m0{u8(__float_as_uint(ceil_e8m0(float(x))) >> 23)};
  } else if constexpr (kSame<To, bf16>) {
    bf16 narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(float(x)));
    return narrow;
  } else if constexpr (kSame<To, f16>) {
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(float(x)));
    return narrow;
  } else if constexpr (kInteger<To> && (kSame<From, f32> || kSame<From, f64>)) {  // as graph.Truncate does
    return x >= From(least_integer<To>()) && x < -From(least_integer<To>()) ? To(x) : least_integer<To>();
  } else {
    return To(x);
  }
}

// pack2 rounds two floats to a pair of 16-bit elements, lo at the lower address.
template <class T> FG_INLINE u32 pack2(float lo, float hi) {
  u32 pair;
  if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(hi), "f"(lo));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(hi), "f"(lo));
  }
  return pair;
}

template <class T> FG_INLINE float2 unpack2(u32 pair) {
  if constexpr (kSame<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return {cast<float>(f16{u16(pair)}), cast<float>(f16{u16(pair >> 16)})};
  }
}

template <class T> FG_INLINE T infinity() { return T(__uint_as_float(0x7f800000u)); }

// lowest is where a search for a maximum starts.
template <class T> FG_INLINE T lowest() {
  if constexpr (kInteger<T>) {
    return least_integer<T>();
  } else {
    return -infinity<T>();
  }
}
