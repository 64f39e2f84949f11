package cpu

import (
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// leaf adds an instruction without arguments, of magnitude 1 at most.
func (d dice) leaf(c code) int {
	v := d.view(d.storage(c.Compute), true, c.Rows, c.Cols)
	switch d.IntN(8) {
	case 0:
		return c.constant(d.Float64())
	case 1:
		n := v.Buffer.Len
		v.Buffer = nil
		return c.apply(graph.Div, c.add(plan.Instr{Kind: plan.Index, View: v}), c.constant(float64(n)))
	case 2, 3:
		// The largest offset makes the counter carry into its last word.
		v.Buffer, v.Offset = nil, v.Offset+pick(d, 0, 3, min(8<<32, math.MaxInt/2)-100)
		return c.add(plan.Instr{Kind: pick(d, plan.Keep, plan.Keep, plan.Uniform), View: v, Ordinal: 3, Threshold: pick[uint32](d, 0, 20000, 40000, 65536)})
	}
	return c.load(v)
}

// grow adds arithmetic that keeps values near 1, so that errors can be judged.
func (d dice) grow(c code, reduce bool) {
	earlier := func() int { return max(d.IntN(len(c.Instrs)), len(c.Instrs)-1-d.IntN(4)) }
	for range d.IntN(7) {
		switch x := earlier(); {
		case reduce && d.oneIn(3):
			sum := c.add(plan.Instr{Kind: plan.RowSum, Args: []int{c.apply(graph.Abs, x)}})
			c.apply(graph.Add, c.apply(graph.Div, sum, c.constant(3*float64(c.Cols))), x)
		case reduce && d.oneIn(3):
			c.add(plan.Instr{Kind: plan.RowMax, Args: []int{x}})
		case d.oneIn(4):
			c.apply(pick(d, graph.Abs, graph.Sigmoid, graph.Neg, graph.Cos), c.apply(graph.Tanh, x))
		default:
			c.apply(pick(d, graph.Add, graph.Mul, graph.Max), x, pick(d, d.leaf(c), earlier()))
		}
	}
}

func TestLoops(t *testing.T) {
	eachCase(t, 600, func(t *testing.T, d dice) {
		size := pick(d, [2]int{1 + d.IntN(40), 1 + d.IntN(40)}, [2]int{1 + d.IntN(40), 16 * (1 + d.IntN(9))},
			[2]int{d.IntN(900) + 1, 1 + d.IntN(10)}, [2]int{1 + d.IntN(3), 1 + d.IntN(20000)}, [2]int{72, 120}, [2]int{1, 1})
		c := newCode(d.compute(), size[0], size[1])
		d.leaf(c)
		d.grow(c, d.oneIn(2))
		for n := range 1 + d.IntN(3) {
			value, dtype := max(0, len(c.Instrs)-1-n*d.IntN(3)), d.storage(c.Compute)
			switch {
			case c.PerRow()[value] && d.oneIn(2):
				c.store(plan.PerRow, value, d.view(dtype, false, c.Rows, 1))
			case d.oneIn(6):
				c.store(plan.AbsMax, value, d.view(graph.F32, false, 1, 1))
			case d.oneIn(4):
				c.store(plan.ColumnSum, c.apply(graph.Abs, value), d.view(dtype, false, 1, c.Cols))
			default:
				c.store(plan.Each, value, d.view(dtype, false, c.Rows, c.Cols))
			}
		}
		check(t, c.Loop, c.Compute, plantest.Random(c.Loop, d.Uint64()))
	})
}

func TestLoopConvertsEveryType(t *testing.T) {
	types := []graph.DType{graph.F32, graph.F64, graph.BF16, graph.F16, graph.I64, graph.I32, graph.Bool}
	for _, compute := range types[:2] {
		for _, from := range types {
			c := newCode(compute, 5, 19)
			x := c.apply(graph.Mul, c.load(dense(from, 5, 19)), c.constant(-4))
			for _, to := range types {
				c.store(plan.Each, x, dense(to, 5, 19))
			}
			check(t, c.Loop, compute, plantest.Random(c.Loop, 1))
		}
	}
}

func TestLoopUpdatesInPlace(t *testing.T) {
	for _, cols := range []int{1, 7, 64, 5000, 9000} {
		c := newCode(graph.F32, 9, cols)
		a, b, perRow := dense(graph.F32, 9, cols), dense(graph.F32, 9, cols), dense(graph.F32, 9, 1)
		oldA, oldRow := c.load(a), c.load(perRow)
		c.store(plan.PerRow, c.apply(graph.Neg, oldRow), perRow)
		c.store(plan.Each, c.apply(graph.Mul, c.load(b), oldRow), a)
		c.store(plan.Each, oldA, b)
		c.store(plan.Each, c.apply(graph.Add, oldA, c.load(b)), dense(graph.F32, 9, cols))
		check(t, c.Loop, graph.F32, plantest.Random(c.Loop, 2))
	}
}

// Pooling reads windows of an image, and its gradient spreads a value over each.
func TestPoolingViews(t *testing.T) {
	for side := 3; side <= 36; side++ {
		dtype, window := []graph.DType{graph.F32, graph.F64}[side/3%2], 2+side%5/4
		const planes = 6
		n, image := side/window, dense(dtype, planes, side*side).Buffer
		pooled := func(b *plan.Buffer) plan.View { return plan.Dense(b, planes*n*n, 1) }
		windows := func(b *plan.Buffer) plan.View {
			return plan.View{Buffer: b, Rows: layout.Layout{{Size: planes, Stride: side * side}, {Size: n, Stride: window * side}, {Size: n, Stride: window}}.Coalesce(),
				Cols: layout.Layout{{Size: window, Stride: side}, {Size: window, Stride: 1}}.Coalesce()}
		}
		forward, largest := newCode(dtype, planes*n*n, window*window), pooled(dense(dtype, planes, n*n).Buffer)
		forward.store(plan.PerRow, forward.add(plan.Instr{Kind: plan.RowMax, Args: []int{forward.load(windows(image))}}), largest)
		check(t, forward.Loop, dtype, plantest.Random(forward.Loop, 1))

		c := newCode(dtype, forward.Rows, forward.Cols)
		kept := c.apply(graph.Mul, c.load(largest), c.add(plan.Instr{Kind: plan.Keep, View: pooled(nil), Threshold: 9000}))
		c.store(plan.Each, c.apply(graph.Mul, kept, c.load(windows(image))), windows(dense(dtype, planes, side*side).Buffer))
		check(t, c.Loop, dtype, plantest.Random(c.Loop, 2))
	}
}

func TestRowMaxKeepsNaN(t *testing.T) {
	for _, cols := range []int{3, 37, 64, 8300} {
		c, x := newCode(graph.F32, 40, cols), dense(graph.F32, 40, cols)
		c.store(plan.PerRow, c.add(plan.Instr{Kind: plan.RowMax, Args: []int{c.load(x)}}), dense(graph.F32, 40, 1))
		in := plantest.Random(c.Loop, 3)
		for row := 1; row < 40; row += 2 {
			in.Tensor(x.Buffer).Set(x.At(row, row*row%cols), math.NaN())
		}
		check(t, c.Loop, graph.F32, in)
	}
}

func TestTallSumsAreAccurate(t *testing.T) {
	for _, size := range [][2]int{{200_000, 2}, {1, 400_000}} {
		c, x := newCode(graph.F32, size[0], size[1]), dense(graph.F32, size[0], size[1])
		if value := c.apply(graph.Abs, c.load(x)); c.Rows > 1 {
			c.store(plan.ColumnSum, value, dense(graph.F32, 1, c.Cols))
		} else {
			c.store(plan.PerRow, c.add(plan.Instr{Kind: plan.RowSum, Args: []int{value}}), dense(graph.F32, 1, 1))
		}
		check(t, c.Loop, graph.F32, plantest.Random(c.Loop, 4))
	}
}
