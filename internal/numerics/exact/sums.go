package exact

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// column tells the values that have one element for each row of a matrix.
type column struct {
	reduced bool // it is computed from a reduction, element by element
	loss    bool // it holds the losses of rows, or their gradient; rounding it would save nothing
}

// markSums marks the losses of rows, and the sums that grow in place.
func (a *Analysis) markSums(n *graph.Node) {
	reduced := func(v *graph.Value) bool { return a.facts.At(v).reduced }
	switch out := a.facts.At(n.Out[0]); {
	case n.Op == graph.Accumulate:
		out.sum, a.facts.At(n.In[0]).sum, a.facts.At(n.In[1]).sum = true, true, true
	case n.Op == graph.ScatterAdd:
		out.sum, a.facts.At(n.In[0]).sum = true, true
	case n.Op == graph.CrossEntropy:
		out.column = column{true, true}
	case n.Op == graph.CrossEntropyGrad:
		a.facts.At(n.In[2]).loss = true
	case n.Op == graph.CrossEntropyAndGrad:
		a.facts.At(n.In[2]).loss, a.facts.At(n.Out[1]).column = true, column{true, true}
	case n.Op == graph.ReduceSum, n.Op == graph.ReduceMax:
		out.reduced = true
	case n.Op == graph.Concat: // of blocks of rows
		out.loss = n.Out[0].Len() == n.Out[0].Dim(0) && !slices.ContainsFunc(n.In, func(v *graph.Value) bool { return !reduced(v) })
	case n.Op == graph.Reshape, n.Op == graph.Slice, n.Op.Class() == graph.Elementwise:
		for _, v := range n.In {
			f := a.facts.At(v)
			out.reduced, out.loss = out.reduced || f.reduced, out.loss || f.loss
		}
	}
}
