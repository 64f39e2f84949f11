package half

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// saturates reports whether n may give a finite result where its operand i is infinite.
func saturates(n *graph.Node, i int) bool {
	switch n.Op {
	case graph.Tanh, graph.Sigmoid, graph.Erf, graph.Exp, graph.Expm1, graph.Softplus, graph.Rsqrt, graph.Pow, graph.TopK:
		return true
	}
	return n.Op.Has(graph.Compares) || n.Op == graph.Div && i == 1
}

// afterSeeds tells which of g's values depend on a seed.
func afterSeeds(g *graph.Graph) map[*graph.Value]bool {
	backward := map[*graph.Value]bool{}
	for _, n := range g.Nodes {
		follows := n.Op == graph.Seed || slices.ContainsFunc(n.In, func(v *graph.Value) bool { return backward[v] })
		for _, v := range n.Out {
			backward[v] = follows
		}
	}
	return backward
}

// hidden finds where an overflow would show in no forward output: the last matmuls
// before a saturating op, and the inputs that reach one through no matmul.
func hidden(g *graph.Graph) (matmuls map[*graph.Node]bool, inputs []int) {
	backward, shows, lost := afterSeeds(g), map[*graph.Value]bool{}, map[*graph.Value]bool{}
	for _, v := range g.Outputs {
		shows[v] = !backward[v]
	}
	matmuls = map[*graph.Node]bool{}
	for _, n := range slices.Backward(g.Nodes) {
		y := n.Out[0]
		if n.Op.Has(graph.Multiplies) && y.DType == graph.F32 && lost[y] && !shows[y] {
			matmuls[n], shows[y] = true, true
		}
		for i, v := range n.In {
			if shows[y] && !saturates(n, i) {
				shows[v] = true
			} else if shows[y] || lost[y] {
				lost[v] = true
			}
		}
	}
	for i, v := range g.Inputs {
		if lost[v] && !shows[v] {
			inputs = append(inputs, i)
		}
	}
	return matmuls, inputs
}
