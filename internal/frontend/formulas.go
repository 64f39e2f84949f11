package frontend

import (
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
)

// This file knows the functions that Gorgonia composes by a wrong formula, which nobody would write by hand.

// isLogSumExp reports whether n is the logarithm in LogSumExp, which Gorgonia builds as Log(Sum(Exp(a - max)) + max).
func isLogSumExp(n *G.Node) bool {
	first := func(n *G.Node) *G.Node { return operands(n)[0] }
	if !isUnary(n, "ln") || !isBinary(first(n), "+") {
		return false
	}
	sum, rowMax := first(first(n)), operands(first(n))[1]
	if kindOf(sum) != "sumOp" || kindOf(rowMax) != "maxOp" || !isUnary(first(sum), "exp") {
		return false
	}
	shifted := first(first(sum))
	return isBinary(shifted, "-") && first(shifted) == first(rowMax) && operands(shifted)[1] == rowMax
}

// logSumExp adds the maximum after the logarithm.
func (im *importer) logSumExp(n *G.Node) *graph.Value {
	terms := im.operandsOf(operands(n)[0])
	im.at(n)
	return im.conform(n, im.Op(graph.Add, im.Op(graph.Log, terms[0]), terms[1]))
}

// repairNorms makes each Norm of order 1, which Gorgonia builds as Pow(Sum(Pow(a, 1)), 1), take the magnitudes of a.
func (h *history) repairNorms(repairs map[use]graph.Op) {
	isFirstPower := func(n *G.Node) bool { return isBinary(n, "^") && isOne(operands(n)[1]) }
	for _, n := range h.nodes {
		if isFirstPower(n) && kindOf(operands(n)[0]) == "sumOp" {
			// Probabilities, which may need a repair of their own, have no sign.
			if inner := (use{operands(operands(n)[0])[0], 0}); isFirstPower(inner.user) && repairs[inner] == "" {
				repairs[inner] = graph.Abs
			}
		}
	}
}

func isOne(n *G.Node) bool { return isConstant(n) && n.Name() == "1" }
