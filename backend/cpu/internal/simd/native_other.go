package simd

func native() []ISA { return nil }
