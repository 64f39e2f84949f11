package plantest

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Buffer makes a buffer of n elements that belongs to no plan.
func Buffer(d graph.DType, n int) *plan.Buffer { return &plan.Buffer{DType: d, Len: n} }

// Modes makes a layout from pairs of a size and a stride, outermost first.
func Modes(pairs ...int) layout.Layout {
	var l layout.Layout
	for i := 0; i < len(pairs); i += 2 {
		l = append(l, layout.Mode{Size: pairs[i], Stride: pairs[i+1]})
	}
	return l.Coalesce()
}

// View makes a buffer that just holds the given modes, after `skip` elements.
func View(d graph.DType, skip int, rows, cols layout.Layout, outer ...layout.Mode) plan.View {
	v, ahead := plan.View{Offset: skip, Rows: rows, Cols: cols}, 1
	for _, modes := range []layout.Layout{outer, rows, cols} {
		for _, m := range modes {
			v.Offset += (m.Size - 1) * max(-m.Stride, 0)
			ahead += (m.Size - 1) * max(m.Stride, 0)
		}
	}
	v.Buffer = Buffer(d, v.Offset+ahead)
	return v
}

// Dense makes a row-major matrix in a buffer of its own.
func Dense(d graph.DType, rows, cols int) plan.View {
	return plan.Dense(Buffer(d, rows*cols), rows, cols)
}

// Storage says how a batch of matrices lies in its buffer. The zero value is dense and row-major.
type Storage struct {
	ColumnMajor bool
	Offset      int // elements before the first
	AlignBytes  int // the leading dimension is padded to a multiple of this
}

// Matrix makes a batch of matrices in a buffer of its own.
func (s Storage) Matrix(d graph.DType, batch, rows, cols int) plan.Matrix {
	if s.ColumnMajor {
		s.ColumnMajor = false
		m := s.Matrix(d, batch, cols, rows)
		m.View = m.Transpose()
		return m
	}
	unit := max(s.AlignBytes/d.Size(), 1)
	leading := (cols + unit - 1) / unit * unit
	return plan.Matrix{
		View:  plan.View{Buffer: Buffer(d, s.Offset+batch*rows*leading), Offset: s.Offset, Rows: Modes(rows, leading), Cols: Modes(cols, 1)},
		Batch: Modes(batch, rows*leading),
	}
}

// Stacked views a batch of matrices as one tall matrix, as an epilogue does.
func Stacked(m plan.Matrix) plan.View {
	m.Rows = slices.Concat(m.Batch, m.Rows).Coalesce()
	return m.View
}
