package lower_test

import (
	"errors"
	"flag"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
	"github.com/fusegraph/fusegraph/lower"
)

var graphs = flag.Uint64("graphs", 400, "random graphs for each precision")

// wary is a target that takes only plain GEMMs.
type wary struct{ plan.Target }

func (wary) CanFuse(plan.Work) error { return errors.New("it takes only plain GEMMs") }

func mustLower(t *testing.T, g *graph.Graph, opts plan.Options) *plan.Plan {
	t.Helper()
	g, err := graph.Differentiate(g)
	if err != nil {
		t.Fatal(err)
	}
	if opts.Target == nil {
		opts.Target = cpu.Open().Target()
	}
	if opts.Inputs == nil {
		opts.Inputs, opts.Outputs = make([]plan.Param, len(g.Inputs)), make([]plan.Param, len(g.Outputs))
	}
	p, err := lower.Lower(g, opts)
	if err != nil {
		t.Fatalf("%v in\n%v", err, g)
	}
	return p
}

func TestRandomGraphsMatchTheInterpreter(t *testing.T) {
	sizes := []int{1, 2, 3, 4, 6, 8}
	for name, c := range map[string]struct {
		graphs    randgraph.Options
		plans     plan.Options
		tolerance float64
	}{
		"f64":         {randgraph.Options{DType: graph.F64, Sizes: sizes}, plan.Options{}, 1e-11},
		"plain GEMMs": {randgraph.Options{DType: graph.F64, Sizes: sizes}, plan.Options{Target: wary{cpu.Open().Target()}}, 1e-11},
		"f32":         {randgraph.Options{DType: graph.F32, Sizes: sizes, Smooth: true}, plan.Options{}, 1e-4},
		"f16":         {randgraph.Options{DType: graph.F32, Sizes: sizes, Smooth: true}, plan.Options{Storage: graph.F16}, 3e-2},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range *graphs {
				random, err := randgraph.New(seed, c.graphs)
				if err != nil {
					t.Fatal(err)
				}
				p := mustLower(t, random.Graph, c.plans)
				if err := random.Check(cpu.Open(), p, c.tolerance); err != nil {
					t.Fatalf("seed %d: %v\n%v\n%v", seed, err, random.Graph, p)
				}
			}
		})
	}
}
