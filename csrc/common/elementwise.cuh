// The elementwise functions that generated code calls and CUDA lacks.
#pragma once
#include "common/types.cuh"

// Fold is the op of a reduction. kMax gives NaN if any term is, and kMaxOfNumbers skips those.
enum class Fold { kSum, kMax, kMaxOfNumbers };

namespace op {

template <class T> FG_INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
template <class T> FG_INLINE T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }

// max and min give NaN if either operand is, unlike fmax and fmin. All four put -0 below +0.
FG_INLINE f64 max(f64 a, f64 b) { return a != a || b != b ? a + b : fmax(a, b); }
FG_INLINE f64 min(f64 a, f64 b) { return a != a || b != b ? a + b : fmin(a, b); }
template <class T> requires kInteger<T> FG_INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> requires kInteger<T> FG_INLINE T min(T a, T b) { return a < b ? a : b; }
FG_INLINE f32 max(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FG_INLINE f32 min(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class T> FG_INLINE T softplus(T x) { return max(x, T(0)) + log1p(exp(-fabs(x))); }

// abs_or_nan is NaN for an infinity too, so that fmax skips all that is not finite.
template <class T> FG_INLINE T abs_or_nan(T x) { return fabs(x + x * T(0)); }
template <class T> FG_INLINE T finite_abs(T x) { return fmax(abs_or_nan(x), T(0)); }

// over_power divides by the value of an e8m0, whose inverse is another.
FG_INLINE f32 over_power(f32 a, f32 power) {
  const f32 inverse = __int_as_float(::max(0x7f000000 - (__float_as_int(power) & 0x7f800000), 0x00400000));
  return a * (power == power ? inverse : power);
}
FG_INLINE f64 over_power(f64 a, f64 power) { return a / power; }

// rounded_mul is a product that the compiler may not merge into a following sum or product.
FG_INLINE f32 rounded_mul(f32 a, f32 b) { return __fmul_rn(a, b); }
FG_INLINE f64 rounded_mul(f64 a, f64 b) { return __dmul_rn(a, b); }

}  // namespace op

// Integer arithmetic as in Go. Signed overflow is undefined in C++, so it is done unsigned.
namespace wrapping {

template <class T> FG_INLINE T add(T a, T b) { return T(u64(a) + u64(b)); }
template <class T> FG_INLINE T sub(T a, T b) { return T(u64(a) - u64(b)); }
template <class T> FG_INLINE T mul(T a, T b) { return T(u64(a) * u64(b)); }
template <class T> FG_INLINE T abs(T a) { return a < 0 ? sub(T(0), a) : a; }

// A divisor of 0 fails the run in a step of its own.
template <class T> FG_INLINE T div(T a, T b) { return b == 0 || b == -1 ? mul(a, b) : a / b; }

template <class T> FG_INLINE T pow(T a, T b) {
  if (b < 0 && a != 1 && a != -1) return 0;
  T result = 1;
  for (u64 n = b; n != 0; n /= 2, a = mul(a, a)) result = n % 2 ? mul(result, a) : result;
  return result;
}

}  // namespace wrapping

template <class T> FG_INLINE T plus(T a, T b) {
  if constexpr (kInteger<T>) {
    return wrapping::add(a, b);
  } else {
    return a + b;
  }
}

// Approximations whose relative error is below that of rounding to 16 bits.
namespace fast {

FG_INLINE f32 div(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FG_INLINE f32 sqrt(f32 x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FG_INLINE f32 sigmoid(f32 x) {
  x *= -1.4426950408889634f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  x += 1.0f;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Near zero the subtraction cancels, and there tanh(x) is x to one part in 30,000.
FG_INLINE f32 tanh(f32 x) { return fabs(x) < 0.01f ? x : 2.0f * sigmoid(2.0f * x) - 1.0f; }

// coarse_tanh is one instruction, good to 11 bits: enough for bf16, not for f16.
FG_INLINE f32 coarse_tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// atanh_of_erf is what tanh maps to erf(x), to one part in 13,000: a minimax fit up to 4, beyond which both are 1.
FG_INLINE f32 atanh_of_erf(f32 x) {
  const f32 square = fminf(x * x, 16.0f);
  return x * fmaf(fmaf(-0.00175633101f, square, 0.103822932f), square, 1.128294f);
}

}  // namespace fast
