//go:build !amd64 && !arm64

package simd

func native() []ISA { return nil }

// Prefetch is only a hint.
func Prefetch(uintptr, int) {}
