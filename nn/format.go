package nn

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
)

// Format is an 8-bit floating-point format.
type Format uint8

const (
	// E4M3 reaches 448, with three bits of fraction. It suits weights and activations.
	E4M3 Format = iota
	// E5M2 reaches 57344, with two. It suits gradients.
	E5M2
	// E8M0 holds the powers of two from 2^-127 to 2^127. It is only the format of MXFP8 scales.
	E8M0
)

func (f Format) String() string {
	if f > E8M0 {
		return fmt.Sprintf("Format(%d)", uint8(f))
	}
	return [...]string{"E4M3", "E5M2", "E8M0"}[f]
}

// Encode returns the byte of the value nearest to x, or for E8M0 of the least
// that is no less. Overflow saturates.
func (f Format) Encode(x float32) byte { return f.dtype().Encode(x) }

// Decode returns the value of a byte.
func (f Format) Decode(b byte) float32 { return f.dtype().Decode(b) }

func (f Format) dtype() graph.DType {
	switch f {
	case E5M2:
		return graph.E5M2
	case E8M0:
		return graph.E8M0
	default:
		return graph.E4M3
	}
}

func (f Format) ofCodes() (graph.DType, error) {
	if f > E5M2 {
		return 0, fmt.Errorf("the format is %v; use E4M3 or E5M2", f)
	}
	return f.dtype(), nil
}
