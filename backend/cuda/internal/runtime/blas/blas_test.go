package blas

import (
	"fmt"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// spec describes a GEMM. Bits 0, 1 and 2 of transposes store A, B and the result by columns.
type spec struct {
	in, out            graph.DType
	batch, m, n, k     int
	transposes, offset int
	sharedB, tf32      bool
	padded             bool // the operands, and the result if sharedB
	adds               bool // to a buffer of its own if offset is 1, and otherwise in place
}

func (s spec) gemm() *plan.GEMM {
	matrix := func(d graph.DType, rows, cols, bit int) plan.Matrix {
		storage := plantest.Storage{ColumnMajor: s.transposes&bit != 0, Offset: s.offset}
		if s.padded && (bit != 4 || s.sharedB) {
			storage.Offset, storage.AlignBytes = 0, 8*d.Size()
		}
		return storage.Matrix(d, s.batch, rows, cols)
	}
	p := plantest.MatMul(matrix(s.in, s.m, s.k, 1), matrix(s.in, s.k, s.n, 2), plantest.Stacked(matrix(s.out, s.m, s.n, 4)))
	if p.TF32 = s.tf32; s.sharedB {
		p.B.Batch = plantest.Modes(s.batch, 0)
	}
	if e := &p.Epilogue; s.adds {
		addend := e.Stores[0].View
		if s.offset == 1 {
			addend.Buffer = plantest.Buffer(s.out, addend.Buffer.Len)
		}
		e.Instrs = append(e.Instrs, plan.Instr{Kind: plan.Load, View: addend}, plan.Instr{Kind: plan.Apply, Op: graph.Add, Args: []int{1, 0}})
		e.Stores[0].Value = 2
	}
	return p
}

func specs() []spec {
	var all []spec
	for _, s := range []spec{
		{in: graph.F32, out: graph.F32}, {in: graph.F32, out: graph.F32, tf32: true}, {in: graph.F64, out: graph.F64},
		{in: graph.BF16, out: graph.BF16}, {in: graph.BF16, out: graph.F32}, {in: graph.F16, out: graph.F16}, {in: graph.F16, out: graph.F32},
		{in: graph.BF16, out: graph.F32, adds: true}, {in: graph.F64, out: graph.F64, adds: true},
	} {
		for i, size := range [][4]int{{1, 64, 48, 32}, {3, 17, 9, 33}, {2, 1, 24, 40}, {1, 24, 1, 7}, {1, 5, 6, 1}, {1, 8, 8, 8192}} {
			for s.transposes = range 8 {
				s.batch, s.m, s.n, s.k, s.offset, s.sharedB = size[0], size[1], size[2], size[3], i%2, s.transposes%3 == 0
				all = append(all, s)
			}
		}
	}
	return append(all, splitSpecs()...)
}

// splitSpecs are odd on every side, and large enough to split.
func splitSpecs() []spec {
	var all []spec
	for _, s := range []spec{
		{in: graph.BF16, out: graph.BF16, batch: 1}, {in: graph.F16, out: graph.F32, batch: 2, adds: true},
		{in: graph.BF16, out: graph.F32, batch: 1, adds: true, offset: 1}, {in: graph.F32, out: graph.F32, batch: 1, tf32: true},
	} {
		for s.transposes = range 8 {
			s.m, s.n, s.k, s.padded, s.sharedB = 19, 13, 32771, true, s.transposes%3 == 0
			all = append(all, s)
		}
	}
	return all
}

func TestOddGEMMsHaveABodyOfWholeVectors(t *testing.T) {
	for _, s := range splitSpecs() {
		c, _ := Describe(s.gemm())
		staged, _ := c.staged()
		parts, multiplies := staged.parts(), 0
		for _, p := range parts {
			multiplies += p.d.rows * p.d.cols * p.a.depth()
		}
		body := parts[len(parts)-1]
		whole := func(l matrixLayout) bool { return l.aligned() && l.rows*l.dtype.Size()%vectorBytes == 0 }
		if multiplies != s.m*s.n*s.k || !whole(body.a) || !whole(body.b) || !whole(body.d) || !Splits(s.gemm()) || s.sharedB != (c.Scratch() == 0) {
			t.Errorf("%+v: split into %+v", s, parts)
		}
	}
}

func TestDescribeTakesEveryTranspose(t *testing.T) {
	for _, s := range specs() {
		c, ok := Describe(s.gemm())
		if !ok || c.d.rows*c.d.cols != s.m*s.n || c.d.transposed {
			t.Errorf("%+v: described as %+v, %v", s, c.Problem, ok)
		}
	}
}

func TestDescribeDeclines(t *testing.T) {
	for name, change := range map[string]func(*plan.GEMM){
		"broadcast rows":   func(p *plan.GEMM) { p.A.Rows = plantest.Modes(4, 0) },
		"overlapping rows": func(p *plan.GEMM) { p.A.Rows = plantest.Modes(4, 2) },
		"reversed columns": func(p *plan.GEMM) { p.B.Cols = plantest.Modes(4, -1) },
		"no unit stride":   func(p *plan.GEMM) { p.B.Cols = plantest.Modes(4, 2) },
		"two batch modes":  func(p *plan.GEMM) { p.A.Batch = layout.Layout{{Size: 2, Stride: 16}, {Size: 2, Stride: 32}} },
		"narrowed result":  func(p *plan.GEMM) { p.Epilogue.Stores[0].View.Buffer.DType = graph.BF16 },
		"dual":             func(p *plan.GEMM) { p.B2 = &p.B },
	} {
		p := spec{in: graph.F32, out: graph.F32, batch: 4, m: 4, n: 4, k: 4}.gemm()
		change(p)
		if _, ok := Describe(p); ok {
			t.Errorf("%s: accepted", name)
		}
	}
}

func TestGEMMs(t *testing.T) {
	kerneltest.Open(t)
	for _, s := range specs() {
		t.Run(fmt.Sprintf("%v %v", s.in, s), func(t *testing.T) {
			rig, p := kerneltest.Open(t), s.gemm()
			out := p.Epilogue.Stores[0].View
			a, b := rig.Random(p.A.Buffer, 1, 1), rig.Random(p.B.Buffer, 2, 1)
			addend := func(int) float64 { return 0 }
			if v, _, adds := p.Added(); adds {
				addend = rig.Random(v.Buffer, 3, 1).At
			}
			c, _ := Describe(p)
			scratch := rig.Address(plantest.Buffer(graph.Bool, max(c.Scratch(), 1)))
			rig.Do(func() error {
				m, err := Prepare(rig.Card, c)
				if err != nil {
					return err
				}
				return m.Queue(rig.Card.Stream, launch.Addresses{Buffer: rig.Address, Scratch: scratch})
			})
			result := rig.Read(out.Buffer)
			var got, want []float64
			for row := range s.batch * s.m {
				for col := range s.n {
					sum := addend(out.At(row, col))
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
