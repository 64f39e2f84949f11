package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// moments lowers the form that legalize leaves, which is of a matrix's columns.
func (c *cutter) moments(n *graph.Node) {
	x, cols := n.In[0], n.Out[0].Len()
	both := c.temporary(n.Out[0], x.DType)
	both.Len *= 2
	p := c.newNode(x, c.alongRows(x), destination{at: dense(both, both.Len)})
	p.store, p.cols = plan.ColumnMoments, cols
	markNormalized(p.value)
	result := p.result().from
	result.normalizes = true
	for i, v := range n.Out {
		c.exprs.Set(v, &expr{kind: plan.Load, from: result, at: memref{both, layout.Join(i*cols, layout.Dense(cols))}})
	}
}

// markNormalized notes that e, if it is stored, is the operand of a batch norm.
func markNormalized(e *expr) {
	if e.kind == plan.Load {
		e.from.normalized = true
	}
}

// byChannels reports whether p reduces columns, or reads their moments.
func (p *fusionNode) byChannels() bool {
	return p.store.ReducesColumns() || slices.ContainsFunc(p.reads, func(e *expr) bool { return e.from.normalizes })
}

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

// minStoredMask elements take longer to draw one by one than two more loops take to start.
const minStoredMask = 1 << 21

// isMaskAcrossChannels reports whether n puts the channels of a large dropout mask last.
func isMaskAcrossChannels(n *graph.Node) bool {
	x := n.In[0]
	return n.Op == graph.Transpose && reshaped(x).Node.Op == graph.Keep && x.Len() >= minStoredMask && n.Axes[x.Rank()-1] != x.Rank()-1
}

// storeMask draws such a mask in its own order, where one random block serves several neighbours, and transposes its bytes.
func (c *cutter) storeMask(n *graph.Node) {
	out := n.Out[0]
	transposed, _ := c.copyOf(n.In[0], graph.Bool).compose(n.Walk())
	p := c.newNode(out, transposed, c.fresh(out, graph.Bool))
	p.converts = true // or its users would join it, and all become transpositions
	c.exprs.Set(out, p.result())
}
