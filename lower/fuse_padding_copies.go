package lower

import (
	"cmp"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// copied names the lines of a stored value. A matrix and its transpose have the same, and so share a copy.
type copied struct {
	from *stored
	storedMatrix
}

// copyUnaligned makes GEMMs read aligned copies of the operands that could not be padded where they lie.
func (c *cutter) copyUnaligned(a plan.Alignment) {
	copies, nodes := map[copied]*fusionNode{}, c.nodes
	c.nodes = nil
	for _, p := range nodes {
		if p.gemm != nil && p.isSimpleGEMM() && c.gainsByCopies(p, a) {
			for i, e := range p.reads[:2] {
				l, _ := storedMatrixOf(e.at, p.matrixType(i))
				if l.aligned(a, false) {
					continue
				}
				key := copied{e.from, l}
				if copies[key] == nil {
					copies[key] = c.alignedCopy(key, a, p.source)
				}
				p.reads[i] = readCopy(copies[key], e.at, p.matrixType(i))
			}
		}
		c.nodes = append(c.nodes, p)
	}
}

// gainsByCopies reports whether the fast kernel makes up for copying all of p's unaligned operands.
func (c *cutter) gainsByCopies(p *fusionNode, a plan.Alignment) bool {
	g := p.gemm
	for i, e := range p.reads[:2] {
		l, _ := storedMatrixOf(e.at, p.matrixType(i))
		reuse := [...]int{g.N, g.M}[i]
		if l.batch.Stride == 0 {
			reuse *= g.Batch
		}
		if !l.aligned(a, false) && (l.length < a.MinWidth || reuse < a.CopyReuse && !c.isInvariant(l.buffer)) {
			return false
		}
	}
	return a.CopyMultiplies > 0 && g.Batch*max(g.M, a.CopyReuse)*max(g.N, a.CopyReuse)*g.K >= a.CopyMultiplies
}

// alignedCopy adds the fusion node that copies lines, in the order in which they lie, for the sake of a GEMM.
func (c *cutter) alignedCopy(from copied, a plan.Alignment, gemm *graph.Node) *fusionNode {
	batch := from.batch
	if batch.Stride == 0 {
		batch.Size = 1
	}
	rows, b := batch.Size*from.outer.Size, &plan.Buffer{Name: from.buffer.Name, DType: from.buffer.DType}
	b.Padding = a.Padding(from.length, b.DType)
	pitch := cmp.Or(b.Pitch, from.length)
	b.Len = rows * pitch
	at := memref{from.buffer, layout.Join(from.offset, layout.Layout{batch, from.outer}, layout.Dense(from.length))}
	shape := graph.Shape{rows, from.length}
	c.node = &graph.Node{Op: graph.Pad, Origin: graph.Pad, Names: gemm.Names}
	p := c.newNode(&graph.Value{Type: graph.Type{DType: graph.F32, Shape: shape}},
		&expr{kind: plan.Load, from: from.from, at: at}, destination{at: strided(b, shape, []int{pitch, 1})})
	p.aligns = true
	return p
}

// readCopy returns the load, from the copy that p makes, of the matrices that at addresses.
func readCopy(p *fusionNode, at memref, t graph.Type) *expr {
	l, _ := storedMatrixOf(at, t)
	pitch := cmp.Or(p.at.buffer.Pitch, l.length)
	strides := []int{min(l.batch.Stride, 1) * l.outer.Size * pitch, pitch, 1}
	if m, _, _ := matrix(at, t); m.Cols.Inner().Stride != 1 {
		strides[1], strides[2] = 1, pitch
	}
	e := p.result()
	return &expr{kind: plan.Load, from: e.from, at: strided(p.at.buffer, t.Shape, strides)}
}
