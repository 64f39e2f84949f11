package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// keepExact marks the exact parameters, the values on the way from such an input or from a
// maximum to such an output, and the long sums that join that way.
func (c *cutter) keepExact() {
	if !slices.ContainsFunc(c.opts.Outputs, func(p plan.Param) bool { return p.Exact }) {
		return
	}
	var after, before serial.Map[*graph.Value, bool]
	for i, v := range c.g.Inputs {
		if c.opts.Inputs[i].Exact {
			*after.At(v), c.usage.of(v).exact = true, true
		}
	}
	for _, n := range c.g.Nodes { // a GEMM rounds its operands in any case
		after.Set(n.Out[0], n.Op == graph.AbsMax || !n.Op.Has(graph.Multiplies) && slices.ContainsFunc(n.In, after.Get))
	}
	for i, v := range c.g.Outputs {
		if c.opts.Outputs[i].Exact {
			*before.At(v), c.usage.of(v).exact = true, true
		}
	}
	for _, n := range slices.Backward(c.g.Nodes) {
		v, class := n.Out[0], n.Op.Class()
		onTheWay := after.Get(v) || class == graph.View || class == graph.Collective
		if before.Get(v) && (onTheWay || n.Op == graph.MatMul || n.Op.Convolves() || n.Op == graph.Scatter) {
			c.usage.of(v).exact = true
			for _, x := range n.In {
				before.Set(x, before.Get(x) || onTheWay && n.Op != graph.AbsMax)
			}
		}
	}
}
