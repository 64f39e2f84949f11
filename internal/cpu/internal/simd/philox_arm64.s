#include "textflag.h"

// V0 to V3 hold the four words of four blocks, a block in each lane.

DATA numbers<>+0(SB)/4, $0xD2511F53  // the multipliers
DATA numbers<>+4(SB)/4, $0xCD9E8D57
DATA numbers<>+8(SB)/4, $0x9E3779B9  // what each round adds to the key
DATA numbers<>+12(SB)/4, $0xBB67AE85
DATA numbers<>+16(SB)/4, $0          // each lane's block
DATA numbers<>+20(SB)/4, $1
DATA numbers<>+24(SB)/4, $2
DATA numbers<>+28(SB)/4, $3
GLOBL numbers<>(SB), RODATA|NOPTR, $32

// UMULL and UMULL2, which Go's assembler lacks: the 64-bit products of the low
// two lanes go to register d, and those of the high two to the next.
#define PRODUCTS(d, n, m) \
	WORD $(0x2ea0c000 | (m)<<16 | (n)<<5 | (d)); \
	WORD $(0x6ea0c000 | (m)<<16 | (n)<<5 | ((d)+1))

// func philoxGroups(dst unsafe.Pointer, groups int, c [4]uint32, k0, k1 uint32)
TEXT ·philoxGroups(SB), NOSPLIT, $0-40
	MOVD    dst+0(FP), R0
	MOVD    groups+8(FP), R1
	LSL     $1, R1
	MOVD    $c+16(FP), R2
	MOVD    $numbers<>(SB), R3
	MOVWU   k0+32(FP), R4
	MOVWU   k1+36(FP), R5
	VLD4R   (R2), [V16.S4, V17.S4, V18.S4, V19.S4]
	VLD4R.P 16(R3), [V20.S4, V21.S4, V22.S4, V23.S4]
	VLD1    (R3), [V24.S4]
	VADD    V24.S4, V18.S4, V18.S4
	MOVD    $4, R6
	VDUP    R6, V24.S4

blocks:
	VMOV V16.B16, V0.B16
	VMOV V17.B16, V1.B16
	VMOV V18.B16, V2.B16
	VMOV V19.B16, V3.B16
	VADD V24.S4, V18.S4, V18.S4
	VDUP R4, V8.S4
	VDUP R5, V9.S4
	MOVD $10, R6

round:
	PRODUCTS(4, 0, 20)
	PRODUCTS(6, 2, 21)
	VEOR  V8.B16, V1.B16, V10.B16
	VEOR  V9.B16, V3.B16, V11.B16
	VUZP2 V7.S4, V6.S4, V0.S4
	VUZP1 V7.S4, V6.S4, V1.S4
	VUZP2 V5.S4, V4.S4, V2.S4
	VUZP1 V5.S4, V4.S4, V3.S4
	VEOR  V10.B16, V0.B16, V0.B16
	VEOR  V11.B16, V2.B16, V2.B16
	VADD  V22.S4, V8.S4, V8.S4
	VADD  V23.S4, V9.S4, V9.S4
	SUB   $1, R6
	CBNZ  R6, round

	VST4.P [V0.S4, V1.S4, V2.S4, V3.S4], 64(R0)
	SUB    $1, R1
	CBNZ   R1, blocks
	RET
