package precision_test

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
	"github.com/fusegraph/fusegraph/passes"
)

var graphs = flag.Uint64("graphs", 150, "random graphs for each recipe")

// With float32 between the casts, a plan must give what the interpreter makes of the assigned graph.
func TestRandomGraphsMatchTheInterpreter(t *testing.T) {
	for blocks, sizes := range map[bool][]int{false: {1, 2, 3, 4, 6, 8}, true: {1, 2, 32}} {
		casts := 0
		for seed := range *graphs {
			c, err := randgraph.New(seed, randgraph.Options{DType: graph.F32, Sizes: sizes, Smooth: true})
			if err != nil {
				t.Fatal(err)
			}
			n, err := compare(c, blocks, seed%2 == 0)
			if casts += n; err != nil {
				t.Errorf("blocks %v, seed %d: %v", blocks, seed, err)
			}
		}
		if casts < int(*graphs)/4 {
			t.Errorf("blocks %v: only %d casts", blocks, casts)
		}
	}
}

// hangsOnATie reports whether the interpreter itself leaves its value x for an element once the inputs move by about
// float32's rounding. Multiples of E4M3 codes can lie exactly between two E5M2 ones, and either is then right.
func hangsOnATie(g *graph.Graph, inputs [][]float64, random philox.State, output, element int, x, within float64) bool {
	const tries = 20
	nudges := rand.New(rand.NewPCG(1, 2))
	for range tries {
		nudged := lists.Map(inputs, func(in []float64) []float64 {
			return lists.Map(in, func(v float64) float64 { return v * (1 + 0x1p-22*nudges.Float64()) })
		})
		if got, err := graph.Eval(g, nudged, random.Seed, random.Run); err == nil && math.Abs(got[output][element]-x) > within {
			return true
		}
	}
	return false
}

// compare runs a case twice, and returns the number of its casts.
func compare(c randgraph.Case, blocks, invariant bool) (casts int, err error) {
	device, random := cpu.Open(), philox.State{Seed: 5}
	tensor := func(i int) graph.Tensor { return graph.NewTensor(c.Graph.Inputs[i].Type, c.Inputs[i]) }
	compiled, err := engine.Compile(c.Graph,
		&engine.Settings{Device: device, Target: device.Target(), FP8: &passes.FP8{Blocks: blocks, Force: true}},
		passes.Signature{Inputs: slices.Repeat([]plan.Param{{Resident: invariant, Invariant: invariant}}, len(c.Inputs))},
		func(i int) (graph.Tensor, bool) { return tensor(i), true })
	if err != nil || compiled.Counts[graph.Quantize] == 0 {
		return 0, err
	}
	defer func() { err = errors.Join(err, compiled.Close()) }()
	got := make([]graph.Tensor, len(c.Graph.Outputs))
	for run := range 2 {
		want, err := graph.Eval(compiled.Graph, c.Inputs, random.Seed, random.Run)
		if err == nil {
			err = compiled.Run(func(r engine.Role, b *plan.Buffer) (host []byte, memory target.Memory, err error) {
				switch {
				case r.Output:
					got[r.Index] = graph.NewTensor(c.Graph.Outputs[r.Index].Type, nil)
					return got[r.Index].Bytes, nil, nil
				case !b.Resident:
					return tensor(r.Index).Bytes, nil, nil
				}
				memory, err = device.Alloc(b.Bytes())
				return host, memory, errors.Join(err, memory.Upload(tensor(r.Index).Bytes))
			}, random)
		}
		if err != nil {
			return 0, err
		}
		for k, out := range got {
			largest := max(1, slices.Max(want[k]), -slices.Min(want[k]))
			for i, x := range want[k] {
				if !(math.Abs(x-out.At(i)) <= 1e-3*largest) && !hangsOnATie(compiled.Graph, c.Inputs, random, k, i, x, 1e-3*largest) {
					return 0, fmt.Errorf("run %d, output %d, element %d: got %v, want %v\n%v\n%v", run, k, i, out.At(i), x, compiled.Graph, compiled.Plan)
				}
			}
		}
	}
	return compiled.Counts[graph.Quantize], nil
}
