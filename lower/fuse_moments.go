package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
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
	for _, e := range fullLoads(p.value, x.Len()) {
		markNormalized(e)
	}
	result := p.result().from
	result.normalizes = true
	for i, v := range n.Out {
		c.exprs.Set(v, &expr{kind: plan.Load, from: result, at: memref{both, layout.Join(i*cols, layout.Dense(cols))}})
	}
}

// fullLoads lists the different loads of e that read n elements or more.
func fullLoads(e *expr, n int) (full []*expr) {
	for _, l := range e.loads() {
		if l.at.Modes.Distinct() >= n && !slices.ContainsFunc(full, func(seen *expr) bool { return seen.at.equal(l.at) }) {
			full = append(full, l)
		}
	}
	return full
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
