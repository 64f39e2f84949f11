package exact

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// moves reports whether n's result holds elements of the graph's inputs that were only
// arranged, picked by a comparison or counted on. No layer has made them, so they may be ids.
func (a *Analysis) moves(n *graph.Node) bool {
	moved := 0
	for _, v := range n.In {
		c, constant := v.Uniform()
		switch op := viewed(v).Node.Op; {
		case !v.DType.IsFloat():
		case a.facts.At(v).moved:
			moved++
		case constant && c != math.Trunc(c), !constant && op != graph.Const && !op.Has(graph.Compares):
			return false
		}
	}
	switch n.Op {
	case graph.Concat, graph.Pad, graph.Gather, graph.Select, graph.Max, graph.Min, graph.ReduceMax, graph.FirstMax:
		return moved > 0
	case graph.Add, graph.Sub:
		return moved == 1
	case graph.Mul, graph.MatMul:
		return moved == 1 && picks(n)
	case graph.ReduceSum:
		return moved == 1 && picks(viewed(n.In[0]).Node)
	}
	return moved == 1 && n.Op.Class() == graph.View
}

func picks(n *graph.Node) bool {
	return slices.ContainsFunc(n.In, func(v *graph.Value) bool { return viewed(v).Node.Op.Has(graph.Compares) })
}

// magnifies reports whether n is a difference or a power of inputs, such as a distance between
// positions, 1-α or βᵗ. The error of rounding those is not small beside the result.
func (a *Analysis) magnifies(n *graph.Node) bool {
	return (n.Op == graph.Sub || n.Op == graph.Pow) && !slices.ContainsFunc(n.In, func(v *graph.Value) bool {
		op := viewed(v).Node.Op
		return op == graph.ReduceMax || !a.facts.At(v).moved && op != graph.Fill && op != graph.Const
	})
}
