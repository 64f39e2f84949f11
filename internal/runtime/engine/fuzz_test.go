package engine

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/tools/txtar"

	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
	"github.com/fusegraph/fusegraph/passes"
)

// Text can hold graphs that the importer never makes. Each that parses must
// compile and run, or be refused with an error.
func FuzzWrittenGraphs(f *testing.F) {
	for seed := range uint64(20) {
		c, err := randgraph.New(seed, randgraph.Options{DType: graph.F32, Sizes: []int{1, 2, 3}})
		if err != nil {
			f.Fatal(err)
		}
		f.Add(c.Graph.String())
	}
	archive, err := txtar.ParseFile("../../../graph/testdata/version1.txtar")
	if err != nil {
		f.Fatal(err)
	}
	for _, file := range archive.Files {
		f.Add(string(file.Data))
	}
	hopper, err := cuda.Target("sm_90a")
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, text string) {
		g, err := graph.Parse(text)
		large := func(v *graph.Value) bool { return v.Len() > 1<<12 }
		if err != nil || slices.ContainsFunc(g.Inputs, large) || slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return slices.ContainsFunc(n.Out, large) }) {
			t.Skip()
		}
		compile := func(s *Settings) *Compiled {
			c, err := Compile(g, s, passes.Signature{}, nil)
			if err != nil && strings.Contains(err.Error(), "a fault in the compiler") {
				t.Fatal(err)
			} else if err != nil {
				t.Skip(err)
			}
			return c
		}
		if _, err := hopper.(gpu.Target).Kernels(compile(&Settings{Target: hopper, Storage: graph.BF16}).Plan); err != nil {
			t.Fatal(err)
		}
		device := cpu.Open()
		c := compile(&Settings{Device: device, Target: device.Target()})
		// A run may fail, as at an index that is out of range.
		_ = c.Run(func(role Role, _ *plan.Buffer) ([]byte, target.Memory, error) {
			values := map[bool][]*graph.Value{false: g.Inputs, true: g.Outputs}[role.Output]
			return graph.NewTensor(values[role.Index].Type, []float64{1}).Bytes, nil, nil
		}, philox.State{})
		if err := c.Close(); err != nil {
			t.Fatal(err)
		}
	})
}
