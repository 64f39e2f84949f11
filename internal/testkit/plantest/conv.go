package plantest

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/parallel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Conv completes c, which has its pass, its sizes and its stencil, with operands of the type d. It has no epilogue yet.
func Conv(c plan.Conv, d graph.DType) *plan.Conv {
	positions, taps := c.Positions(), c.Stencil.Size[0]*c.Stencil.Size[1]
	pixels, windows := c.Images*c.Height*c.Width, c.Images*positions[0]*positions[1]
	x, w, y := Buffer(d, pixels*c.Channels), Buffer(d, c.Filters*taps*c.Channels), Buffer(d, windows*c.Filters)
	switch g := &c.GEMM; c.Pass {
	case plan.Forward:
		g.M, g.N, g.K, g.A.Buffer, g.B.Buffer = windows, c.Filters, taps*c.Channels, x, w
	case plan.ImageGrad:
		g.M, g.N, g.K, g.A.Buffer, g.B.Buffer = pixels, c.Channels, taps*c.Filters, y, w
	case plan.FilterGrad:
		g.M, g.N, g.K, g.A.Buffer, g.B.Buffer = c.Filters, taps*c.Channels, windows, y, x
	}
	c.GEMM.Batch = 1
	return &c
}

// conv evaluates every row if the epilogue reduces its columns.
func (e evaluator) conv(c *plan.Conv) Result {
	l := &c.GEMM.Epilogue
	downColumns := func(s plan.Store) bool { return s.Kind.ReducesColumns() }
	accumulators := func(row int) operand {
		acc := e.convRow(c, row)
		return func(_ plan.Kind, col int) float64 { return acc[col] }
	}
	out := e.grid(Result{}, l, func(row int, out Result) { e.storeRow(out, l, row, accumulators(row)) })
	if !slices.ContainsFunc(l.Stores, downColumns) {
		return out
	}
	values := make([][][]float64, l.Rows)
	parallel.For(l.Rows, func(row int) { values[row] = e.values(l, row, All(l.Cols), accumulators(row)) })
	for _, s := range l.Stores {
		for col := 0; downColumns(s) && col < l.Cols; col++ {
			sum, variance, n := 0.0, 0.0, float64(l.Rows)
			for _, row := range values {
				sum += row[s.Value][col]
			}
			if s.Kind == plan.ColumnSum {
				out.add(s.View.Buffer, s.View.At(0, col), sum)
				continue
			}
			for _, row := range values {
				variance += (row[s.Value][col] - sum/n) * (row[s.Value][col] - sum/n) / n
			}
			out.add(s.View.Buffer, s.View.At(0, col), sum/n)
			out.add(s.View.Buffer, s.View.At(1, col), variance)
		}
	}
	return out
}

// convRow is one row of c's accumulators.
func (e evaluator) convRow(c *plan.Conv, row int) []float64 {
	g, s, positions := &c.GEMM, c.Stencil, c.Positions()
	acc, taps, perImage := make([]float64, g.N), s.Size[0]*s.Size[1], positions[0]*positions[1]
	a, b := e.Tensor(g.A.Buffer), e.Tensor(g.B.Buffer)
	// meet calls visit with each tap of a window that lies on a pixel.
	meet := func(window int, visit func(tap, pixel int)) {
		for tap := range taps {
			y := window%perImage/positions[1]*s.Stride[0] + tap/s.Size[1]*s.Dilation[0] - s.Before[0]
			x := window%positions[1]*s.Stride[1] + tap%s.Size[1]*s.Dilation[1] - s.Before[1]
			if y >= 0 && y < c.Height && x >= 0 && x < c.Width {
				visit(tap, (window/perImage*c.Height+y)*c.Width+x)
			}
		}
	}
	// add adds an element of A times some of B that lie apart.
	add := func(to []float64, left, right, apart int) {
		x := a.At(g.A.Offset + left)
		for j := range to {
			to[j] += x * b.At(g.B.Offset+right+j*apart)
		}
	}
	switch c.Pass {
	case plan.Forward:
		meet(row, func(tap, pixel int) {
			for k := range c.Channels {
				add(acc, pixel*c.Channels+k, tap*c.Channels+k, taps*c.Channels)
			}
		})
	case plan.ImageGrad:
		for i := range perImage {
			window := row/(c.Height*c.Width)*perImage + i
			meet(window, func(tap, pixel int) {
				for f := 0; pixel == row && f < c.Filters; f++ {
					add(acc, window*c.Filters+f, (f*taps+tap)*c.Channels, 1)
				}
			})
		}
	case plan.FilterGrad:
		for window := range g.K {
			meet(window, func(tap, pixel int) {
				add(acc[tap*c.Channels:][:c.Channels], window*c.Filters+row, pixel*c.Channels, 1)
			})
		}
	}
	return acc
}
