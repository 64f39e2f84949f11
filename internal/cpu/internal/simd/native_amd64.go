package simd

import "golang.org/x/sys/cpu"

func native() (sets []ISA) {
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA {
		return nil
	}
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512DQ {
		sets = append(sets, newISA("avx512", avx512F32(), avx512F64(), 32))
	}
	return append(sets, newISA("avx2", avx2F32(), avx2F64(), 32))
}
