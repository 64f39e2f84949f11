package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// firstMax stores the labels in the loop that finds the maximum, where the comparisons are exact however the operands were rounded.
func (c *cutter) firstMax(n *graph.Node) {
	apply := func(op graph.Op, args ...*expr) *expr { return &expr{kind: plan.Apply, op: op, args: args} }
	taps := lists.Map(n.In, c.exprs.Get)
	largest, label := taps[0], &expr{kind: plan.Const, value: graph.NoLabel}
	for _, tap := range taps[1:] {
		largest = apply(graph.Max, largest, tap)
	}
	for i, tap := range slices.Backward(taps) {
		label = apply(graph.Select, apply(graph.Eq, tap, largest), &expr{kind: plan.Const, value: float64(n.Part[i])}, label)
	}
	if c.exprs.Set(n.Out[1], label); c.usage.of(n.Out[1]).users > 0 {
		c.store(n.Out[1])
	}
	if c.usage.of(n.Out[0]).users > 0 {
		c.settle(n.Out[0], largest)
	}
}
