package blas

import (
	"fmt"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// spec describes a product. Bits 0, 1 and 2 of flips store A, B and the result by columns.
type spec struct {
	in, out        graph.DType
	batch, m, n, k int
	flips, offset  int
	sharedB, tf32  bool
}

func dims(size, stride int) layout.Layout {
	return layout.Layout{{Size: size, Stride: stride}}.Coalesce()
}

func (s spec) matrix(dtype graph.DType, rows, cols, flip int) plan.Matrix {
	b := &plan.Buffer{DType: dtype, Len: s.offset + s.batch*rows*cols}
	m := plan.Matrix{View: plan.Dense(b, rows, cols), Batch: dims(s.batch, rows*cols)}
	if m.Offset = s.offset; s.flips&flip != 0 {
		m.Rows, m.Cols = dims(rows, 1), dims(cols, rows)
	}
	return m
}

func (s spec) product() *plan.GEMM {
	p := &plan.GEMM{Batch: s.batch, M: s.m, N: s.n, K: s.k, A: s.matrix(s.in, s.m, s.k, 1), B: s.matrix(s.in, s.k, s.n, 2), TF32: s.tf32}
	if s.sharedB {
		p.B.Batch = dims(s.batch, 0)
	}
	out := s.matrix(s.out, s.m, s.n, 4)
	out.Rows = append(out.Batch, out.Rows...).Coalesce()
	p.Epilogue = plan.Loop{
		Rows: s.batch * s.m, Cols: s.n, Compute: graph.F32,
		Instrs: []plan.Instr{{Kind: plan.Accumulator}}, Stores: []plan.Store{{View: out.View}},
	}
	if s.in == graph.F64 {
		p.Epilogue.Compute = graph.F64
	}
	return p
}

func specs() []spec {
	var all []spec
	for _, s := range []spec{
		{in: graph.F32, out: graph.F32}, {in: graph.F32, out: graph.F32, tf32: true}, {in: graph.F64, out: graph.F64},
		{in: graph.BF16, out: graph.BF16}, {in: graph.BF16, out: graph.F32}, {in: graph.F16, out: graph.F16}, {in: graph.F16, out: graph.F32},
	} {
		for i, size := range [][4]int{{1, 64, 48, 32}, {3, 17, 9, 33}, {2, 1, 24, 40}, {1, 24, 1, 7}, {1, 5, 6, 1}, {1, 8, 8, 8192}} {
			for s.flips = range 8 {
				s.batch, s.m, s.n, s.k, s.offset, s.sharedB = size[0], size[1], size[2], size[3], i%2, s.flips%3 == 0
				all = append(all, s)
			}
		}
	}
	return all
}

func TestDescribeTakesEveryTranspose(t *testing.T) {
	for _, s := range specs() {
		c, ok := Describe(s.product())
		if !ok || c.d.rows*c.d.cols != s.m*s.n || c.d.transposed {
			t.Errorf("%+v: described as %+v, %v", s, c.Problem, ok)
		}
	}
}

func TestDescribeDeclines(t *testing.T) {
	for name, change := range map[string]func(*plan.GEMM){
		"broadcast rows":   func(p *plan.GEMM) { p.A.Rows = dims(4, 0) },
		"overlapping rows": func(p *plan.GEMM) { p.A.Rows = dims(4, 2) },
		"reversed columns": func(p *plan.GEMM) { p.B.Cols = dims(4, -1) },
		"no unit stride":   func(p *plan.GEMM) { p.B.Cols = dims(4, 2) },
		"two batch digits": func(p *plan.GEMM) { p.A.Batch = layout.Layout{{Size: 2, Stride: 16}, {Size: 2, Stride: 32}} },
		"narrowed result":  func(p *plan.GEMM) { p.Epilogue.Stores[0].View.Buffer.DType = graph.BF16 },
		"dual":             func(p *plan.GEMM) { p.B2 = &p.B },
	} {
		p := spec{in: graph.F32, out: graph.F32, batch: 4, m: 4, n: 4, k: 4}.product()
		change(p)
		if _, ok := Describe(p); ok {
			t.Errorf("%s: accepted", name)
		}
	}
}

func TestProducts(t *testing.T) {
	kerneltest.Open(t)
	for _, s := range specs() {
		t.Run(fmt.Sprintf("%v %v", s.in, s), func(t *testing.T) {
			rig, p := kerneltest.Open(t), s.product()
			out := p.Epilogue.Stores[0].View
			a, b := rig.Random(p.A.Buffer, 1, 1), rig.Random(p.B.Buffer, 2, 1)
			c, _ := Describe(p)
			rig.Do(func() error {
				m, err := Prepare(rig.Card, c)
				if err != nil {
					return err
				}
				return m.Queue(rig.Card.Stream, launch.Addresses{Buffer: rig.Address})
			})
			result := rig.Read(out.Buffer)
			var got, want []float64
			for row := range s.batch * s.m {
				for col := range s.n {
					sum := 0.0
					for k := range s.k {
						sum += a.At(p.A.Batch.At(row/s.m)+p.A.At(row%s.m, k)) * b.At(p.B.Batch.At(row/s.m)+p.B.At(k, col))
					}
					got, want = append(got, result.At(out.At(row, col))), append(want, sum)
				}
			}
			limit := map[graph.DType]float64{graph.F64: 1e-14, graph.F32: 1e-5, graph.F16: 5e-4, graph.BF16: 4e-3}[s.out]
			if s.tf32 {
				limit = 2e-3
			} else if s.in.Size() == 2 { // tensor cores truncate the running sum, once for every 8 terms or more
				limit = max(limit, float64(s.k/8)*0x1p-24)
			}
			if e := kerneltest.RelativeError(got, want); e > limit {
				t.Errorf("relative error %g, want at most %g", e, limit)
			}
			rig.CheckGuards()
		})
	}
}
