package graph

import (
	"fmt"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
)

// Ops with no operands. Attrs.Type is the type of the result.
const (
	Input   Op = "input"
	Fill    Op = "fill"    // every element is Value, which an integer type must hold exactly
	Const   Op = "const"   // the elements are Data
	Iota    Op = "iota"    // each element is its index on the one axis in Axes
	Keep    Op = "keep"    // 1 where the dropout Drop keeps an element, else 0
	Uniform Op = "uniform" // random in (0, 1); reads Drop.Ordinal
	Band    Op = "band"    // a [queries, keys] mask: 0 inside Window, Value outside
)

// Input adds an input to the graph.
func (b *Builder) Input(t Type) *Value { return b.With(Input, Attrs{Type: t}) }

// Fill returns a tensor whose elements all equal x.
func (b *Builder) Fill(t Type, x float64) *Value { return b.With(Fill, Attrs{Type: t, Value: x}) }

// Const returns a constant, which keeps t's memory; a Fill if its elements are all one float64.
func (b *Builder) Const(t Tensor) *Value {
	v := b.With(Const, Attrs{Type: t.Type, Data: t.Bytes})
	if t.IsUniform() && (t.DType != I64 || Truncate[int64](t.At(0)) == t.Int(0)) {
		return b.Fill(t.Type, t.At(0))
	}
	return v
}

// Iota returns a tensor of each element's index on one axis.
func (b *Builder) Iota(t Type, axis int) *Value {
	return b.With(Iota, Attrs{Type: t, Axes: []int{axis}})
}

func source(attrs string, check func(a *Attrs) error, at func(e *evaluator, n *Node) func(i int) float64) *def {
	return &def{
		class: Source, attrs: "type " + attrs,
		infer: func(_ []Type, a *Attrs) ([]Type, error) {
			if err := a.Type.check(); err != nil || check == nil {
				return []Type{a.Type}, err
			}
			return []Type{a.Type}, check(a)
		},
		eval: func(e *evaluator, n *Node, _ [][]float64) ([][]float64, error) {
			return [][]float64{lists.Tabulate(n.Type.Len(), at(e, n))}, nil
		},
	}
}

func wantFloat(a *Attrs) error {
	if !a.Type.DType.IsFloat() {
		return fmt.Errorf("want a floating-point type, got %v", a.Type)
	}
	return a.Drop.check()
}

func init() {
	defs[Input] = source("", nil, nil)
	defs[Fill] = source("value", nil, func(_ *evaluator, n *Node) func(int) float64 {
		return func(int) float64 { return word(n.Type.DType, n.Value) }
	})
	defs[Const] = source("data", func(a *Attrs) error {
		if want := a.Type.Len() * a.Type.DType.Size(); len(a.Data) != want {
			return fmt.Errorf("%v takes %d bytes, got %d", a.Type, want, len(a.Data))
		}
		return nil
	}, func(_ *evaluator, n *Node) func(int) float64 {
		words := wordsOf(Tensor{n.Type, n.Data})
		return func(i int) float64 { return words[i] }
	})
	defs[Iota] = source("axes", func(a *Attrs) error { return checkAxes(a.Type, a.Axes, 1) },
		func(_ *evaluator, n *Node) func(int) float64 {
			stride, size := n.Type.Shape.Strides()[n.Axes[0]], n.Type.Dim(n.Axes[0])
			return func(i int) float64 { return word(n.Type.DType, float64(i/stride%size)) }
		})
	defs[Keep] = source(dropAttrs, wantFloat, func(e *evaluator, n *Node) func(int) float64 {
		threshold := philox.Threshold(n.Drop.P)
		return func(i int) float64 { return truth(e.random.Keep(n.Drop.Ordinal, uint64(i), threshold)) }
	})
	defs[Uniform] = source("ordinal", wantFloat, func(e *evaluator, n *Node) func(int) float64 {
		return func(i int) float64 { return e.random.Uniform(n.Drop.Ordinal, uint64(i)) }
	})
	defs[Band] = &def{
		class: Composite, attrs: "type value window",
		infer: func(_ []Type, a *Attrs) ([]Type, error) {
			if a.Type.Rank() != 2 || !a.Type.DType.IsFloat() {
				return nil, fmt.Errorf("want a floating-point matrix, got %v", a.Type)
			}
			return []Type{a.Type}, a.Window.check()
		},
		decompose: func(b *Builder, n *Node) []*Value {
			t := n.Type
			return []*Value{b.Op(Select, b.visible(t, n.Window), b.Fill(t, 0), b.Fill(t, n.Value))}
		},
	}
}

// visible is 1 inside the window on the last two axes, and 0 outside.
func (b *Builder) visible(t Type, w *Window) *Value {
	lo, hi := w.Bounds(t.Dim(-2), t.Dim(-1))
	ahead := b.Op(Sub, b.Iota(t, t.Rank()-1), b.Iota(t, t.Rank()-2))
	return b.Op(Mul, b.Scalar(Ge, ahead, float64(lo)), b.Scalar(Le, ahead, float64(hi)))
}
