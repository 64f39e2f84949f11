package simd

// Go requires Advanced SIMD on arm64.
func native() []ISA { return []ISA{newISA("neon", neonF32(), neonF64(), 16)} }
