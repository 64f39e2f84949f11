//go:build amd64 || arm64

package simd

import (
	"math/bits"
	"slices"
	"unsafe"
)

// The kernels that shuffle lanes are written by hand, for 256-bit vectors on
// amd64, whichever set uses them, and for 128-bit ones on arm64.

func transpose32(rows, cols int, dst, x Operand)
func transpose64(rows, cols int, dst, x Operand)
func evens32(rows, cols int, dst, x Operand)
func evens64(rows, cols int, dst, x Operand)
func philoxGroups(dst unsafe.Pointer, groups int, c [4]uint32, k0, k1 uint32)

// newISA completes two generated sets with the handwritten kernels.
func newISA(name string, single, double *Set, shuffleBytes int) ISA {
	single.Transpose, single.Evens, double.Transpose, double.Evens = transpose32, evens32, transpose64, evens64
	for _, s := range []*Set{single, double} {
		s.Block, s.Philox = shuffleBytes/s.Size, philoxGroups
	}
	return ISA{name, single, double}
}

// masked adapts a kernel that reduces whole vectors, but for the lanes of the
// last in which y is 0, to rows of any length.
func masked(kernel Map, size, lanes int) Move {
	// These bytes make a number that is not 0 in either type.
	window := slices.Concat(slices.Repeat([]byte{0x3f}, size*lanes), make([]byte, size*lanes))
	shift := bits.TrailingZeros(uint(lanes))
	return func(rows, cols int, dst, x Operand) {
		vectors := (cols + lanes - 1) >> shift
		kernel(rows, vectors, dst, x, Operand{At: unsafe.Pointer(&window[(vectors*lanes-cols)*size])}, Operand{})
	}
}
