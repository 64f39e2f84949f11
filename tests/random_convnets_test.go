package tests

import (
	"fmt"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
	"github.com/fusegraph/fusegraph/passes"
)

// The lowering tests run such networks on the CPU, and with channels last by the steps' float64 meaning.
func TestRandomConvnetsOnTheGPU(t *testing.T) {
	needGPU(t)
	device, err := cuda.Open(0)
	check(t, err)
	for name, c := range map[string]struct {
		graphs    randgraph.Options
		storage   graph.DType
		tolerance float64
	}{
		"f64": {randgraph.Options{DType: graph.F64, Sizes: []int{1, 3, 4, 16}}, 0, 1e-10},
		"f32": {randgraph.Options{DType: graph.F32, Sizes: []int{3, 8, 20, 32}, Smooth: true}, 0, 1e-4},
		"f16": {randgraph.Options{DType: graph.F32, Sizes: []int{3, 8, 24, 64}, Smooth: true}, graph.F16, 3e-2},
	} {
		for seed := range *gpuGraphs / 4 {
			t.Run(fmt.Sprint(name, " seed ", seed), func(t *testing.T) {
				t.Parallel()
				random, err := randgraph.Convnet(seed, c.graphs)
				check(t, err)
				compiled, err := engine.Compile(random.Graph, &engine.Settings{Target: device.Target(), Storage: c.storage}, passes.Signature{}, nil)
				check(t, err)
				if err := random.Check(device, compiled.Plan, c.tolerance); err != nil {
					t.Errorf("%v in\n%v", err, random.Graph)
				}
			})
		}
	}
}
