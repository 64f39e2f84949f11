//go:build amd64 || arm64

package simd

// Prefetch starts to bring the lines of a range into the L2 cache. It may lie anywhere, and is not empty.
func Prefetch(at uintptr, bytes int)
