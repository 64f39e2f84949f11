// Package view reasons about where the elements of a reshaped, transposed,
// repeated or sliced value come from, so that rules need not list the ways of
// writing one rearrangement.
package view

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
)

// Sets of views to look through.
var (
	Reshapes = []graph.Op{graph.Reshape}
	// Permutations keep each element exactly once.
	Permutations = []graph.Op{graph.Reshape, graph.Transpose}
	// Repetitions keep each element at least once.
	Repetitions = []graph.Op{graph.Reshape, graph.Transpose, graph.Broadcast}
	All         = []graph.Op{graph.Reshape, graph.Transpose, graph.Broadcast, graph.Slice}
)

// maxChain keeps the work for each node constant.
const maxChain = 24

// Chain is a sequence of view nodes, in the order that they apply.
type Chain []*graph.Node

// Peel returns the value that v is a view of, through the given ops, and the views.
func Peel(v *graph.Value, ops []graph.Op) (*graph.Value, Chain) {
	var c Chain
	for len(c) < maxChain && slices.Contains(ops, v.Node.Op) {
		c = append(c, v.Node)
		v = v.Node.In[0]
	}
	slices.Reverse(c)
	return v, c
}

// After returns the chain that applies first, then c. It leaves c as it is.
func (c Chain) After(first ...*graph.Node) Chain { return slices.Concat(first, c) }

// Apply takes the same views of x, which has the type of the chain's operand.
func (c Chain) Apply(b *graph.Builder, x *graph.Value) *graph.Value {
	for _, n := range c {
		x = b.With(n.Op, *n.Attrs, x)
	}
	return x
}

// Layout places the chain's result in its operand. It fails if strides cannot express that.
func (c Chain) Layout(operand *graph.Value) (layout.Affine, bool) {
	l, ok := layout.Affine{Modes: layout.Dense(operand.Len())}, true
	for _, n := range c {
		if l, ok = l.Compose(n.Walk()); !ok {
			break
		}
	}
	return l, ok
}

// Of returns the value that v is a view of, through the given ops, and v's
// place in it. If strides cannot express that, it returns v itself.
func Of(v *graph.Value, ops []graph.Op) (*graph.Value, layout.Affine) {
	base, chain := Peel(v, ops)
	if l, ok := chain.Layout(base); ok {
		return base, l
	}
	return v, layout.Affine{Modes: layout.Dense(v.Len())}
}

// Extent is v's shape with 1 on each axis along which v only repeats itself.
func Extent(v *graph.Value) graph.Shape {
	base, l := Of(v, Repetitions)
	if base.Node.Op == graph.Fill {
		return slices.Repeat(graph.Shape{1}, v.Rank())
	}
	shape := slices.Clone(v.Shape)
	axes, _ := l.Modes.Axes(v.Shape)
	for i, modes := range axes {
		if modes.Fixed() {
			shape[i] = 1
		}
	}
	return shape
}

// Narrow undoes repetition: it returns v with the given shape, which has 1 in
// place of some of the axes on which Extent(v) has.
func Narrow(b *graph.Builder, v *graph.Value, shape graph.Shape) *graph.Value {
	if shape.Len() == v.Len() {
		return v
	}
	base, l := Of(v, Repetitions)
	if x, ok := base.Uniform(); ok {
		return b.Fill(graph.Type{DType: v.DType, Shape: shape}, x)
	}
	axes, _ := l.Modes.Axes(v.Shape)
	for i, size := range shape {
		if size == 1 {
			axes[i] = nil
		}
	}
	return Build(b, base, layout.Join(0, axes...), shape)
}
