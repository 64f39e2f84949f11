// Package graph is fusegraph's intermediate representation: typed tensor
// operations in single-assignment form, with a builder, a verifier, a text
// form, automatic differentiation and a float64 reference interpreter.
//
// It knows nothing of Gorgonia or of devices. Releases keep [Parse], [Graph.String]
// and the text form; the rest serves this module, and may change.
package graph

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// DType is an element type.
type DType uint8

// Values in a graph are F64 or F32, or I64 or I32, or Bool where they are
// only moved or converted. BF16 and F16 are storage types that
// lowering picks for F32 values. So are the 8-bit types, for values that
// were rounded to them.
const (
	F32 DType = iota + 1
	F64
	BF16
	F16
	I64
	I32
	Bool
	E4M3 // up to 448, with no infinity; conversion rounds to nearest even and saturates
	E5M2 // up to 57344; conversion rounds to nearest even and saturates
	E8M0 // a power of two, the scale of an MXFP8 block; conversion rounds up
)

// dtypes is all that the IR knows of each element type.
var dtypes = [...]struct {
	name  string
	size  int
	float bool

	// These are set for a floating-point type of one byte.
	rounding Op
	encode   func(float32) uint8
	decode   func(uint8) float32
	largest  float64 // if it is a format of codes
}{
	F32:  {name: "f32", size: 4, float: true},
	F64:  {name: "f64", size: 8, float: true},
	BF16: {name: "bf16", size: 2, float: true},
	F16:  {name: "f16", size: 2, float: true},
	I64:  {name: "i64", size: 8},
	I32:  {name: "i32", size: 4},
	Bool: {name: "bool", size: 1},
	E4M3: {"e4m3", 1, true, RoundE4M3, mem.ToE4M3, mem.FromE4M3, mem.MaxE4M3},
	E5M2: {"e5m2", 1, true, RoundE5M2, mem.ToE5M2, mem.FromE5M2, mem.MaxE5M2},
	E8M0: {"e8m0", 1, true, CeilE8M0, mem.ToE8M0, mem.FromE8M0, 0},
}

func (d DType) valid() bool { return d != 0 && int(d) < len(dtypes) }

func (d DType) String() string {
	if !d.valid() {
		return fmt.Sprintf("dtype(%d)", uint8(d))
	}
	return dtypes[d].name
}

// Size is the number of bytes in one element.
func (d DType) Size() int { return dtypes[d].size }

// IsFloat reports whether d is a floating-point type.
func (d DType) IsFloat() bool { return d.valid() && dtypes[d].float }

// IsInt reports whether d is I64 or I32.
func (d DType) IsInt() bool { return d == I64 || d == I32 }

// IsFP8 reports whether d is a format of codes: E4M3 or E5M2.
func (d DType) IsFP8() bool { return d.valid() && d.Largest() > 0 }

// Largest is the largest finite value of a format of codes.
func (d DType) Largest() float64 { return dtypes[d].largest }

// Rounding returns the op that rounds to an 8-bit floating-point type, and "" for other types.
func (d DType) Rounding() Op { return dtypes[d].rounding }

// Encode rounds x to d, which has a Rounding, and returns its byte.
func (d DType) Encode(x float32) byte { return dtypes[d].encode(x) }

// Decode returns the value of a byte that Encode gave.
func (d DType) Decode(b byte) float32 { return dtypes[d].decode(b) }

// Shape holds the size of each axis, outermost first. A scalar has none.
type Shape []int

// Len is the number of elements.
func (s Shape) Len() int {
	n := 1
	for _, d := range s {
		n *= d
	}
	return n
}

// Strides gives the distance between neighbours on each axis of a row-major tensor.
func (s Shape) Strides() []int {
	strides := make([]int, len(s))
	for i, n := len(s)-1, 1; i >= 0; i-- {
		strides[i] = n
		n *= s[i]
	}
	return strides
}

// With returns a copy of s in which one axis has another size.
func (s Shape) With(axis, size int) Shape {
	out := slices.Clone(s)
	out[axis] = size
	return out
}

func (s Shape) String() string { return "[" + lists.Join(s, ",", strconv.Itoa) + "]" }

// Type is the element type and shape of a value.
type Type struct {
	DType DType
	Shape Shape
}

// Rank is the number of axes.
func (t Type) Rank() int { return len(t.Shape) }

// Dim is the size of an axis; a negative axis counts from the end.
func (t Type) Dim(axis int) int {
	if axis < 0 {
		axis += len(t.Shape)
	}
	return t.Shape[axis]
}

// Len is the number of elements.
func (t Type) Len() int { return t.Shape.Len() }

// Equal reports whether both the element types and the shapes agree.
func (t Type) Equal(u Type) bool { return t.DType == u.DType && slices.Equal(t.Shape, u.Shape) }

func (t Type) String() string { return t.DType.String() + t.Shape.String() }
