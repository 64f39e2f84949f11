package roofline

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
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

func TestCostCountsWhatIsTouched(t *testing.T) {
	for text, want := range map[string]Cost{
		gemm: {4 * (15 + 35 + 21), 2 * 3 * 5 * 7, Arithmetic{Operands: graph.F32}},
		"x = input() type=f64[4,6]\nreturn reduce_sum(x axes=(1))": {Bytes: 8 * (24 + 4)},
	} {
		if got := CostOf(planOf(t, text).Steps[0]); got != want {
			t.Errorf("%s\ncosts %+v, want %+v", text, got, want)
		}
	}
	buffer := func(n int) *plan.Buffer { return &plan.Buffer{DType: graph.BF16, Len: n} }
	heads := func() plan.Heads { return plan.Heads{Buffer: buffer(1000), Stride: [4]int{1, 1, 1, 1}} }
	// In each of two heads the queries see 1, 2, 2 and 2 keys, and none sees the last 6.
	forward := plan.Attention{Batch: 1, Heads: 2, KVHeads: 1, Queries: 4, Keys: 10, Dim: 8, ValueDim: 8, Lo: -1, Q: heads(), K: heads(), V: heads(), Out: heads()}
	backward := plan.AttentionGrad{Attention: forward, DOut: heads(), DQ: heads(), DK: heads(), DV: heads()}
	ragged := forward
	ragged.Sequences = &plan.Sequences{}
	half := Arithmetic{Operands: graph.BF16}
	for work, want := range map[plan.Work]Cost{
		&forward:  {2 * (2*64 + 2*32), 2 * 14 * 2 * 8, half},
		&backward: {2 * (4*64 + 2*32 + 2*80), 2 * 14 * 5 * 8, half},
		&ragged:   {},
		&plan.Gather{Indexed: plan.Indexed{Table: buffer(1000), Selection: buffer(10), Indices: &plan.Buffer{DType: graph.I64, Len: 2}}}: {Bytes: 2*20 + 16},
	} {
		if got := CostOf(&plan.Step{Work: work}); got != want {
			t.Errorf("%T costs %+v, want %+v", work, got, want)
		}
	}
}

func TestTheSlowerResourceSetsTheLeastTime(t *testing.T) {
	single := Arithmetic{Operands: graph.F32}
	c := Ceilings{Memory: 10, GEMM: map[Arithmetic]float64{single: 100}}
	if seconds, memory := c.Least(Cost{20, 100, single}); seconds != 2 || !memory {
		t.Errorf("got %v s, memory %v", seconds, memory)
	}
	if seconds, memory := c.Least(Cost{20, 300, single}); seconds != 3 || memory {
		t.Errorf("got %v s, memory %v", seconds, memory)
	}
}

func TestMeasureProbesThePlansArithmetic(t *testing.T) {
	c, err := measure(cpu.Open(), planOf(t, gemm), 64)
	if err != nil {
		t.Fatal(err)
	}
	if !(c.Memory > 0) || len(c.GEMM) != 1 || !(c.GEMM[Arithmetic{Operands: graph.F32}] > 0) {
		t.Errorf("got %+v", c)
	}
	for _, want := range []Arithmetic{{graph.BF16, false}, {graph.F16, false}, {graph.F32, true}, {graph.F64, false}, {graph.E4M3, false}} {
		compiled, err := probe{cpu.Open(), want, 64}.compile()
		if err != nil {
			t.Fatal(err)
		}
		if got := CostOf(compiled.Plan.Steps[probed(compiled.Plan)]); len(compiled.Plan.Steps) != 1 && !want.Operands.IsFP8() || got.Arithmetic != want {
			t.Errorf("the probe for %v is:\n%v", want, compiled.Plan)
		}
	}
}
