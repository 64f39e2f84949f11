package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Views shortens chains of views, and moves broadcasts as late as they can go.
var Views = []*match.Rule{
	simplify("views", match.OneOf(graph.Reshape, graph.Transpose), func(m *match.Match) *graph.Value {
		if base, l := view.Of(m.Root, view.Permutations); l.InOrder() {
			return m.B.Reshape(base, m.Root.Shape...)
		}
		return nil
	}),
	simplify("views", match.Op(graph.Reshape, match.Op(graph.Reshape, anyX)), func(m *match.Match) *graph.Value {
		return m.B.Reshape(m.Value("x"), m.Root.Shape...)
	}),
	simplify("views", match.Op(graph.Transpose, match.Op(graph.Transpose, anyX).As("first")), func(m *match.Match) *graph.Value {
		axes := lists.Map(m.Root.Node.Axes, func(axis int) int { return m.Value("first").Node.Axes[axis] })
		return m.B.Transpose(m.Value("x"), axes...)
	}),
	simplify("views", match.Op(graph.Broadcast, match.Either(match.Op(graph.Broadcast, anyX), anyX)), func(m *match.Match) *graph.Value {
		return m.B.Broadcast(m.Value("x"), m.Root.Shape)
	}),
	simplify("views", match.Op(graph.Slice, anyX), func(m *match.Match) *graph.Value {
		if m.Root.Len() == m.Value("x").Len() && slices.Min(append([]int{1}, m.Root.Node.Step...)) > 0 {
			return m.Value("x")
		}
		return nil
	}),
	simplify("views", match.Op(graph.Slice, match.Op(graph.Slice, anyX).As("first")), func(m *match.Match) *graph.Value {
		first, part := m.Value("first").Node, blockOf(m.Root.Node)
		for i := range part.start {
			part.start[i] = first.Start[i] + part.start[i]*first.Step[i]
			part.step[i] *= first.Step[i]
		}
		return part.slice(m.B, m.Value("x"))
	}),
	simplify("views", match.Op(graph.Slice, match.Op(graph.Broadcast, anyX)), func(m *match.Match) *graph.Value {
		x, part := m.Value("x"), blockOf(m.Root.Node)
		for i, size := range x.Shape {
			if size == 1 {
				part.start[i], part.step[i], part.shape[i] = 0, 1, 1
			}
		}
		return m.B.Broadcast(part.slice(m.B, x), m.Root.Shape)
	}),
	simplify("late_broadcast", match.Op(graph.Slice, anyX), func(m *match.Match) *graph.Value {
		if base, _ := view.Peel(m.Value("x"), view.Repetitions); base.Len() == m.Value("x").Len() {
			return nil
		}
		base, l := view.Of(m.Root, view.All)
		return view.Build(m.B, base, l, m.Root.Shape)
	}),
	simplify("late_broadcast", elementwise, lateBroadcast),
}

// block is the part of a tensor that a Slice takes or a Pad fills.
type block struct {
	shape       graph.Shape
	start, step []int
}

// blockOf returns a block that the caller may change.
func blockOf(n *graph.Node) block {
	part := n.Out[0]
	if n.Op == graph.Pad {
		part = n.In[0]
	}
	k := block{slices.Clone(part.Shape), slices.Clone(n.Start), slices.Clone(n.Step)}
	for i, size := range k.shape {
		if size == 1 {
			k.step[i] = 1
		}
	}
	return k
}

func (k block) equal(l block) bool {
	return slices.Equal(k.shape, l.shape) && slices.Equal(k.start, l.start) && slices.Equal(k.step, l.step)
}

func (k block) slice(b *graph.Builder, x *graph.Value) *graph.Value {
	return b.With(graph.Slice, graph.Attrs{Type: graph.Type{DType: x.DType, Shape: k.shape}, Start: k.start, Step: k.step}, x)
}

// lateBroadcast computes an elementwise op once for each distinct element.
func lateBroadcast(m *match.Match) *graph.Value {
	n := m.Root.Node
	if slices.ContainsFunc(n.In, func(v *graph.Value) bool { return v.Node.Op != graph.Fill && v.Node.Op.Class() != graph.View }) {
		return nil
	}
	if user := m.SoleUser(m.Root); user != nil && m.Scored(user.Out[0]) {
		return nil // an attention kernel computes it in registers, and would have to load the smaller result
	}
	in := narrowAlike(m.B, n.In...)
	if in[0].Len() == m.Root.Len() {
		return nil
	}
	return m.B.Broadcast(m.B.Op(n.Op, in...), m.Root.Shape)
}

// narrowAlike takes values of one shape, and shrinks each axis along which they all repeat.
func narrowAlike(b *graph.Builder, values ...*graph.Value) []*graph.Value {
	shape := view.Extent(values[0])
	for _, v := range values[1:] {
		for i, size := range view.Extent(v) {
			shape[i] = max(shape[i], size)
		}
	}
	return lists.Map(values, func(v *graph.Value) *graph.Value { return view.Narrow(b, v, shape) })
}
