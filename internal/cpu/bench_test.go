package cpu

import (
	"fmt"
	"testing"
	"time"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// measure reports the rate of the fastest run, which other programs disturb least.
func measure(b *testing.B, w plan.Work, flops float64) {
	p := plantest.PlanOf(w)
	e, args := compiled(b, p), hostArgs(p, plantest.Random(w, 1))
	for i, param := range p.Params {
		if param.Resident {
			args[i].Memory = uploaded(b, args[i].Host)
		}
	}
	best := time.Hour
	for b.Loop() {
		start := time.Now()
		must(b, e.Run(args, random))
		best = min(best, time.Since(start))
	}
	b.ReportMetric(float64(best), "best-ns")
	b.ReportMetric(flops/float64(best), "GFLOP/s")
}

func BenchmarkGEMM(b *testing.B) {
	for _, c := range []struct {
		dtype   graph.DType
		m, n, k int
		layout  string // N for an operand that is row-major, T for one that is transposed
	}{
		{graph.F32, 1024, 1024, 1024, "NN"}, {graph.F64, 1024, 1024, 1024, "NN"},
		{graph.F32, 2048, 768, 256, "NN"}, {graph.F32, 2048, 256, 1024, "NN"}, {graph.F32, 2048, 256, 1024, "NT"},
		{graph.F32, 256, 1024, 2048, "TN"}, {graph.F32, 256, 256, 2048, "TN"}, {graph.F32, 64, 625, 1152, "NN"},
		{graph.F32, 1, 2048, 2048, "NN"}, {graph.F32, 1, 2048, 2048, "NT"}, {graph.F32, 1, 32, 32, "NN"}, {graph.F32, 1, 32, 32, "NT"},
	} {
		operand := func(layout byte, rows, cols int) plan.Matrix {
			return plantest.Storage{ColumnMajor: layout == 'T'}.Matrix(c.dtype, 1, rows, cols)
		}
		b.Run(fmt.Sprintf("%v/%dx%dx%d%s", c.dtype, c.m, c.n, c.k, c.layout), func(b *testing.B) {
			p := plantest.MatMul(operand(c.layout[0], c.m, c.k), operand(c.layout[1], c.k, c.n), plantest.Dense(c.dtype, c.m, c.n))
			measure(b, p, 2*float64(c.m)*float64(c.n*c.k))
		})
	}
}

// The weights are resident, and larger than most caches.
func BenchmarkWeights(b *testing.B) {
	const n = 4096
	for _, m := range []int{1, 8, 32, 128} {
		p := plantest.DenseMatMul(graph.F32, m, n, n)
		p.B.Buffer.Resident = true
		b.Run(fmt.Sprint(m), func(b *testing.B) { measure(b, p, 2*float64(m)*n*n) })
	}
}

func BenchmarkConvolution(b *testing.B) {
	for _, s := range [][3]int{{1, 32, 28}, {32, 64, 14}, {64, 128, 7}} {
		for i, p := range convolution(graph.F32, 64, s[0], s[1], s[2]) {
			b.Run(fmt.Sprintf("%dto%d/%s", s[0], s[1], [...]string{"wide", "tall", "filters"}[i]), func(b *testing.B) {
				measure(b, p, 2*float64(p.Batch*p.M)*float64(p.N*p.K))
			})
		}
	}
}

func BenchmarkAttention(b *testing.B) {
	for _, s := range [][2]int{{256, 64}, {1024, 1024}} {
		length, window := s[0], s[1]
		g := withOperands(plan.Attention{Batch: 2048 / length, Heads: 4, KVHeads: 4, Queries: length, Keys: length,
			Dim: 64, ValueDim: 64, Lo: 1 - window, Compute: graph.F32, Scale: 0.125}, graph.F32, plantest.BSHD)
		flops := float64(g.Batch*g.Heads*(length*window-window*(window-1)/2)) * float64(2*g.Dim)
		b.Run(fmt.Sprintf("%dof%d/forward", window, length), func(b *testing.B) { measure(b, &g.Attention, 2*flops) })
		b.Run(fmt.Sprintf("%dof%d/backward", window, length), func(b *testing.B) { measure(b, g, 5*flops) })
	}
}

// BenchmarkLoop counts an element as one operation.
func BenchmarkLoop(b *testing.B) {
	const n = 1024
	rowMajor := func() plan.View { return plantest.Dense(graph.F32, n, n) }
	columnMajor := func() plan.View { return rowMajor().Transpose() }
	softmax := func(c *plantest.Builder, layout func() plan.View) {
		x := c.Load(layout())
		e := c.Apply(graph.Exp, c.Apply(graph.Sub, x, c.Reduce(plan.RowMax, x)))
		c.Store(plan.Each, layout(), c.Apply(graph.Div, e, c.Reduce(plan.RowSum, e)))
	}
	for _, each := range []struct {
		name  string
		build func(c *plantest.Builder)
	}{
		{"add", func(c *plantest.Builder) {
			c.Store(plan.Each, rowMajor(), c.Apply(graph.Add, c.Load(rowMajor()), c.Load(rowMajor())))
		}},
		{"transpose", func(c *plantest.Builder) { c.Store(plan.Each, rowMajor(), c.Load(columnMajor())) }},
		{"column sum", func(c *plantest.Builder) {
			c.Store(plan.ColumnSum, plantest.Dense(graph.F32, 1, n), c.Load(rowMajor()))
		}},
		{"softmax of rows", func(c *plantest.Builder) { softmax(c, rowMajor) }},
		{"softmax of columns", func(c *plantest.Builder) { softmax(c, columnMajor) }},
		{"dropout", func(c *plantest.Builder) {
			keep := c.Add(plan.Instr{Kind: plan.Keep, View: plan.Dense(nil, n, n), Threshold: 6554})
			c.Store(plan.Each, rowMajor(), c.Apply(graph.Mul, c.Load(rowMajor()), keep))
		}},
	} {
		c := plantest.Loop(n, n, graph.F32)
		each.build(c)
		b.Run(each.name, func(b *testing.B) { measure(b, &c.Loop, n*n) })
	}
}
