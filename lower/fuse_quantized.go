package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// round stores the result of a rounding op in its 8 bits.
func (c *cutter) round(n *graph.Node) {
	out, d, x := n.Out[0], n.Op.Rounds(), c.exprs.Get(n.In[0])
	if x.kind == plan.Load && x.at.buffer.DType == d {
		c.exprs.Set(out, x)
		return
	}
	e := c.elementwise(n)
	if c.exprs.Set(out, e); e.scored || n.Origin == graph.ScaleFor {
		return
	}
	grid, memory := castOrder(n, e)
	dst, placed := c.destinations[out]
	if !placed || dst.at.buffer.DType != d {
		dst = c.denseInOrder(memory, out, d)
	}
	c.exprs.Set(out, c.inOrder(grid, out, e, dst).result())
}

// castOrder returns the order in which to round e, and the one in which to lay out the codes. MXFP8
// goes block by block, as the search for its scales does, so that one loop can do both. Its blocks
// then lie end to end, as GEMMs want them. Likewise, what has a scale for each row goes row by row.
func castOrder(n *graph.Node, e *expr) (grid, memory layout.Walk) {
	length := n.Out[0].Len()
	if scaled := e.args[0]; n.Origin == graph.Quantize && scaled.op == graph.Mul {
		for _, scale := range scaled.args[1].loads() {
			if i := slices.Index(scale.at.Modes, layout.Mode{Size: plan.Block}); i >= 0 && scale.at.Modes.Distinct()*plan.Block == length {
				across := scale.at.Modes[i+1:].Len()
				return scale.at.Modes.ByStride(), layout.Strided([]int{length / across, across}, []int{1, length / across}).ByStride()
			}
		}
		if !scaled.args[1].scalar() {
			return layout.Walk{}, layout.Walk{}
		}
	}
	grid = readingOrder(e, length)
	return grid, grid
}

func (c *cutter) absMax(n *graph.Node) {
	x, out := n.In[0], n.Out[0]
	dst := c.destinationFor(out, graph.F32, func(a memref) bool { return a.buffer.DType == graph.F32 })
	e := c.exprs.Get(x)
	p := c.inOrder(readingOrder(e, x.Len()), x, e, destination{dst.at.repeated(x.Len()), dst.after})
	p.store, p.holds = plan.AbsMax, dst.at
	c.exprs.Set(out, p.result())
}

// quantized is an operand that is in memory as FP8 codes.
type quantized struct {
	codes   *expr // a load
	descale *expr // multiplies the codes: a scalar or a load; nil for 1
}

// quantized returns the operands of a Dequantize, or bare codes, if a GEMM or attention can read them as they are.
func (e *expr) quantized() (quantized, bool) {
	q := quantized{codes: e}
	if e.op == graph.Dequantize {
		q = quantized{e.args[0], e.args[1]}
	}
	return q, q.codes.kind == plan.Load && q.codes.at.buffer.DType.IsFP8() && (q.descale == nil || q.descale.kind == plan.Load || q.descale.scalar())
}

// perTensor reports whether all the codes share their descale.
func (q quantized) perTensor() bool { return q.descale == nil || q.descale.scalar() }
