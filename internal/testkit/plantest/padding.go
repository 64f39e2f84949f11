package plantest

import (
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Padded pads, as a asks, the buffers of the row-major matrices that l loads and stores. It returns l.
func Padded(l *plan.Loop, a plan.Alignment) *plan.Loop {
	for _, v := range l.Views() {
		b, rows := v.Buffer, v.Rows.Inner()
		if b == nil || len(v.Rows) != 1 || rows.Stride < l.Cols || v.Cols.Inner().Stride != 1 {
			continue
		}
		if b.Padding = a.Padding(l.Cols, b.DType); b.Pitch > 0 {
			b.Len, v.Rows = rows.Size*b.Pitch, layout.Of(rows.Size, b.Pitch)
		}
	}
	return l
}

// PoisonPadding fills the padding of m's buffers with NaN. It returns m.
func (m Memory) PoisonPadding() Memory {
	for b, data := range m {
		t := graph.Tensor{Type: graph.Type{DType: b.DType, Shape: graph.Shape{b.Len}}, Bytes: data}
		for i := 0; b.Pitch > 0 && i < b.Len; i++ {
			if i%b.Pitch >= b.Width {
				t.Set(i, math.NaN())
			}
		}
	}
	return m
}
