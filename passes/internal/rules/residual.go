package rules

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Residual fuses residual + dropout(x + bias). If the inner sum has other
// users, it stays, and is the x of a fusion with no bias.
var Residual = []*match.Rule{{
	Name: string(graph.ResidualDropoutBias),
	Match: match.Op(graph.Add,
		match.Reshaped(match.Op(graph.Dropout, match.Either(match.Reshaped(match.Op(graph.Add, anyX, match.Any("bias"))), anyX)).As("dropout")),
		match.Any("residual")),
	Rewrite: func(m *match.Match) *graph.Value {
		x, bias := m.Value("x"), m.Value("bias")
		switch {
		case bias == nil:
			bias = m.B.Fill(x.Type, 0)
		case view.Extent(x).Len() < view.Extent(bias).Len():
			x, bias = bias, x
		}
		if c, uniform := bias.Uniform(); uniform && c == 0 && m.Value("bias") != nil {
			return nil // that bias stands for no sum at all, so the sum must be x
		}
		// A reshape keeps the elements' numbers, and so the dropout's mask.
		shape := m.Root.Shape
		return m.Fuse(m.B.Node(graph.ResidualDropoutBias, *m.Value("dropout").Node.Attrs,
			m.B.Reshape(x, shape...), m.B.Reshape(bias, shape...), m.Value("residual")), "")
	},
	Explains: true,
}}

// IdleDropout removes the dropouts that change nothing. It runs after Residual,
// so that a graph has the same fusions in training and in evaluation.
var IdleDropout = []*match.Rule{
	simplify("idle_dropout", match.Op(graph.Dropout, anyX), func(m *match.Match) *graph.Value {
		if d := m.Root.Node.Drop; !d.Random() && d.Scale() == 1 {
			return m.Value("x")
		}
		return nil
	}),
}
