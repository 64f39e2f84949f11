package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Norms recognizes a value, centred or not, that is divided by the root of its own mean square.
// The statistics may have other users, as a batch norm's do.
var Norms = []*match.Rule{simplify("norm", match.Either(match.Op(graph.Mul, anyX, anyY), match.Op(graph.Div, anyX, anyY)), norm)}

func norm(m *match.Match) *graph.Value {
	x := m.Value("x")
	factor, at := view.Of(m.Value("y"), view.Repetitions)
	square := rootOf(factor, m.Root.Node.Op == graph.Mul)
	if square == nil || square.Node.Op != graph.Add || square.Node.In[1].Node.Op != graph.Fill {
		return nil
	}
	squares := meanOf(square.Node.In[0])
	if squares == nil || !at.Equal(spreadOf(m.B, squares)) {
		return nil
	}
	if n := squares.In[0].Node; n.Op != graph.Mul || n.In[0] != x || n.In[1] != x {
		return nil
	}
	op := graph.RMSNormalize
	if n := x.Node; n.Op == graph.Sub {
		mean, at := view.Of(n.In[1], view.Repetitions)
		if sum := meanOf(mean); sum != nil && sum.In[0] == n.In[0] && slices.Equal(sum.Axes, squares.Axes) && at.Equal(spreadOf(m.B, sum)) {
			op, x = graph.Standardize, n.In[0]
		}
	}
	return m.B.With(op, graph.Attrs{Axes: squares.Axes, Value: square.Node.In[1].Node.Value}, x)
}

// rootOf returns x if v is its square root, or if inverse the reciprocal of that.
func rootOf(v *graph.Value, inverse bool) *graph.Value {
	v, _ = view.Peel(v, view.Reshapes)
	switch n := v.Node; {
	case n.Op == graph.Sqrt && !inverse, n.Op == graph.Rsqrt && inverse:
		v, _ = view.Peel(n.In[0], view.Reshapes)
		return v
	case n.Op == graph.Div && inverse && n.In[0].Node.Op == graph.Fill && n.In[0].Node.Value == 1:
		return rootOf(n.In[1], false)
	}
	return nil
}

// meanOf returns the ReduceSum of which v is the mean, or nil.
func meanOf(v *graph.Value) *graph.Node {
	v, _ = view.Peel(v, view.Reshapes)
	n := v.Node
	if n.Op != graph.Mul && n.Op != graph.Div || n.In[1].Node.Op != graph.Fill {
		return nil
	}
	sum, _ := view.Peel(n.In[0], view.Reshapes)
	if sum.Node.Op != graph.ReduceSum {
		return nil
	}
	want := float64(sum.Node.In[0].Len() / sum.Len())
	if n.Op == graph.Mul {
		want = 1 / want
	}
	if held(v.DType, n.In[1].Node.Value) != held(v.DType, want) {
		return nil
	}
	return sum.Node
}

// spreadOf is the layout that gives each element of a reduction's operand its own result.
func spreadOf(b *graph.Builder, reduction *graph.Node) layout.Affine {
	_, at := view.Of(b.Broadcast(reduction.Out[0], reduction.In[0].Shape), view.Repetitions)
	return at
}
