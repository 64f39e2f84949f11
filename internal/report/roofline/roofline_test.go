package roofline

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/plan/cost"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/passes"
)

func planOf(t *testing.T, text string) *plan.Plan {
	t.Helper()
	g, err := graph.Parse("fusegraph 1\n" + text)
	if err != nil {
		t.Fatal(err)
	}
	c, err := engine.Compile(g, &engine.Settings{Target: cpu.Open().Target()}, passes.Signature{}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return c.Plan
}

const gemm = "a = input() type=f32[3,5]\nb = input() type=f32[5,7]\nreturn exp(matmul(a, b))"

func TestCostOfPlannedSteps(t *testing.T) {
	for text, want := range map[string]cost.Cost{
		gemm: {Bytes: 4 * (15 + 35 + 21), Operations: 2 * 3 * 5 * 7, Arithmetic: cost.Arithmetic{Operands: graph.F32}},
		"x = input() type=f64[4,6]\nreturn reduce_sum(x axes=(1))": {Bytes: 8 * (24 + 4)},
	} {
		if got := cost.Of(planOf(t, text).Steps[0]); got != want {
			t.Errorf("%s\ncosts %+v, want %+v", text, got, want)
		}
	}
}

func TestTheSlowerResourceSetsTheLeastTime(t *testing.T) {
	single := cost.Arithmetic{Operands: graph.F32}
	c := Ceilings{Memory: 10, GEMM: map[cost.Arithmetic]float64{single: 100}}
	if seconds, memory := c.Least(cost.Cost{Bytes: 20, Operations: 100, Arithmetic: single}); seconds != 2 || !memory {
		t.Errorf("got %v s, memory %v", seconds, memory)
	}
	if seconds, memory := c.Least(cost.Cost{Bytes: 20, Operations: 300, Arithmetic: single}); seconds != 3 || memory {
		t.Errorf("got %v s, memory %v", seconds, memory)
	}
}

func TestMeasureProbesThePlansArithmetic(t *testing.T) {
	c, err := measure(cpu.Open(), planOf(t, gemm), 64)
	if err != nil {
		t.Fatal(err)
	}
	if !(c.Memory > 0) || len(c.GEMM) != 1 || !(c.GEMM[cost.Arithmetic{Operands: graph.F32}] > 0) {
		t.Errorf("got %+v", c)
	}
	for _, want := range []cost.Arithmetic{
		{Operands: graph.BF16}, {Operands: graph.F16}, {Operands: graph.F32, TF32: true}, {Operands: graph.F64}, {Operands: graph.E4M3},
	} {
		compiled, err := probe{cpu.Open(), want, 64}.compile()
		if err != nil {
			t.Fatal(err)
		}
		if got := cost.Of(compiled.Plan.Steps[probed(compiled.Plan)]); len(compiled.Plan.Steps) != 1 && !want.Operands.IsFP8() || got.Arithmetic != want {
			t.Errorf("the probe for %v is:\n%v", want, compiled.Plan)
		}
	}
}
