package rules

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

var exponentials = match.Reshaped(match.Op(graph.Exp, anyX).As("exp"))

// Softmax recognizes exponentials that are divided by their sum, and drops the
// subtraction of a maximum, which the op does by itself.
var Softmax = []*match.Rule{
	{
		Name: "softmax",
		Match: match.Either(
			match.Op(graph.Div, exponentials, match.Any("sum")),
			match.Op(graph.Mul, exponentials, match.Any("sum"))),
		Rewrite:  softmax,
		Explains: true,
	},
	simplify("softmax", match.Op(graph.Softmax, anyX), func(m *match.Match) *graph.Value {
		rows, _ := rowsOf(m.Root.Node)
		return m.Merge(m.B.With(graph.Softmax, *m.Root.Node.Attrs, m.B.Reshape(unshifted(m.Value("x"), rows), m.Root.Shape...)))
	}),
}

func softmax(m *match.Match) *graph.Value {
	sum, views := view.Peel(m.Value("sum"), view.Repetitions)
	if m.Root.Node.Op == graph.Mul {
		n := sum.Node
		if n.Op != graph.Div || n.In[0].Node.Op != graph.Fill || n.In[0].Node.Value != 1 {
			return nil
		}
		var inner view.Chain
		sum, inner = view.Peel(n.In[1], view.Repetitions)
		views = views.After(inner...)
		m.Absorb(n)
	}
	if sum.Node.Op != graph.ReduceSum {
		return nil
	}
	summed := sum.Node.In[0]
	if base, _ := view.Peel(summed, view.Reshapes); base != m.Value("exp") {
		return nil
	}
	rows, ok := rowsOf(sum.Node)
	l, placed := views.Layout(sum)
	if !ok || !placed || !l.Equal(layout.Join(0, layout.Of(rows[0], rows[2]), layout.Of(rows[1], 0), layout.Of(rows[2], 1))) {
		return m.Decline("the exponentials are not divided by the sum of their own row")
	}
	m.Absorb(append(views, sum.Node, summed.Node)...)
	shape, axis := summed.Shape, sum.Node.Axes[0]
	if len(sum.Node.Axes) > 1 {
		shape, axis = rows, 1
	}
	x := m.B.Reshape(m.Value("x"), shape...)
	return m.B.Reshape(m.Merge(m.B.With(graph.Softmax, graph.Attrs{Axes: []int{axis}}, x)), m.Root.Shape...)
}

// rowsOf gives the number of elements before, on and after a node's axes, if they are adjacent.
func rowsOf(n *graph.Node) (graph.Shape, bool) {
	shape, axes := n.In[0].Shape, n.Axes
	first, end := axes[0], axes[len(axes)-1]+1
	return graph.Shape{shape[:first].Len(), shape[first:end].Len(), shape[end:].Len()}, end-first == len(axes)
}

// unshifted returns y if x is y less a maximum of y that is the same along each row.
func unshifted(x *graph.Value, rows graph.Shape) *graph.Value {
	difference, _ := view.Peel(x, view.Reshapes)
	if difference.Node.Op != graph.Sub {
		return x
	}
	y := difference.Node.In[0]
	shift, l := view.Of(difference.Node.In[1], view.Repetitions)
	axes, ok := l.Modes.Axes(rows)
	if !ok || !axes[1].Fixed() || shift.Node.Op != graph.ReduceMax {
		return x
	}
	source, _ := view.Peel(y, view.Permutations)
	if reduced, _ := view.Peel(shift.Node.In[0], view.Permutations); reduced == source {
		return y
	}
	return x
}
