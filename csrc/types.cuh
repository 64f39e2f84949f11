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

#define FG_INLINE __device__ __forceinline__

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

// cast converts between element types, rounding to nearest even.
template <class To, class From> FG_INLINE To cast(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<From, bf16>) {
    return cast<To>(__uint_as_float(u32(x.bits) << 16));
  } else if constexpr (kSame<From, f16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return cast<To>(wide);
  } else if constexpr (kSame<To, bf16>) {
    bf16 narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(float(x)));
    return narrow;
  } else if constexpr (kSame<To, f16>) {
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(float(x)));
    return narrow;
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
