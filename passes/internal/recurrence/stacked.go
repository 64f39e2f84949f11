package recurrence

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// stackable reports whether applyStacked takes n. A dropout is left to its step, since its mask goes by its own ordinal.
func stackable(n *graph.Node) bool {
	const maxRank = 8
	switch n.Op {
	case graph.Activate, graph.Convert, graph.Reshape, graph.Transpose, graph.Broadcast, graph.Slice, graph.Concat,
		graph.ReduceSum, graph.ReduceMax, graph.Softmax, graph.LogSoftmax, graph.CrossEntropy, graph.CheckLabels:
	default:
		if n.Op.Class() != graph.Elementwise {
			return false
		}
	}
	return max(n.In[0].Rank(), n.Out[0].Rank()) <= maxRank
}

// alike reports whether two nodes differ only in their operands' values.
func alike(n, m *graph.Node) bool {
	return n.Op == m.Op && n.Origin == m.Origin && n.Attrs.Equal(m.Attrs) && slices.EqualFunc(n.In, m.In, func(v, w *graph.Value) bool { return v.Equal(w.Type) })
}

// applyStacked does what n does to each entry along the first axis of its operands.
func applyStacked(b *graph.Builder, n *graph.Node, in []*graph.Value) *graph.Value {
	a, shape := *n.Attrs, stacked(in[0].Dim(0), n.Out[0].Shape)
	a.Axes = lists.Map(a.Axes, func(axis int) int { return axis + 1 })
	if len(a.Axes) == 0 {
		a.Axes = nil
	}
	if n.Op.Class() == graph.View && n.Op != graph.Transpose {
		a.Type.Shape = shape
	}
	switch n.Op {
	case graph.Transpose:
		a.Axes = slices.Insert(a.Axes, 0, 0)
	case graph.Slice:
		a.Start, a.Step = slices.Concat([]int{0}, a.Start), slices.Concat([]int{1}, a.Step)
	case graph.CrossEntropy, graph.CheckLabels:
		in = lists.Map(in, func(v *graph.Value) *graph.Value { return merged(b, v) })
	}
	out := b.With(n.Op, a, in...)
	out.Node.Origin = n.Origin
	return b.Reshape(out, shape...)
}

// multiplyStacked multiplies each of a stack of matrices by the same weights, in one matmul with a row for each of their vectors.
func multiplyStacked(b *graph.Builder, xs, w *graph.Value, side int) *graph.Value {
	if side == 0 {
		return b.Transpose(multiplyStacked(b, b.Transpose(xs), b.Transpose(w), 1))
	}
	return b.Reshape(b.Op(graph.MatMul, merged(b, xs), w), xs.Shape.With(2, w.Dim(1))...)
}

// gatherStacked is one gather for a stack of index vectors.
func gatherStacked(b *graph.Builder, table, indices *graph.Value, axis int) *graph.Value {
	all := b.With(graph.Gather, graph.Attrs{Axes: []int{axis}}, table, merged(b, indices))
	all = b.Reshape(all, slices.Concat(table.Shape[:axis], indices.Shape, table.Shape[axis+1:])...)
	return b.Transpose(all, slices.Insert(slices.Delete(lists.Iota(all.Rank()), axis, axis+1), 0, axis)...)
}
