package lower_test

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
)

// chaining is the CPU, but for taking every chain. It selects no kernels.
type chaining struct{ plan.Target }

func (chaining) Traits() plan.Traits       { return plan.Traits{Chains: true} }
func (chaining) Select([]*plan.Step) error { return nil }

func (c chaining) CanFuse(w plan.Work) error {
	if _, isChain := w.(*plan.Chain); isChain {
		return nil
	}
	return c.Target.CanFuse(w)
}

// unchain gives each part of p's chains a step, so that the CPU can run it. It returns the number of chains.
func unchain(t *testing.T, p *plan.Plan) (chains int) {
	t.Helper()
	var steps []*plan.Step
	for _, s := range p.Steps {
		chain, isChain := s.Work.(*plan.Chain)
		if !isChain {
			steps = append(steps, s)
			continue
		}
		chains++
		for _, part := range chain.Parts() {
			steps = append(steps, &plan.Step{Name: s.Name, Work: part})
		}
	}
	p.Steps = steps
	if err := cpu.Open().Target().Select(steps); err != nil {
		t.Fatal(err)
	}
	return chains
}

func TestChainsKeepTheMeaningOfRandomGraphs(t *testing.T) {
	chains := 0
	for seed := range *graphs {
		random, err := randgraph.New(seed, randgraph.Options{DType: graph.F64, Sizes: []int{1, 2, 3, 4, 6, 8}})
		if err != nil {
			t.Fatal(err)
		}
		p := mustLower(t, random.Graph, plan.Options{Target: chaining{cpu.Open().Target()}})
		chains += unchain(t, p)
		if err := random.Check(cpu.Open(), p, 1e-11); err != nil {
			t.Fatalf("seed %d: %v\n%v\n%v", seed, err, random.Graph, p)
		}
	}
	if chains == 0 {
		t.Error("no graph has a chain")
	}
}

func TestWhatJoinsAChain(t *testing.T) {
	const write = "overwrite(input(type=f32[40,32]), k, input(type=i64[16]) axes=(0))"
	for name, c := range map[string]struct {
		text           string
		steps, private int
	}{
		"a norm and a cache write":       {"k = matmul(y, w)\nreturn " + write, 1, 2},
		"results that others read":       {"k = matmul(y, w)\nreturn " + write + ", k, y", 1, 0},
		"an epilogue that reads its A":   {"k = add(matmul(y, w), y)\nreturn " + write, 2, 1},
		"two GEMMs of one prologue":      {"k = matmul(y, matmul(transpose(y axes=(1,0)), x))\nreturn " + write, 2, 1},
		"indices that follow the result": {"k = matmul(y, w)\nreturn overwrite(input(type=f32[40,32]), k, convert(reshape(reduce_sum(k axes=(1)) type=f32[16]) type=i64[16]) axes=(0))", 3, 1},
	} {
		t.Run(name, func(t *testing.T) {
			g := mustParse(t, operands+norm+c.text)
			p := mustLower(t, g, plan.Options{Target: chaining{cpu.Open().Target()}, InPlace: map[int]int{0: 5}})
			private := 0
			for _, s := range p.Steps {
				if chain, isChain := s.Work.(*plan.Chain); isChain {
					private += len(chain.Private)
				}
			}
			if len(p.Steps) != c.steps || private != c.private {
				t.Errorf("want %d steps and %d private buffers, got %d in\n%v", c.steps, c.private, private, p)
			}
		})
	}
}
