package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// lines views a as rows of cols contiguous elements, if one stride separates them.
func lines(a memref, cols int) (plan.View, bool) {
	v, ok := a.view(cols)
	row, oneRow := v.Rows.Stride()
	col, oneCol := v.Cols.Stride()
	return v, ok && oneRow && oneCol && row >= 0 && (cols == 1 || col == 1)
}

func inLines(cols int) func(memref) bool {
	return func(a memref) bool {
		_, ok := lines(a, cols)
		return ok
	}
}

// linesOf returns a load of v, which has the element type d, as such rows.
func (c *cutter) linesOf(v *graph.Value, d graph.DType, cols int) (*expr, plan.View) {
	e := c.operand(v, d, func(e *expr) bool { return inLines(cols)(e.at) })
	view, _ := lines(e.at, cols)
	return e, view
}

// numbers is the type in which a kernel that takes no FP8 reads v.
func (c *cutter) numbers(v *graph.Value) graph.DType {
	if d := c.held(v); d.Size() > 1 {
		return d
	}
	return v.DType
}

func (c *cutter) checkLabels(n *graph.Node) {
	labels, dst := c.wholeOperand(n.In[0], graph.I64), c.destinationFor(n.Out[0], graph.I64, memref.whole)
	c.addWork(&plan.CheckLabels{Size: n.Count, Strict: n.Strict, In: labels.at.buffer, Out: dst.at.buffer}, []*expr{labels}, dst)
}

func (c *cutter) crossEntropy(n *graph.Node) {
	x := n.In[0]
	w := &plan.CrossEntropy{Rows: x.Dim(0), Cols: x.Dim(1), Smoothing: n.Value}
	reads := make([]*expr, len(n.In))
	reads[0], w.Logits = c.linesOf(x, c.numbers(x), w.Cols)
	reads[1], w.Labels = c.linesOf(n.In[1], graph.I64, 1)
	var results []destination
	if n.Op != graph.CrossEntropy {
		dx := n.Out[0]
		reads[2], w.Upstream = c.linesOf(n.In[2], x.DType, 1)
		dst := c.destinationFor(dx, c.storage(dx), inLines(w.Cols))
		if _, placed := c.destinations[dx]; !placed && c.overwritable(n, reads[0]) && w.Logits.Buffer.DType == c.storage(dx) {
			dst = destination{at: reads[0].at}
		}
		w.Gradient, _ = lines(dst.at, w.Cols)
		results = append(results, dst)
	}
	if n.Op != graph.CrossEntropyGrad {
		dst := c.destinationFor(n.Out[len(results)], x.DType, inLines(1))
		w.Losses, _ = lines(dst.at, 1)
		results = append(results, dst)
	}
	c.addWork(w, reads, results...)
}

func (c *cutter) topK(n *graph.Node) {
	x := n.In[0]
	w := &plan.TopK{Rows: x.Dim(0), Cols: x.Dim(1), K: n.Count}
	var in *expr
	in, w.In = c.linesOf(x, c.numbers(x), w.Cols)
	results := make([]destination, len(n.Out))
	for i, view := range []*plan.View{&w.Values, &w.Columns} {
		v := n.Out[i]
		if view == &w.Values && c.usage.of(v).users == 0 {
			continue
		}
		dst, placed := c.destinations[v]
		if !placed || !slices.Equal(dst.at.Modes, layout.Dense(v.Len())) {
			dst = destination{at: dense(c.temporary(v, c.storage(v)), v.Len())}
		}
		results[i] = dst
		*view, _ = dst.at.view(w.K)
	}
	c.addWork(w, []*expr{in}, results...)
}
