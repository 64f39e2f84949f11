package lower

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func (c *cutter) indexed(n *graph.Node) {
	out, axis := n.Out[0], n.Axes[0]
	data, indices := c.wholeOperand(n.In[0], c.held(n.In[0])), c.wholeOperand(n.In[1], graph.I64)
	dst := c.destinationFor(out, memref.whole)
	x := plan.Indexed{
		Outer: out.Shape[:axis].Len(), Count: n.In[1].Len(), Inner: out.Shape[axis+1:].Len(), Indices: indices.at.buffer,
	}
	var work plan.Work
	if n.Op == graph.Gather {
		x.Size, x.Table, x.Selection = n.In[0].Dim(axis), data.at.buffer, dst.at.buffer
		work = &plan.Gather{Indexed: x}
	} else {
		x.Size, x.Table, x.Selection = out.Dim(axis), dst.at.buffer, data.at.buffer
		work = &plan.Scatter{Indexed: x, Deterministic: c.opts.Deterministic}
	}
	c.addWork(work, []*expr{data, indices}, dst)
}

// reshaped returns the value that v is a reshape of, or v.
func reshaped(v *graph.Value) *graph.Value {
	for v.Node.Op == graph.Reshape {
		v = v.Node.In[0]
	}
	return v
}

// overwrite works on the table itself if that is an input which the result
// replaces and nothing else reads, and otherwise on a copy.
func (c *cutter) overwrite(n *graph.Node) {
	out, axis, table := n.Out[0], n.Axes[0], c.exprs.Get(n.In[0])
	input := reshaped(n.In[0])
	if input.Node.Op.Rounds() != 0 && c.usage.of(input).users == 1 { // that is how an input is held in 8 bits
		input = reshaped(input.Node.In[0])
	}
	if c.updates[out] != input || c.usage.of(input).users > 1 {
		table = c.copyOf(n.In[0], c.storage(out))
	}
	rows, indices := c.wholeOperand(n.In[1], c.held(n.In[1])), c.wholeOperand(n.In[2], graph.I64)
	c.addWork(&plan.Overwrite{Indexed: plan.Indexed{
		Outer: out.Shape[:axis].Len(), Size: out.Dim(axis), Count: n.In[2].Len(), Inner: out.Shape[axis+1:].Len(),
		Table: table.at.buffer, Selection: rows.at.buffer, Indices: indices.at.buffer,
	}}, []*expr{table, rows, indices}, destination{at: table.at})
}
