package probe

import (
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// ceilings are the bounds that a tensor can get. They are few, so that its guard seldom fails.
var ceilings = []float64{1, 1 << 8, 1 << 16}

// Bound returns a number that no element of v exceeds in magnitude, which is +Inf if it knows none.
func (o *Oracle) Bound(v *graph.Value) float64 { return o.bound(v, 2*maxDepth) }

func (o *Oracle) bound(v *graph.Value, depth int) float64 {
	v, _ = view.Peel(v, view.All)
	n := v.Node
	operand := func(i int) float64 {
		if depth == 0 {
			return math.Inf(1)
		}
		return o.bound(n.In[i], depth-1)
	}
	switch n.Op {
	case graph.Fill:
		return math.Abs(n.Value)
	case graph.Iota:
		return float64(v.Dim(n.Axes[0]))
	case graph.Const, graph.Input:
		if c := o.numbers.ask(o, v, "bound", ceiling); c.known {
			return c.value()
		}
	case graph.Neg, graph.Abs, graph.Convert, graph.Gather:
		return operand(0)
	case graph.Add, graph.Sub, graph.Min, graph.Max:
		return operand(0) + operand(1)
	case graph.Mul:
		return operand(0) * operand(1)
	case graph.Div:
		if c, ok := n.In[1].Uniform(); ok {
			return operand(0) / math.Abs(c)
		}
	}
	return math.Inf(1)
}

func ceiling(t graph.Tensor) number {
	largest := 0.0
	for i, n := 0, t.Len(); i < n && largest <= ceilings[len(ceilings)-1]; i++ {
		largest = max(largest, math.Abs(t.At(i)))
	}
	for _, c := range ceilings {
		if largest <= c {
			return knownNumber(c)
		}
	}
	return number{}
}
