package lower_test

import (
	"errors"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
	"github.com/fusegraph/fusegraph/lower"
)

func TestRandomGraphsMatchTheInterpreterInTheLeastMemory(t *testing.T) {
	repeating := 0
	for seed := range *graphs / 4 {
		random, err := randgraph.New(seed, randgraph.Options{DType: graph.F64, Sizes: []int{4, 6, 8, 12}})
		if err != nil {
			t.Fatal(err)
		}
		g, err := graph.Differentiate(random.Graph)
		if err != nil {
			t.Fatal(err)
		}
		opts := plan.Options{Target: cpu.Open().Target(), Inputs: make([]plan.Param, len(g.Inputs)), Outputs: make([]plan.Param, len(g.Outputs))}
		whole := mustLower(t, g, opts)
		opts.MemoryLimit = 1
		_, err = lower.Lower(g, opts)
		unmet, ok := errors.AsType[*plan.MemoryError](err)
		if !ok {
			t.Fatalf("seed %d: want a MemoryError, got %v", seed, err)
		}
		opts.MemoryLimit = unmet.Least
		p := mustLower(t, g, opts)
		if err := random.Check(cpu.Open(), p, 1e-11); err != nil || p.PeakBytes() > unmet.Least {
			t.Fatalf("seed %d: %v, in %d bytes of %d\n%v", seed, err, p.PeakBytes(), unmet.Least, p)
		}
		if len(p.Steps) > len(whole.Steps) {
			repeating++
		}
	}
	if repeating == 0 {
		t.Error("no plan repeats a step")
	}
	t.Log(repeating, "plans repeat a step")
}
