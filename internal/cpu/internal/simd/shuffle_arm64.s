#include "textflag.h"

// Kernels read rows R3 apart from R2, and write them R1 apart to R0.
#define START \
	MOVD dst_At+16(FP), R0; \
	MOVD dst_Row+24(FP), R1; \
	MOVD x_At+40(FP), R2; \
	MOVD x_Row+48(FP), R3; \
	MOVD cols+8(FP), R4

// EVENS loads pairs of elements apart, and keeps the first of each.
#define EVENS(evens, odds) \
	MOVD rows+0(FP), R6; \
	START; \
row: \
	MOVD R0, R7; \
	MOVD R2, R8; \
	MOVD R4, R5; \
block: \
	VLD2.P 32(R8), [evens, odds]; \
	VST1.P [evens], 16(R7); \
	SUB    $1, R5; \
	CBNZ   R5, block; \
	ADD    R1, R0; \
	ADD    R3, R2; \
	SUB    $1, R6; \
	CBNZ   R6, row

// func transpose32(rows, cols int, dst, x Operand)
TEXT ·transpose32(SB), NOSPLIT, $0-64
	START

block:
	MOVD   R2, R5
	VLD1.P (R5)(R3), [V0.S4]
	VLD1.P (R5)(R3), [V1.S4]
	VLD1.P (R5)(R3), [V2.S4]
	VLD1   (R5), [V3.S4]
	VTRN1  V1.S4, V0.S4, V4.S4
	VTRN2  V1.S4, V0.S4, V5.S4
	VTRN1  V3.S4, V2.S4, V6.S4
	VTRN2  V3.S4, V2.S4, V7.S4
	VTRN1  V6.D2, V4.D2, V0.D2
	VTRN1  V7.D2, V5.D2, V1.D2
	VTRN2  V6.D2, V4.D2, V2.D2
	VTRN2  V7.D2, V5.D2, V3.D2
	VST1.P [V0.S4], (R0)(R1)
	VST1.P [V1.S4], (R0)(R1)
	VST1.P [V2.S4], (R0)(R1)
	VST1.P [V3.S4], (R0)(R1)
	ADD    $16, R2
	SUB    $1, R4
	CBNZ   R4, block
	RET

// func transpose64(rows, cols int, dst, x Operand)
TEXT ·transpose64(SB), NOSPLIT, $0-64
	START

block:
	MOVD   R2, R5
	VLD1.P (R5)(R3), [V0.D2]
	VLD1   (R5), [V1.D2]
	VTRN1  V1.D2, V0.D2, V2.D2
	VTRN2  V1.D2, V0.D2, V3.D2
	VST1.P [V2.D2], (R0)(R1)
	VST1.P [V3.D2], (R0)(R1)
	ADD    $16, R2
	SUB    $1, R4
	CBNZ   R4, block
	RET

// func evens32(rows, cols int, dst, x Operand)
TEXT ·evens32(SB), NOSPLIT, $0-64
	EVENS(V0.S4, V1.S4)
	RET

// func evens64(rows, cols int, dst, x Operand)
TEXT ·evens64(SB), NOSPLIT, $0-64
	EVENS(V0.D2, V1.D2)
	RET
