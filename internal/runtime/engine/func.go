package engine

import (
	"log/slog"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
)

// Func runs a graph on tensors in host memory. It serves one goroutine at a time.
type Func struct {
	graph    *graph.Graph
	settings *Settings
	plans    Cache[struct{}, *Compiled]
}

// NewFunc returns a Func that compiles g when it is first called.
func NewFunc(g *graph.Graph, s *Settings) *Func { return &Func{graph: g, settings: s} }

// Call takes a tensor for each of the graph's inputs, and returns new ones for its outputs.
func (f *Func) Call(in []graph.Tensor, random philox.State) ([]graph.Tensor, error) {
	c, err := f.plans.Get(struct{}{}, func(c *Compiled) bool {
		return !slices.ContainsFunc(c.Guards, func(g passes.Guard) bool { return !g.Holds(in[g.Input]) })
	}, func() (*Compiled, error) {
		if len(f.plans.entries) > 0 {
			slog.Debug("fusegraph: compiling again", "cause", "an operand of a fused node has a value that no plan was made for")
		}
		return Obtain(f.graph, f.settings, passes.Signature{}, func(i int) (graph.Tensor, bool) { return in[i], true })
	})
	if err != nil {
		return nil, err
	}
	out := make([]graph.Tensor, len(f.graph.Outputs))
	for i, v := range f.graph.Outputs {
		out[i] = graph.NewTensor(v.Type, nil)
	}
	return out, c.Run(func(r Role, _ *plan.Buffer) ([]byte, target.Memory, error) {
		if r.Output {
			return out[r.Index].Bytes, nil, nil
		}
		return in[r.Index].Bytes, nil, nil
	}, random)
}

// Close frees the Func's plans. A later Call compiles again.
func (f *Func) Close() error { return f.plans.Close() }
