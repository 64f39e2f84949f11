package cuda

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestUnknownTarget(t *testing.T) {
	if _, err := Target("sm_75"); err == nil || !strings.Contains(err.Error(), "sm_80") {
		t.Errorf("got %v, want an error that lists the targets", err)
	}
}

func TestProductsGoToTheFastestFamily(t *testing.T) {
	var d draft
	windows := d.product(graph.F32, 4096, 512, 1024, graph.Tanh)
	windows.A.Cols = layout.Layout{{Size: 32, Stride: 64}, {Size: 32, Stride: 1}}
	for _, c := range []struct {
		name, arch string
		product    *plan.GEMM
		fuses      bool
	}{
		{"large float32", "sm_90a", d.product(graph.F32, 4096, 4096, 4096, graph.Tanh), false},
		{"tiny float32", "sm_90a", d.product(graph.F32, 8, 32, 128, graph.Tanh), true},
		{"convolution", "sm_90a", windows, true},
		{"bf16 on Hopper", "sm_90a", d.product(graph.BF16, 8192, 2048, 1024, graph.Tanh), true},
		{"bf16 on Ampere", "sm_80", d.product(graph.BF16, 8192, 2048, 1024, graph.Tanh), false},
	} {
		target, err := Target(c.arch)
		must(t, err)
		if got := target.Fuses(c.product); got != c.fuses {
			t.Errorf("%s: Fuses is %v, want %v", c.name, got, c.fuses)
		}
	}
	if m, err := (planner{kerneltest.H100}).choose(d.product(graph.F32, 512, 512, 512), "plain"); err != nil || m.call == nil {
		t.Errorf("a plain float32 product does not go to the library: %+v, %v", m, err)
	}
}

func TestLayersThatDifferInOrdinalsShareAKernel(t *testing.T) {
	var d draft
	sources := map[string]bool{}
	for ordinal := range 3 {
		d.pointwise(d.buffer(plan.Output, graph.F32, 512), plan.Instr{Kind: plan.Keep, Ordinal: ordinal, View: plan.Dense(nil, 1, 512)})
		m, err := (planner{kerneltest.H100}).choose(d.Steps[ordinal].Work, "dropout")
		must(t, err)
		if sources[m.recipe.Launches[0].Source] = true; m.ordinal != ordinal || len(sources) != 1 {
			t.Errorf("ordinal %d: got the base %d, and %d kernels", ordinal, m.ordinal, len(sources))
		}
	}
}

func TestAdvanceCompiles(t *testing.T) {
	kerneltest.Compile(t, kerneltest.H100, advance(1))
	kerneltest.Compile(t, kerneltest.A100, advance(1))
}
