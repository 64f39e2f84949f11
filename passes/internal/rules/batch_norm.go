package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// The operands of a BatchNorm that Gorgonia applies as separate nodes.
const normGain, normBias = 3, 4

// BatchNorms moves a gain and then a bias for each channel into the norm that they follow, whose gradient then needs no sums but theirs.
var BatchNorms = []*match.Rule{affineNorm(graph.Mul, normGain), affineNorm(graph.Add, normBias)}

func affineNorm(op graph.Op, operand int) *match.Rule {
	norm := match.OneOf(graph.BatchNorm).As("norm")
	return &match.Rule{Name: string(graph.BatchNorm), Match: match.Op(op, match.Reshaped(norm), anyY), Rewrite: func(m *match.Match) *graph.Value {
		n := m.Value("norm").Node
		holds := func(operand int, want float64) bool {
			x, uniform := n.In[operand].Uniform()
			return uniform && x == want
		}
		if !holds(normBias, 0) || operand == normGain && !holds(normGain, 1) {
			return nil
		}
		base, at := view.Of(m.Value("y"), view.Repetitions)
		if base.Len() != n.In[operand].Len() || base.Node.Op == graph.Fill {
			return nil
		}
		in := slices.Clone(n.In)
		in[operand] = m.B.Reshape(base, in[operand].Shape...)
		if _, each := view.Of(m.B.Broadcast(in[operand], in[0].Shape), view.Repetitions); !at.Equal(each) {
			return nil
		}
		m.Absorb(n)
		return m.B.Reshape(m.Merge(m.B.Copy(n, in).Out[0]), m.Root.Shape...)
	}}
}
