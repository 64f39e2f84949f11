#include "textflag.h"

// A transpose reads rows from SI, and writes them to DI. BX and DX hold their
// strides, and R8 and R9 three times those.
#define START_TRANSPOSE \
	MOVQ cols+8(FP), CX; \
	MOVQ dst_At+16(FP), DI; \
	MOVQ dst_Row+24(FP), DX; \
	MOVQ x_At+40(FP), SI; \
	MOVQ x_Row+48(FP), BX; \
	LEAQ (BX)(BX*2), R8; \
	LEAQ (DX)(DX*2), R9

// HALVES fills a register from two rows, which does the first round of a transpose in the load unit.
#define HALVES(low, high, x, y) \
	VMOVUPS     low, x; \
	VINSERTF128 $1, high, y, y

#define STORE_FOUR(a, b, c, d) \
	VMOVUPS a, (DI); \
	VMOVUPS b, (DI)(DX*1); \
	VMOVUPS c, (DI)(DX*2); \
	VMOVUPS d, (DI)(R9*1); \
	LEAQ    (DI)(DX*4), DI

// FOUR_COLUMNS turns four columns of eight rows, the last four at R10, into four rows.
#define FOUR_COLUMNS(at) \
	HALVES(at(SI), at(R10), X0, Y0); \
	HALVES(at(SI)(BX*1), at(R10)(BX*1), X1, Y1); \
	HALVES(at(SI)(BX*2), at(R10)(BX*2), X2, Y2); \
	HALVES(at(SI)(R8*1), at(R10)(R8*1), X3, Y3); \
	VUNPCKLPS Y1, Y0, Y4; \
	VUNPCKHPS Y1, Y0, Y5; \
	VUNPCKLPS Y3, Y2, Y6; \
	VUNPCKHPS Y3, Y2, Y7; \
	VUNPCKLPD Y6, Y4, Y0; \
	VUNPCKHPD Y6, Y4, Y1; \
	VUNPCKLPD Y7, Y5, Y2; \
	VUNPCKHPD Y7, Y5, Y3; \
	STORE_FOUR(Y0, Y1, Y2, Y3)

// EVENS takes the even elements of two vectors with a shuffle that works within
// 128-bit halves, and then puts the quarters in order.
#define EVENS(shuffle, order) \
	MOVQ rows+0(FP), AX; \
	MOVQ dst_At+16(FP), DI; \
	MOVQ x_At+40(FP), SI; \
row: \
	MOVQ cols+8(FP), CX; \
	XORQ BX, BX; \
block: \
	VMOVUPS (SI)(BX*2), Y0; \
	shuffle order, 32(SI)(BX*2), Y0, Y0; \
	VPERMPD $0xd8, Y0, Y0; \
	VMOVUPS Y0, (DI)(BX*1); \
	ADDQ    $32, BX; \
	DECQ    CX; \
	JNE     block; \
	ADDQ    dst_Row+24(FP), DI; \
	ADDQ    x_Row+48(FP), SI; \
	DECQ    AX; \
	JNE     row; \
	VZEROUPPER

// func transpose32(rows, cols int, dst, x Operand)
TEXT ·transpose32(SB), NOSPLIT, $0-64
	START_TRANSPOSE

block:
	LEAQ (SI)(BX*4), R10
	FOUR_COLUMNS(0)
	FOUR_COLUMNS(16)
	ADDQ $32, SI
	DECQ CX
	JNE  block
	VZEROUPPER
	RET

// func transpose64(rows, cols int, dst, x Operand)
TEXT ·transpose64(SB), NOSPLIT, $0-64
	START_TRANSPOSE

block:
	HALVES((SI), (SI)(BX*2), X0, Y0)
	HALVES((SI)(BX*1), (SI)(R8*1), X1, Y1)
	HALVES(16(SI), 16(SI)(BX*2), X2, Y2)
	HALVES(16(SI)(BX*1), 16(SI)(R8*1), X3, Y3)
	VUNPCKLPD Y1, Y0, Y4
	VUNPCKHPD Y1, Y0, Y5
	VUNPCKLPD Y3, Y2, Y6
	VUNPCKHPD Y3, Y2, Y7
	STORE_FOUR(Y4, Y5, Y6, Y7)
	ADDQ      $32, SI
	DECQ      CX
	JNE       block
	VZEROUPPER
	RET

// func evens32(rows, cols int, dst, x Operand)
TEXT ·evens32(SB), NOSPLIT, $0-64
	EVENS(VSHUFPS, $0x88)
	RET

// func evens64(rows, cols int, dst, x Operand)
TEXT ·evens64(SB), NOSPLIT, $0-64
	EVENS(VSHUFPD, $0)
	RET
