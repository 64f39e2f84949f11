// The wgmma instruction at each width. Use it through sm90/wgmma.cuh.
//
// Inline PTX numbers its operands, outputs first, so each width needs its own
// list of accumulators and its own numbers for the inputs that follow them.
#pragma once
#include "common/types.cuh"

#define FG_REGS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FG_REGS_32 FG_REGS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FG_REGS_48 FG_REGS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FG_REGS_64 FG_REGS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FG_REGS_80 FG_REGS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FG_REGS_96 FG_REGS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FG_REGS_112 FG_REGS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define FG_REGS_128 FG_REGS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define FG_REGS_144 FG_REGS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FG_REGS_160 FG_REGS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define FG_REGS_176 FG_REGS_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FG_REGS_192 FG_REGS_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FG_REGS_208 FG_REGS_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FG_REGS_224 FG_REGS_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define FG_REGS_240 FG_REGS_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define FG_REGS_256 FG_REGS_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define FG_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FG_ACCS_16 FG_EIGHT(0)
#define FG_ACCS_32 FG_ACCS_16, FG_EIGHT(8)
#define FG_ACCS_48 FG_ACCS_32, FG_EIGHT(16)
#define FG_ACCS_64 FG_ACCS_48, FG_EIGHT(24)
#define FG_ACCS_80 FG_ACCS_64, FG_EIGHT(32)
#define FG_ACCS_96 FG_ACCS_80, FG_EIGHT(40)
#define FG_ACCS_112 FG_ACCS_96, FG_EIGHT(48)
#define FG_ACCS_128 FG_ACCS_112, FG_EIGHT(56)
#define FG_ACCS_144 FG_ACCS_128, FG_EIGHT(64)
#define FG_ACCS_160 FG_ACCS_144, FG_EIGHT(72)
#define FG_ACCS_176 FG_ACCS_160, FG_EIGHT(80)
#define FG_ACCS_192 FG_ACCS_176, FG_EIGHT(88)
#define FG_ACCS_208 FG_ACCS_192, FG_EIGHT(96)
#define FG_ACCS_224 FG_ACCS_208, FG_EIGHT(104)
#define FG_ACCS_240 FG_ACCS_224, FG_EIGHT(112)
#define FG_ACCS_256 FG_ACCS_240, FG_EIGHT(120)

#define FG_DESCRIPTOR(name, low, high) ".reg .b64 " name "; mov.b64 " name ", {%" #low ", %" #high "};\n"
#define FG_MMA(n, kind, add) \
  ".reg .pred p; setp.ne.b32 p, %" #add ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #n kind " {" FG_REGS_##n "}, "

#define FG_MMA_SS(kind, last, n, i0, i1, i2, i3, i4)                                                             \
  asm volatile("{" FG_DESCRIPTOR("a", i0, i3) FG_DESCRIPTOR("b", i1, i4) FG_MMA(n, kind, i2) "a, b, p, 1, 1" last "; }" \
               : FG_ACCS_##n : "r"(a), "r"(b), "r"(add), "n"(A::kUpper), "n"(B::kUpper), "n"(A::kTransposed), "n"(B::kTransposed))
#define FG_MMA_RS(kind, last, n, i0, i1, i2, i3, i4, i5, i6)                                                           \
  asm volatile("{" FG_DESCRIPTOR("b", i4, i6) FG_MMA(n, kind, i5) "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, b, p, 1, 1" last "; }" \
               : FG_ACCS_##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(add), "n"(B::kUpper), "n"(B::kTransposed))

// Only the 16-bit instructions end with flags that transpose their operands.
#define FG_MMA_TYPES(FORM, flags, ...)                                                          \
  if constexpr (kSame<TA, bf16>) FORM("k16.f32.bf16.bf16", flags, __VA_ARGS__);                 \
  else if constexpr (kSame<TA, f16>) FORM("k16.f32.f16.f16", flags, __VA_ARGS__);               \
  else if constexpr (kSame<TA, f32>) FORM("k8.f32.tf32.tf32", "", __VA_ARGS__);                 \
  else if constexpr (kSame<TA, e4m3> && kSame<TB, e4m3>) FORM("k32.f32.e4m3.e4m3", "", __VA_ARGS__); \
  else if constexpr (kSame<TA, e4m3>) FORM("k32.f32.e4m3.e5m2", "", __VA_ARGS__);               \
  else if constexpr (kSame<TB, e4m3>) FORM("k32.f32.e5m2.e4m3", "", __VA_ARGS__);               \
  else FORM("k32.f32.e5m2.e5m2", "", __VA_ARGS__);

template <int N> struct WgmmaShape;

#define FG_WGMMA(n, i0, i1, i2, i3, i4, i5, i6, i7)                                                                 \
  template <> struct WgmmaShape<n> {                                                                                \
    template <class TA, class TB, class A, class B> static FG_INLINE void shared(float* d, u32 a, u32 b, u32 add) { \
      FG_MMA_TYPES(FG_MMA_SS, ", %" #i5 ", %" #i6, n, i0, i1, i2, i3, i4)                                           \
    }                                                                                                               \
    template <class TA, class TB, class B> static FG_INLINE void registers(float* d, const u32* a, u32 b, u32 add) { \
      FG_MMA_TYPES(FG_MMA_RS, ", %" #i7, n, i0, i1, i2, i3, i4, i5, i6)                                             \
    }                                                                                                               \
  };

FG_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
FG_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
FG_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
FG_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
FG_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
FG_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
FG_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
FG_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
FG_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
FG_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
FG_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
FG_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
FG_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
FG_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
FG_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
FG_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
