package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// These nodes write their result over their first operand, if nothing else reads that.

// passDestinations has each running sum start where it is to end.
func (c *cutter) passDestinations() {
	for _, n := range slices.Backward(c.g.Nodes) {
		if n.Op != graph.Accumulate && n.Op != graph.ScatterAdd {
			continue
		}
		sum, out := reshaped(n.In[0]), n.Out[0]
		dst, placed := c.destinations[out]
		if placed && (dst.at.buffer.DType != out.DType || !dst.at.whole()) {
			delete(c.destinations, out)
			placed = false
		}
		switch {
		case !c.private(sum):
		case placed:
			c.offer(sum, dst)
		case c.updates[out] != nil:
			c.updates[sum] = c.updates[out]
		}
	}
}

// private reports whether v has one user, and shares its memory with no other value.
func (c *cutter) private(v *graph.Value) bool {
	v = reshaped(v)
	owners := []graph.Op{graph.Input, graph.MatMul, graph.Scatter, graph.ScatterAdd, graph.Accumulate}
	return c.usage.of(v).users == 1 && (v.Node.Op.Class() == graph.Elementwise || slices.Contains(owners, v.Node.Op))
}

// overwritable reports whether n, whose first result has no destination, may write it over e, the load of its first operand.
func (c *cutter) overwritable(n *graph.Node, e *expr) bool {
	if e.kind != plan.Load || !c.private(n.In[0]) {
		return false
	}
	if b := e.at.buffer; b.Class == plan.InOut {
		return c.updates[n.Out[0]] == c.g.Inputs[b.Index]
	}
	return e.at.buffer.Class == plan.Arena
}

// sumPlace returns where the result of an Accumulate or a ScatterAdd goes. It is a whole buffer of the result's type.
func (c *cutter) sumPlace(n *graph.Node) destination {
	out, sum := n.Out[0], c.exprs.Get(n.In[0])
	if dst, placed := c.destinations[out]; placed {
		return dst
	}
	if c.overwritable(n, sum) && sum.at.whole() && sum.at.buffer.DType == out.DType {
		return destination{at: sum.at}
	}
	return destination{at: dense(c.temporary(out, out.DType), out.Len())}
}

func (c *cutter) accumulate(n *graph.Node) {
	sum := c.exprs.Get(n.In[0])
	for _, e := range sum.loads() {
		for _, w := range e.from.writers { // one step must not store an element twice
			w.converts = true
		}
	}
	e := &expr{kind: plan.Apply, op: graph.Add, args: []*expr{sum, c.exprs.Get(n.In[1])}}
	c.exprs.Set(n.Out[0], c.pointwise(n.Out[0], e, c.sumPlace(n)).result())
}

func (c *cutter) scatterAdd(n *graph.Node) {
	dst := c.sumPlace(n)
	table := load(&stored{at: dst.at, writers: c.place(n.In[0], dst)})
	rows, indices := c.wholeOperand(n.In[1], c.held(n.In[1])), c.wholeOperand(n.In[2], graph.I64)
	work := &plan.Scatter{Indexed: indexing(n, n.Out[0].Shape, dst.at, rows.at, indices.at), Adds: true, Deterministic: c.opts.Deterministic}
	c.addWork(work, []*expr{table, rows, indices}, dst)
}
