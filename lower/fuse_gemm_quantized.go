package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// blockScales returns the descales of a batch of matrices of the given shape, if they
// are those of MXFP8 with blocks along the axis k.
func (q quantized) blockScales(shape graph.Shape, k int) (*plan.Matrix, bool) {
	if q.descale == nil || q.descale.kind != plan.Load || q.descale.at.buffer.DType != graph.E8M0 {
		return nil, false
	}
	at := q.descale.at
	axes, ok := at.Modes.Axes(shape)
	if !ok {
		return nil, false
	}
	blocks, within, ok := axes[k].Split(plan.Block)
	axes[k] = blocks
	return &plan.Matrix{View: plan.View{Buffer: at.buffer, Offset: at.Offset, Rows: axes[1], Cols: axes[2]}, Batch: axes[0]},
		ok && within.Fixed() && !slices.ContainsFunc(axes, func(l layout.Layout) bool { return len(l) > 1 })
}

// ofAccumulators returns the descales of a batch of matrices of the given shape as they fall on
// the accumulators of a GEMM, which have size elements in place of the axis k. It fails if they vary along k.
func (q quantized) ofAccumulators(shape graph.Shape, k, size int) (*expr, bool) {
	if q.descale == nil {
		return nil, true
	}
	return q.descale.moved(func(a memref) (memref, bool) {
		axes, ok := a.Modes.Axes(shape)
		if !ok || !axes[k].Fixed() {
			return a, false
		}
		axes[k] = layout.Of(size, 0)
		a.Modes = layout.Concat(axes...)
		return a, true
	})
}

// quantizedGEMM lowers a GEMM of two quantized operands that are scaled in the
// same way, and reports whether n is one. Descales that are not of blocks multiply the accumulators.
func (c *cutter) quantizedGEMM(n *graph.Node) bool {
	a, okA := c.exprs.Get(n.In[0]).quantized()
	b, okB := c.exprs.Get(n.In[1]).quantized()
	out := n.Out[0]
	if !okA || !okB || out.DType != graph.F32 {
		return false
	}
	scaleA, okA := a.blockScales(batched(n.In[0].Type), 2)
	scaleB, okB := b.blockScales(batched(n.In[1].Type), 1)
	blocks := okA && okB
	ofRows, okA := a.ofAccumulators(batched(n.In[0].Type), 2, out.Dim(-1))
	ofCols, okB := b.ofAccumulators(batched(n.In[1].Type), 1, out.Dim(-2))
	if !blocks && (!okA || !okB) {
		return false
	}
	left := c.left.load(n.In[0], a.codes.at.buffer.DType, func() *expr { return c.alongK(n.In[0], a.codes, 2) })
	p := c.addGEMM(n, left, c.alongK(n.In[1], b.codes, 1))
	p.gemm.Promote = c.opts.Promote
	if blocks {
		p.gemm.A.Scales, p.gemm.B.Scales, p.reads = scaleA, scaleB, append(p.reads, a.descale, b.descale)
		return true
	}
	for _, descale := range inSafeOrder(ofRows, ofCols, b.perTensor()) {
		if descale != nil {
			p.value, p.reads = &expr{kind: plan.Apply, op: graph.Mul, args: []*expr{p.value, descale}}, append(p.reads, descale.loads()...)
		}
	}
	return true
}

// inSafeOrder returns factors whose product is that of two descales, either of which may be nil. One at a time, they
// overflow only if the result does, since what shrinks it comes first. Each varies with the row or the column, never both.
func inSafeOrder(ofRows, ofCols *expr, colsAlike bool) []*expr {
	with := func(op graph.Op, other *expr) *expr {
		return &expr{kind: plan.Apply, op: op, args: []*expr{ofRows, other}}
	}
	switch one := (&expr{kind: plan.Const, value: 1}); {
	case ofRows == nil || ofCols == nil:
		return []*expr{ofCols, ofRows}
	case colsAlike:
		return []*expr{with(graph.Min, ofCols), with(graph.Max, ofCols)}
	default:
		return []*expr{with(graph.Min, one), ofCols, with(graph.Max, one)}
	}
}

// alongK returns a load of the codes of v, in which the axis k of the batch of matrices is contiguous.
func (c *cutter) alongK(v *graph.Value, codes *expr, k int) *expr {
	shape := batched(v.Type)
	suits := func(a memref) bool {
		m, _, simple := matrix(a, v.Type)
		stride, _ := []layout.Layout{1: m.Rows, 2: m.Cols}[k].Stride()
		return simple && (stride == 1 || shape[k] == 1)
	}
	if suits(codes.at) {
		return codes
	}
	if t, at, ok := transpositionFor(codes, shape, k); ok && suits(at) {
		s := c.transposed(codes.from, t)
		at.buffer = s.at.buffer
		return &expr{kind: plan.Load, from: s, at: at}
	}
	strides := []int{shape[1] * shape[2], shape[2], 1}
	if k == 1 {
		strides[1], strides[2] = 1, shape[1]
	}
	p := c.newNode(v, codes, destination{at: strided(c.temporary(v, codes.at.buffer.DType), shape, strides)})
	p.transposes = true
	return p.result()
}

// transposition exchanges the last two axes of a buffer that is taken as [any, rows, cols].
type transposition struct {
	from       *plan.Buffer
	rows, cols int
}

// transpositionFor returns the one that makes the axis k of a load contiguous, and the load's memref after
// it. A copy of the whole buffer serves every slice, and can be written by the loop that fills the buffer.
func transpositionFor(e *expr, shape graph.Shape, k int) (t transposition, at memref, ok bool) {
	axes, ok := e.at.Modes.Axes(shape)
	if !ok {
		return t, at, false
	}
	cols, _ := axes[k].Stride()
	t = transposition{e.at.buffer, shape[k], cols}
	plane := t.rows * cols
	if cols < 1 || t.from.Len%plane != 0 || e.from.at.Modes.Len() != t.from.Len || e.at.Offset%plane >= cols {
		return t, at, false
	}
	col := e.at.Offset % plane
	at.Offset = e.at.Offset - col + col*t.rows
	for axis, modes := range axes {
		for _, m := range modes {
			switch {
			case axis == k:
				m.Stride = 1
			case m.Stride < 0:
				return t, at, false
			case m.Stride%plane != 0:
				col, m.Stride = col+(m.Size-1)*m.Stride, m.Stride*t.rows
			}
			at.Modes = append(at.Modes, m)
		}
	}
	at.Modes = at.Modes.Coalesce()
	return t, at, col < cols
}

func (c *cutter) transposed(s *stored, t transposition) *stored {
	if c.transposes[t] == nil {
		from := t.from
		to := &plan.Buffer{Name: from.Name, DType: from.DType, Len: from.Len}
		shape := graph.Shape{from.Len / (t.rows * t.cols), t.rows, t.cols}
		all := &expr{kind: plan.Load, from: s, at: dense(from, from.Len)}
		p := c.newNode(&graph.Value{Type: graph.Type{DType: graph.F32, Shape: shape}}, all,
			destination{at: strided(to, shape, []int{t.rows * t.cols, 1, t.rows})})
		p.transposes = true
		c.transposes[t] = &stored{at: dense(to, to.Len), writers: []*fusionNode{p}}
	}
	return c.transposes[t]
}
