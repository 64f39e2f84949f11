package cpu

import (
	"bytes"
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// checkBytes wants exactly what the reference stores, on every instruction set.
func checkBytes(t *testing.T, w plan.Work, in plantest.Memory) {
	t.Helper()
	want := plantest.Memory{}
	for b, data := range in {
		copy(want.Tensor(b).Bytes, data)
	}
	must(t, plantest.Run(w, want, random))
	for _, isa := range simd.Supported() {
		for b, got := range execute(t, isa, 3, plantest.PlanOf(w), in) {
			if !bytes.Equal(got, want[b]) {
				t.Fatalf("%s: b%d (%v) differs from the reference in\n%v", isa.Name, b.ID, b.DType, w)
			}
		}
	}
}

// Every bf16 value, and its neighbours in the compute type, covers each code and each tie.
func TestEightBitCastsAreExact(t *testing.T) {
	const rows, cols = 3 << 8, 1 << 8
	for _, compute := range []graph.DType{graph.F32, graph.F64} {
		c, x := plantest.Loop(rows, cols, compute), plantest.Dense(compute, rows, cols)
		loaded := c.Load(x)
		for _, to := range []graph.DType{graph.E4M3, graph.E5M2, graph.E8M0} {
			c.Store(plan.Each, plantest.Dense(to, rows, cols), loaded)
			c.Store(plan.Each, plantest.Dense(graph.F16, rows, cols), c.Apply(to.Rounding(), loaded))
			c.Store(plan.Each, plantest.Dense(to, cols, rows).Transpose(), c.Apply(to.Rounding(), loaded))
			c.Store(plan.Each, plantest.Dense(graph.BF16, rows, cols), c.Load(plantest.Dense(to, rows, cols)))
		}
		in := plantest.Random(&c.Loop, 1)
		for i := range rows * cols {
			v := float64(math.Float32frombits(uint32(i/3<<16 + i%3 - 1)))
			in.Tensor(x.Buffer).Set(i, v*(1+float64(i%5-2)*0x1p-30))
		}
		checkBytes(t, &c.Loop, in)
	}
}

func TestAbsMaxKeepsNaNAndInfinity(t *testing.T) {
	for _, special := range []float64{math.NaN(), math.Inf(-1), -3} {
		for _, size := range [][2]int{{1, 1}, {700, 1}, {40, 37}, {2, 9000}} {
			c, x := plantest.Loop(size[0], size[1], graph.F32), plantest.Dense(graph.F32, size[0], size[1])
			c.Store(plan.AbsMax, plantest.Dense(graph.F32, 1, 1), c.Load(x))
			in := plantest.Random(&c.Loop, 3)
			in.Tensor(x.Buffer).Set(x.Buffer.Len*2/3, special)
			check(t, &c.Loop, graph.F32, in)
		}
	}
}

func TestFP8GEMMs(t *testing.T) {
	eachCase(t, 60, func(t *testing.T, d dice) {
		size := func() int { return pick(d, 1, 1+d.IntN(8), 1+d.IntN(70)) }
		p := &plan.GEMM{Batch: pick(d, 1, 1, 3), M: size(), N: size(), K: plan.Block * pick(d, 1, 3, 11, 70), Promote: pick(d, 0, 128)}
		right, blocks := pick(d, graph.E4M3, graph.E5M2), d.oneIn(2)
		operand := func(dtype graph.DType, rows, cols, down, across int) plan.Matrix {
			codes := d.matrix(dtype, p.Batch, rows, cols)
			if blocks {
				codes.Scales = new(d.matrix(graph.E8M0, p.Batch, rows/down, cols/across))
			}
			return codes
		}
		p.A = operand(pick(d, graph.E4M3, graph.E5M2), p.M, p.K, 1, plan.Block)
		p.B = operand(right, p.K, p.N, plan.Block, 1)
		c := plantest.Loop(p.Batch*p.M, p.N, graph.F32)
		value := c.Accumulator()
		if d.oneIn(3) {
			p.B2 = new(operand(right, p.K, p.N, plan.Block, 1))
			value = c.Apply(graph.Add, value, c.Accumulator2())
		}
		c.Store(plan.Each, d.view(pick(d, graph.F32, graph.F32, graph.E4M3), false, c.Rows, c.Cols), value)
		if d.oneIn(2) {
			c.Store(plan.AbsMax, plantest.Dense(graph.F32, 1, 1), c.Apply(graph.Neg, value))
		}
		p.Epilogue = c.Loop
		in := plantest.Random(p, d.Uint64())
		for _, m := range []*plan.Matrix{&p.A, &p.B, p.B2} {
			if m != nil { // of one sign, so that no sum cancels
				in.Fill(m.Buffer, d.Uint64(), 0, 1)
			}
		}
		check(t, p, graph.F32, in)
	})
}

func (d dice) fp8Attention(q graph.DType) *plan.Attention {
	a := d.attention()
	a.Compute, a.ScaleAt, a.Bias, a.Score = graph.F32, plan.View{}, plan.Heads{}, nil
	order := d.headLayout()
	a = withOperands(a, graph.E4M3, order).Attention
	a.Q.Buffer.DType, a.Out.Buffer.DType = q, graph.F32
	descale := func(count, rows int) plan.Heads {
		each := order.Tensor(pick(d, graph.F32, graph.E8M0), a.Batch, count, rows, 1)
		return pick(d, each, plan.Heads{Buffer: each.Buffer}, plan.Heads{})
	}
	if a.DescaleK, a.DescaleV = descale(a.KVHeads, a.Keys), descale(a.KVHeads, a.Keys); q == graph.E4M3 {
		a.DescaleQ = descale(a.Heads, a.Queries)
	}
	return &a
}

func TestAttentionOverAnFP8Cache(t *testing.T) {
	eachCase(t, 40, func(t *testing.T, d dice) {
		a := d.fp8Attention(graph.F32)
		check(t, a, graph.F32, plantest.Random(a, d.Uint64()))
	})
}

// Rounding moves a weight by 2^-4 of itself at most, and no row sum. With positive values that bounds the result's error.
func TestFP8AttentionRoundsItsWeights(t *testing.T) {
	worst := 0.0
	eachCase(t, 40, func(t *testing.T, d dice) {
		a := d.fp8Attention(graph.E4M3)
		in := plantest.Random(a, d.Uint64())
		in.Fill(a.V.Buffer, 1, 0, 1)
		want, err := plantest.Eval(a, in, random, plantest.All)
		must(t, err)
		got := execute(t, pick(d, simd.Supported()...), 2, plantest.PlanOf(a), in)
		out, lse := want.BufferError(a.Out.Buffer, got[a.Out.Buffer]), want.BufferError(a.LSE, got[a.LSE])
		if worst = max(worst, out); out > 0x1p-4 || lse > tolerances[graph.F32] {
			t.Errorf("the result is off by %g and the LSE by %g in\n%v", out, lse, a)
		}
	})
	if worst < 1e-3 {
		t.Errorf("the largest error is %g, so no weight was rounded", worst)
	}
}
