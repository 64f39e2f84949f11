#include "textflag.h"

// Each 64-bit lane holds a word of one block in its low half, where VPMULUDQ
// wants it; the high halves hold rubbish. Two sets of four blocks run side by side.

// The order of blocks in the lanes that makes STORE's unpacking come out right.
DATA order<>+0(SB)/8, $0
DATA order<>+8(SB)/8, $2
DATA order<>+16(SB)/8, $1
DATA order<>+24(SB)/8, $3
GLOBL order<>(SB), RODATA|NOPTR, $32

DATA numbers<>+0(SB)/4, $0xD2511F53  // the multipliers
DATA numbers<>+4(SB)/4, $0xCD9E8D57
DATA numbers<>+8(SB)/4, $0x9E3779B9  // what each round adds to the key
DATA numbers<>+12(SB)/4, $0xBB67AE85
DATA numbers<>+16(SB)/4, $4          // the blocks in a set
GLOBL numbers<>(SB), RODATA|NOPTR, $20

#define KEY0 Y8
#define KEY1 Y9
#define MULTIPLIER0 Y10
#define MULTIPLIER1 Y11
#define COUNTERS Y12

#define START(c0, c1, c2, c3) \
	VPBROADCASTD (SI), c0; \
	VPBROADCASTD 4(SI), c1; \
	VMOVDQA      COUNTERS, c2; \
	VPBROADCASTD 12(SI), c3; \
	VPBROADCASTD numbers<>+16(SB), Y13; \
	VPADDD       Y13, COUNTERS, COUNTERS

#define ROUND(c0, c1, c2, c3) \
	VPXOR    KEY0, c1, Y13; \
	VPXOR    KEY1, c3, Y14; \
	VPMULUDQ MULTIPLIER0, c0, c3; \
	VPMULUDQ MULTIPLIER1, c2, c1; \
	VPSRLQ   $32, c1, c0; \
	VPSRLQ   $32, c3, c2; \
	VPXOR    Y13, c0, c0; \
	VPXOR    Y14, c2, c2

#define STORE(c0, c1, c2, c3) \
	VPSLLQ      $32, c1, c1; \
	VPSLLQ      $32, c3, c3; \
	VPBLENDD    $0xaa, c1, c0, c0; \
	VPBLENDD    $0xaa, c3, c2, c2; \
	VPUNPCKLQDQ c2, c0, c1; \
	VPUNPCKHQDQ c2, c0, c3; \
	VMOVDQU     c1, (DI); \
	VMOVDQU     c3, 32(DI); \
	ADDQ        $64, DI

// func philoxGroups(dst unsafe.Pointer, groups int, c [4]uint32, k0, k1 uint32)
TEXT ·philoxGroups(SB), NOSPLIT, $0-40
	MOVQ         dst+0(FP), DI
	MOVQ         groups+8(FP), CX
	LEAQ         c+16(FP), SI
	VPBROADCASTD numbers<>+0(SB), MULTIPLIER0
	VPBROADCASTD numbers<>+4(SB), MULTIPLIER1
	VPBROADCASTD 8(SI), COUNTERS
	VPADDD       order<>(SB), COUNTERS, COUNTERS

group:
	START(Y0, Y1, Y2, Y3)
	START(Y4, Y5, Y6, Y7)
	VBROADCASTSS k0+32(FP), KEY0
	VBROADCASTSS k1+36(FP), KEY1
	MOVQ         $10, AX

round:
	ROUND(Y0, Y1, Y2, Y3)
	ROUND(Y4, Y5, Y6, Y7)
	VPBROADCASTD numbers<>+8(SB), Y13
	VPBROADCASTD numbers<>+12(SB), Y14
	VPADDD       Y13, KEY0, KEY0
	VPADDD       Y14, KEY1, KEY1
	DECQ         AX
	JNE          round

	STORE(Y0, Y1, Y2, Y3)
	STORE(Y4, Y5, Y6, Y7)
	DECQ CX
	JNE  group
	VZEROUPPER
	RET
