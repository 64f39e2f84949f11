package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
)

// JoinedGradients lays the gradients of a gate and its value side by side, where their weights are the halves
// of one matrix. That matrix's gradient is then one matmul, and so is that of the input.
var JoinedGradients = []*match.Rule{
	simplify("joined_gradients", match.OneOf(graph.Add), joinDepths),
	{Name: "joined_gradients", Rewrite: joinColumns,
		Match: match.Op(graph.Concat, match.Op(graph.MatMul, anyX, match.Any("a")), match.Op(graph.MatMul, anyX, match.Any("b")))},
	{Name: "joined_gradients", Rewrite: joinColumnSums, Match: match.Op(graph.Concat,
		match.Reshaped(match.Op(graph.ReduceSum, match.Any("a")).As("first")), match.Reshaped(match.Op(graph.ReduceSum, match.Any("b")).As("second")))},
}

// joinColumns writes (x·a x·b) as x·(a b).
func joinColumns(m *match.Match) *graph.Value {
	if a, b := m.Value("a"), m.Value("b"); m.Root.Node.Axes[0] == 1 && halves(a, b) {
		return m.Merge(m.B.Op(graph.MatMul, m.Value("x"), m.B.Concat(1, a, b)))
	}
	return nil
}

// joinColumnSums does as much for the bias's gradient, which that matmul can then sum.
func joinColumnSums(m *match.Match) *graph.Value {
	a, b := m.Value("a"), m.Value("b")
	down := func(sum string) bool { return slices.Equal(m.Value(sum).Node.Axes, []int{0}) }
	stored := m.Feeds(a, graph.MatMul) || m.Feeds(a, graph.Concat)
	if !halves(a, b) || !down("first") || !down("second") || m.Root.Dim(m.Root.Node.Axes[0]) != m.Root.Len() || !stored {
		return nil
	}
	return m.B.Reshape(m.B.Reduce(graph.ReduceSum, m.B.Concat(1, a, b), 0), m.Root.Shape...)
}

// halves reports whether two matrices of one type can be computed straight into a concatenation.
func halves(a, b *graph.Value) bool {
	pointwise := func(v *graph.Value) bool { return v.Node.Op.Class() == graph.Elementwise }
	return a != b && a.Rank() == 2 && a.Equal(b.Type) && pointwise(a) && pointwise(b)
}

// joinDepths writes a·U + b·V, among the terms of a sum, as (a b)·W, where U and V are the upper and lower half of W.
func joinDepths(m *match.Match) *graph.Value {
	const mostTerms = 16
	terms := leaves(m, func(n *graph.Node) bool { return n.Op == graph.Add })
	if len(terms) > mostTerms {
		return nil
	}
	joins := func(v *graph.Value) bool {
		return v.Node.Op == graph.MatMul && m.SoleUser(v) != nil && m.Uses(v.Node.In[0]) > 1 // it also gives the weights' gradient
	}
	for _, upper := range terms {
		for _, lower := range terms {
			if !joins(upper) || !joins(lower) || !halves(upper.Node.In[0], lower.Node.In[0]) {
				continue
			}
			w := joinViews(m.B, 0, upper.Node.In[1], lower.Node.In[1])
			if w == nil || !flat(w, w.Shape...) {
				continue
			}
			m.Absorb(lower.Node, upper.Node)
			sum := m.Merge(m.B.Op(graph.MatMul, m.B.Concat(1, upper.Node.In[0], lower.Node.In[0]), w))
			for _, v := range slices.DeleteFunc(terms, func(v *graph.Value) bool { return v == upper || v == lower }) {
				sum = m.B.Op(graph.Add, v, sum)
			}
			return sum
		}
	}
	return nil
}
