package main

import (
	"fmt"
	"reflect"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// model is a cost model: its field of arch.Arch, and steps whose times depend on it.
type model struct {
	name    string
	samples []sample
}

type sample struct {
	name string
	work plan.Work
}

func models() []model { return []model{{"GEMM", gemms()}, {"Attention", attentions()}} }

// constants gives the addresses of the model's constants in gpu, but for thresholds, which are tagged fit:"-".
func (m model) constants(gpu *arch.Arch) (names []string, values []*float64) {
	for field, value := range reflect.ValueOf(gpu).Elem().FieldByName(m.name).Fields() {
		if x, ok := reflect.TypeAssert[*float64](value.Addr()); ok && field.Tag.Get("fit") != "-" {
			names, values = append(names, field.Name), append(values, x)
		}
	}
	return names, values
}

// gemms run from those that the launch bounds, through those that memory does, to those that the tensor cores do.
func gemms() (all []sample) {
	for _, size := range [][3]int{{256, 256, 256}, {16, 6144, 4096}, {1024, 1280, 1024}, {512, 512, 8192}, {16384, 1024, 128}, {6144, 3072, 2048}} {
		m, n, k := size[0], size[1], size[2]
		add := func(kind string, p *plan.GEMM) {
			all = append(all, sample{fmt.Sprintf("gemm %dx%dx%d %s", m, n, k, kind), p})
		}
		add("bf16", plantest.DenseMatMul(graph.BF16, m, n, k))
		add("bf16 residual", withResidual(plantest.DenseMatMul(graph.BF16, m, n, k), graph.BF16))
		if min(m, n) >= 512 { // smaller ones stay on FMAs
			add("f32", plantest.DenseMatMul(graph.F32, m, n, k))
		}
		tf32 := withResidual(plantest.DenseMatMul(graph.F32, m, n, k), graph.F32)
		tf32.TF32 = true
		add("tf32 residual", tf32)
		kMajor := plan.Matrix{View: plantest.Dense(graph.E4M3, n, k).Transpose()}
		fp8 := plantest.MatMul(plan.Matrix{View: plantest.Dense(graph.E4M3, m, k)}, kMajor, plantest.Dense(graph.BF16, m, n))
		fp8.Promote = plan.DefaultPromote
		add("fp8", fp8)
	}
	return all
}

// withResidual gives p an epilogue of a bias, GELU, dropout and a residual.
func withResidual(p *plan.GEMM, d graph.DType) *plan.GEMM {
	e := plantest.Loop(p.M, p.N, d)
	y := e.Dropout(e.GELU(e.Apply(graph.Add, e.Accumulator(), e.Load(e.RowVector(d)))))
	p.Epilogue = *e.Store(plan.Each, e.Matrix(d), e.Apply(graph.Add, y, e.Load(e.Matrix(d))))
	return p
}

// attentions are long enough to hide the launch, which their cost model leaves out.
func attentions() (all []sample) {
	for _, dim := range []int{64, 128, 256} {
		for _, window := range []int{200, plantest.Open} {
			a := plantest.Attention{Batch: 4, Heads: 16, KVHeads: 4, Queries: 3072, Dim: dim, Left: window, LSE: true}
			add := func(kind string, w plan.Work) {
				all = append(all, sample{fmt.Sprintf("attention size %d window %d %s", dim, min(window, a.Queries), kind), w})
			}
			add("forward", a.Step(graph.BF16))
			add("backward", a.Grad(graph.BF16))
			a.LSE = false
			add("fp8", a.FP8(graph.BF16, plan.DefaultPromote))
			a.Dropout = 0.1
			add("dropout", a.Step(graph.BF16))
			a.Dropout, a.Bias = 0, plantest.SharedBias
			add("bias", a.Step(graph.BF16))
		}
	}
	return all
}
