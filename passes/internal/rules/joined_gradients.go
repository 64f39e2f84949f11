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
	{Name: "joined_gradients", Match: match.Op(graph.Concat, timesHalf("a"), timesHalf("b")), Rewrite: joinColumns},
	simplify("joined_gradients", match.Op(graph.Concat, sumOfHalf("a"), sumOfHalf("b")), joinColumnSums),
}

func timesHalf(name string) match.Pattern {
	return match.Reshaped(match.Op(graph.MatMul, anyX, match.Any(name)))
}

func sumOfHalf(name string) match.Pattern {
	half := match.Any(name)
	return match.Reshaped(match.Op(graph.ReduceSum, match.Either(match.Op(graph.Reshape, half), half)).As("sum of " + name))
}

// joinsHalves reports whether a and b are halves, and the root's parts have their columns and lie side by side.
func joinsHalves(m *match.Match) bool {
	n, a := m.Root.Node, m.Value("a")
	return halves(a, m.Value("b")) && n.Axes[0] == m.Root.Rank()-1 && n.In[0].Dim(-1) == a.Dim(1) && n.In[1].Dim(-1) == a.Dim(1)
}

// joinColumns writes (x·a x·b) as x·(a b).
func joinColumns(m *match.Match) *graph.Value {
	if !joinsHalves(m) {
		return nil
	}
	return m.B.Reshape(m.Merge(m.B.Op(graph.MatMul, m.Value("x"), m.B.Concat(1, m.Value("a"), m.Value("b")))), m.Root.Shape...)
}

// joinColumnSums does as much for the bias's gradient, which that matmul can then sum.
func joinColumnSums(m *match.Match) *graph.Value {
	a, b := m.Value("a"), m.Value("b")
	ofColumns := func(sum *graph.Value) bool {
		return sum.Dim(-1) == a.Dim(1) && sum.Len() == a.Dim(1) && m.SoleUser(sum) != nil
	}
	stored := m.Feeds(a, graph.MatMul) || m.Feeds(a, graph.Concat)
	if !joinsHalves(m) || !ofColumns(m.Value("sum of a")) || !ofColumns(m.Value("sum of b")) || !stored {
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
