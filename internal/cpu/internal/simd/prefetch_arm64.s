#include "textflag.h"

// func Prefetch(at uintptr, bytes int)
TEXT ·Prefetch(SB), NOSPLIT, $0-16
	MOVD at+0(FP), R0
	MOVD bytes+8(FP), R1

line:
	PRFM (R0), PLDL2KEEP
	ADD  $64, R0
	SUBS $64, R1
	BGT  line
	RET
