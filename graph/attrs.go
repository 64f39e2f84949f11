package graph

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// Attrs holds the compile-time parameters of a node. Each op's comment says
// which it reads; the rest must be zero.
type Attrs struct {
	Type        Type // of the result, where the operands do not settle it
	Axes        []int
	Start, Step []int
	Part        []int
	Count       int
	Value       float64
	Data        []byte
	Window      *Window // nil lets every query see every key
	Extra       Extra
	Drop        Drop
	Act         Act
	Stencil     Stencil
	Format      DType // of codes
	RoundDown   bool
	Strict      bool
	Comm        Comm
	Host        HostOp
}

var noAttrs Attrs

// kept returns a lasting copy of a. Most nodes have no attributes, and share one.
func (a *Attrs) kept() *Attrs {
	if !slices.ContainsFunc(fields, func(f field) bool { return f.isSet(a) }) {
		return &noAttrs
	}
	kept := *a
	return &kept
}

// same is a quick test that implies Equal. It fails for different copies of data or of a window, and for a host op.
func (a *Attrs) same(b *Attrs) bool {
	return a == b || a.Type.Equal(b.Type) && slices.Equal(a.Axes, b.Axes) && slices.Equal(a.Start, b.Start) && slices.Equal(a.Step, b.Step) &&
		slices.Equal(a.Part, b.Part) && a.Count == b.Count && math.Float64bits(a.Value) == math.Float64bits(b.Value) &&
		a.Data == nil && b.Data == nil && a.Window == b.Window && a.Extra == b.Extra && a.Drop == b.Drop && a.Act == b.Act && a.Stencil == b.Stencil &&
		a.Format == b.Format && a.RoundDown == b.RoundDown && a.Strict == b.Strict && a.Comm == b.Comm && a.Host == nil && b.Host == nil
}

// Window says that query i sees key j if i+Offset-Left <= j <= i+Offset+Right.
// A side of -1 is unbounded.
type Window struct{ Left, Right, Offset int }

// Bounds returns the least and greatest j-i that a window lets through, no
// looser than a matrix of the given size needs. A nil window lets all through.
func (w *Window) Bounds(queries, keys int) (lo, hi int) {
	const widest = math.MaxInt / 2 // wider than any tensor, and safe to add to an offset
	lo, hi = 1-queries, keys-1
	if w != nil && w.Left >= 0 {
		lo = max(lo, w.Offset-min(w.Left, widest))
	}
	if w != nil && w.Right >= 0 {
		hi = min(hi, w.Offset+min(w.Right, widest))
	}
	return lo, hi
}

func (w *Window) check() error {
	if w != nil && (w.Left < -1 || w.Right < -1) {
		return fmt.Errorf("a window's sides are -1 or more, got (%d,%d)", w.Left, w.Right)
	}
	return nil
}

// Drop describes a dropout. The zero value changes nothing.
type Drop struct {
	P        float64 // the chance of dropping an element
	Ordinal  int     // tells the graph's random ops apart
	Training bool
	// Downgrade leaves kept elements unscaled in training, and multiplies by
	// 1-P in evaluation. Otherwise training divides by 1-P.
	Downgrade bool
}

// Random reports whether the dropout draws a mask.
func (d Drop) Random() bool { return d.Training && d.P > 0 && d.Scale() != 0 }

// Scale multiplies the elements that are kept. It is 0 if none is.
func (d Drop) Scale() float64 {
	switch {
	case !d.Training && d.Downgrade:
		return 1 - d.P
	case !d.Training:
		return 1
	case d.P > 1-1e-5: // 16 random bits would keep nothing
		return 0
	case d.Downgrade:
		return 1
	}
	return 1 / (1 - d.P)
}

func (d Drop) check() error {
	if !(d.P >= 0 && d.P <= 1) {
		return fmt.Errorf("the dropout probability is %v; it must lie in [0, 1]", d.P)
	}
	return nil
}

// ActKind names an activation function.
type ActKind string

const (
	ReLU     ActKind = "relu"      // max(z, 0), with a slope of 1 at 0
	ReLUFlat ActKind = "relu_flat" // max(z, 0), with a slope of 0 at 0
	SiLU     ActKind = "silu"      // z·sigmoid(z)
	GELUTanh ActKind = "gelu_tanh" // Outer·z·(1 + tanh(Inner·(z + Cubic·z³)))
	GELUErf  ActKind = "gelu_erf"  // Outer·z·(1 + erf(Inner·z))

	// Logistic is sigmoid(z) as the gate of a DualGemmGLU. Elsewhere that is the op Sigmoid.
	Logistic ActKind = "sigmoid"

	// As products, the ReLUs give -0 for a negative z, and NaN for -Inf.
	ReLUProduct     ActKind = "relu_product"      // z·(z >= 0)
	ReLUFlatProduct ActKind = "relu_flat_product" // z·(z > 0)
)

// Act is an activation with its constants, which users round as they please.
type Act struct {
	Kind                ActKind
	Outer, Inner, Cubic float64
}

// Standard returns the activation with its textbook constants.
func (k ActKind) Standard() Act {
	switch k {
	case GELUTanh:
		return Act{k, 0.5, math.Sqrt(2 / math.Pi), 0.044715}
	case GELUErf:
		return Act{k, 0.5, 1 / math.Sqrt2, 0}
	default:
		return Act{Kind: k}
	}
}

func (a Act) check() error {
	switch a.Kind {
	case ReLU, ReLUFlat, ReLUProduct, ReLUFlatProduct, SiLU, GELUTanh, GELUErf:
		return nil
	}
	return fmt.Errorf("there is no activation %q", string(a.Kind))
}

// Stencil slides a window over the last two axes. Each pair is (height, width).
type Stencil struct {
	Size, Stride, Dilation [2]int
	Before, After          [2]int // padding
}

// reach is the extent that one window covers on an axis.
func (s Stencil) reach(axis int) int { return (s.Size[axis]-1)*s.Dilation[axis] + 1 }

// positions gives t's shape with its last two axes counting windows.
func (s Stencil) positions(t Type) (Shape, error) {
	if t.Rank() < 2 || !t.DType.IsFloat() {
		return nil, fmt.Errorf("want a floating-point tensor of rank 2 or more, got %v", t)
	}
	shape := t.Shape
	for i := range 2 {
		if min(s.Size[i], s.Stride[i], s.Dilation[i]) < 1 || min(s.Before[i], s.After[i]) < 0 {
			return nil, errors.New("want a positive size, stride and dilation, and no negative padding")
		}
		room := t.Dim(i-2) + s.Before[i] + s.After[i] - s.reach(i)
		if room < 0 {
			return nil, fmt.Errorf("a window of %v does not fit in %v", s.Size, t)
		}
		shape = shape.With(t.Rank()+i-2, room/s.Stride[i]+1)
	}
	return shape, nil
}

// HostOp is an op that the compiler does not know, and runs on the host.
type HostOp interface {
	Name() string
	Results() []Type
	// Do reads in and fills out. It keeps neither, and does not change in.
	Do(in, out []Tensor) error
	// Grad returns the gradient of each operand of n for which need is set, given
	// those of its results. Nil stands for zero in both. It may call b.Fail.
	Grad(b *Builder, n *Node, dy []*Value, need []bool) []*Value
}
