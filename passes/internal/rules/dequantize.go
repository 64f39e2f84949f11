package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Dequantize turns codes that the user multiplied by their descales into the op, which is the only quantized
// operand that later passes and lowering know. It must follow differentiation, since the op's gradient ignores the descale.
var Dequantize = []*match.Rule{
	simplify(string(graph.Dequantize), match.Op(graph.Mul, match.Any("codes"), match.Any("descale")), func(m *match.Match) *graph.Value {
		codes, descale := m.Value("codes"), m.Value("descale")
		base, _ := view.Peel(descale, view.Repetitions)
		if shared := base.Len() < descale.Len() || base.Node.Op == graph.Fill; !shared || !areCodes(codes) || codes.Rank() == 0 {
			return nil
		}
		return m.B.With(graph.Dequantize, graph.Attrs{Format: codes.RoundedTo()}, codes, descale)
	}),
}

// MultipliesCodes reports whether Dequantize may apply to g.
func MultipliesCodes(g *graph.Graph) bool {
	return slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return n.Op == graph.Mul && slices.ContainsFunc(n.In, areCodes) })
}

func areCodes(v *graph.Value) bool { return v.RoundedTo().IsFP8() }
