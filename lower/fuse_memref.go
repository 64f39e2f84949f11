package lower

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// memref maps the row-major position of each element of a value to its place in a buffer.
type memref struct {
	buffer *plan.Buffer // nil where only the position matters
	layout.Affine
}

func dense(b *plan.Buffer, n int) memref { return memref{b, layout.Affine{Modes: layout.Dense(n)}} }

// strided addresses a tensor with one stride for each axis.
func strided(b *plan.Buffer, shape graph.Shape, strides []int) memref {
	return memref{b, layout.Affine{Modes: layout.Strided(shape, strides)}}
}

func (a memref) equal(b memref) bool { return a.buffer == b.buffer && a.Equal(b.Affine) }

// whole reports whether a is all of its buffer, in order.
func (a memref) whole() bool { return a.InOrder() && a.Modes.Len() == a.buffer.Len }

// repeated reads each element of a on cols consecutive positions.
func (a memref) repeated(cols int) memref {
	a.Modes = layout.Concat(a.Modes, layout.Of(cols, 0))
	return a
}

// compose addresses the view w of the tensor that a addresses.
func (a memref) compose(w layout.Walk) (memref, bool) {
	composed, ok := a.Compose(w)
	return memref{a.buffer, composed}, ok
}

// view splits a into rows of cols elements.
func (a memref) view(cols int) (plan.View, bool) {
	rows, inner, ok := a.Modes.Split(cols)
	return plan.View{Buffer: a.buffer, Offset: a.Offset, Rows: rows, Cols: inner}, ok
}
