package graph

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// Views pick elements of their operand, of any type, and cost nothing once lowered.
const (
	Reshape   Op = "reshape"   // to the shape of Attrs.Type
	Transpose Op = "transpose" // result axis i is operand axis Axes[i]
	Broadcast Op = "broadcast" // repeats axes of size 1 to reach the shape of Attrs.Type, of equal rank
	// Slice takes, on each axis, the indices Start, Start+Step, ..., as many as
	// Attrs.Type has. A step may be negative.
	Slice Op = "slice"
	// Unfold turns [..., H, W] into [..., OH, OW, KH, KW]: the windows of a Stencil with no padding.
	Unfold Op = "unfold"
)

// Walk says which elements of its operand a view picks.
func (n *Node) Walk() layout.Walk { return defs[n.Op].walk(n) }

// Reshape gives x another shape with the same number of elements.
func (b *Builder) Reshape(x *Value, shape ...int) *Value {
	if slices.Equal(x.Shape, shape) {
		return x
	}
	return b.With(Reshape, Attrs{Type: Type{x.DType, slices.Clone(shape)}}, x)
}

// Transpose permutes the axes of x. With no axes it swaps the last two.
func (b *Builder) Transpose(x *Value, axes ...int) *Value {
	if r := x.Rank(); len(axes) == 0 && r >= 2 {
		axes = append(lists.Iota(r-2), r-1, r-2)
	}
	if slices.Equal(axes, lists.Iota(x.Rank())) {
		return x
	}
	return b.With(Transpose, Attrs{Axes: slices.Clone(axes)}, x)
}

// Untranspose undoes a Transpose by the given axes.
func (b *Builder) Untranspose(x *Value, axes []int) *Value {
	return b.Transpose(x, lists.Tabulate(len(axes), func(axis int) int { return slices.Index(axes, axis) })...)
}

// Broadcast repeats x to the given shape, first adding leading axes if it has fewer.
func (b *Builder) Broadcast(x *Value, shape Shape) *Value {
	if missing := len(shape) - x.Rank(); missing > 0 {
		x = b.Reshape(x, append(slices.Repeat(Shape{1}, missing), x.Shape...)...)
	}
	if slices.Equal(x.Shape, shape) {
		return x
	}
	return b.With(Broadcast, Attrs{Type: Type{x.DType, shape}}, x)
}

// Slice takes size indices of one axis, from start and step apart.
func (b *Builder) Slice(x *Value, axis, start, step, size int) *Value {
	if err := checkAxes(x.Type, []int{axis}, 1); err != nil {
		b.Fail(err)
	}
	if start == 0 && size == x.Shape[axis] && (step == 1 || size == 1) {
		return x
	}
	a := Attrs{Type: Type{x.DType, x.Shape.With(axis, size)}, Start: make([]int, x.Rank()), Step: slices.Repeat([]int{1}, x.Rank())}
	a.Start[axis], a.Step[axis] = start, step
	return b.With(Slice, a, x)
}

// checkSlice wants every index that part's axes reach to lie within whole.
func checkSlice(whole, part Type, a *Attrs) error {
	r := whole.Rank()
	if part.Rank() != r || len(a.Start) != r || len(a.Step) != r || part.DType != whole.DType {
		return fmt.Errorf("want %v to have the element type and rank of %v, with a start and a step for each axis", part, whole)
	}
	for i, size := range whole.Shape {
		first, step := a.Start[i], a.Step[i]
		last := float64(first) + float64(step)*float64(part.Shape[i]-1) // an int could overflow
		if step == 0 || first < 0 || first >= size || last < 0 || last >= float64(size) {
			return fmt.Errorf("%d indices from %d by %d do not fit axis %d of %v", part.Shape[i], first, step, i, whole)
		}
	}
	return nil
}

func repeatedAxes(broadcast *Node) []int {
	from, to := broadcast.In[0].Shape, broadcast.Out[0].Shape
	return slices.DeleteFunc(lists.Iota(len(to)), func(axis int) bool { return from[axis] == to[axis] })
}

// periods factors the two sides of a Slice or a Pad. On each axis the part is a
// run of whole periods of the base, and ranks may split every period alike.
func periods(n *Node, part, base *Value) (ofPart, ofBase factors) {
	for axis, size := range base.Shape {
		period, step := 1, n.Step[axis]
		if step > 0 && size%step == 0 {
			period = layout.GCD(n.Start[axis]/step, size/step, part.Shape[axis])
		} else {
			step = 1
		}
		ofPart = append(ofPart, whole(part.Shape[axis]/period), factor(axisLabel(axis), period))
		ofBase = append(ofBase, whole(size/step/period), factor(axisLabel(axis), period), whole(step))
	}
	return ofPart, ofBase
}

func init() {
	defs[Reshape] = &def{
		class: View, arity: 1, attrs: "type",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if a.Type.Len() != in[0].Len() || a.Type.DType != in[0].DType {
				return nil, fmt.Errorf("cannot turn %v into %v", in[0], a.Type)
			}
			return []Type{a.Type}, nil
		},
		walk: func(*Node) layout.Walk { return layout.Walk{} }, shard: byPosition,
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value { return b.Reshape(dy, n.In[0].Shape...) }),
	}
	defs[Transpose] = &def{
		class: View, arity: 1, attrs: "axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if !slices.Equal(slices.Sorted(slices.Values(a.Axes)), lists.Iota(in[0].Rank())) {
				return nil, fmt.Errorf("%v is not a permutation of the axes of %v", a.Axes, in[0])
			}
			return []Type{{in[0].DType, lists.Map(a.Axes, in[0].Dim)}}, nil
		},
		walk: func(n *Node) layout.Walk { return layout.Transpose(n.In[0].Shape, n.Axes) },
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value { return b.Untranspose(dy, n.Axes) }),
		shard: func(n *Node) *mesh.Rule {
			in := byAxis(n.In[0])
			return ruleOf(lists.Map(n.Axes, func(axis int) mesh.Factor { return in[axis] }), in)
		},
	}
	defs[Broadcast] = &def{
		class: View, arity: 1, attrs: "type",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			repeats := func(from, to int) bool { return from == to || from == 1 }
			if !slices.EqualFunc(in[0].Shape, a.Type.Shape, repeats) || a.Type.DType != in[0].DType {
				return nil, fmt.Errorf("cannot repeat %v to %v", in[0], a.Type)
			}
			return []Type{a.Type}, nil
		},
		walk:  func(n *Node) layout.Walk { return layout.Broadcast(n.In[0].Shape, n.Type.Shape) },
		grad:  unary(func(b *Builder, n *Node, dy *Value) *Value { return b.Reduce(ReduceSum, dy, repeatedAxes(n)...) }),
		shard: func(n *Node) *mesh.Rule { return ruleOf(byAxis(n.Out[0]), byAxis(n.In[0], repeatedAxes(n)...)) },
	}
	defs[Slice] = &def{
		class: View, arity: 1, attrs: "type start step",
		infer: func(in []Type, a *Attrs) ([]Type, error) { return []Type{a.Type}, checkSlice(in[0], a.Type, a) },
		walk:  func(n *Node) layout.Walk { return layout.Slice(n.In[0].Shape, n.Type.Shape, n.Start, n.Step) },
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value {
			if dy.Len() == n.In[0].Len() { // a reversal undoes itself
				return b.With(Slice, *n.Attrs, dy)
			}
			return b.With(Pad, Attrs{Type: n.In[0].Type, Start: n.Start, Step: n.Step}, dy)
		}),
		shard: func(n *Node) *mesh.Rule { return ruleOf(periods(n, n.Out[0], n.In[0])) },
	}
}
