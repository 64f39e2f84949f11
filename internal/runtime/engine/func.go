package engine

import (
	"fmt"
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

// Call fills outputs from inputs. Both hold row-major elements of the graph's types.
func (f *Func) Call(inputs, outputs [][]byte, random philox.State) error {
	if len(inputs) != len(f.graph.Inputs) || len(outputs) != len(f.graph.Outputs) {
		return fmt.Errorf("want %d inputs and %d outputs, got %d and %d", len(f.graph.Inputs), len(f.graph.Outputs), len(inputs), len(outputs))
	}
	value := func(i int) graph.Tensor { return graph.Tensor{Type: f.graph.Inputs[i].Type, Bytes: inputs[i]} }
	c, err := f.plans.Get(struct{}{}, func(c *Compiled) bool {
		return !slices.ContainsFunc(c.Guards, func(g passes.Guard) bool { return !g.Holds(value(g.Input)) })
	}, func() (*Compiled, error) {
		if len(f.plans.entries) > 0 {
			slog.Debug("fusegraph: compiling again", "cause", "an operand of a fused node has a value that no plan was made for")
		}
		return Compile(f.graph, f.settings, passes.Signature{}, func(i int) (graph.Tensor, bool) { return value(i), true })
	})
	if err != nil {
		return err
	}
	return c.Run(func(r Role, _ *plan.Buffer) (target.Arg, error) {
		if r.Output {
			return target.Arg{Host: outputs[r.Index]}, nil
		}
		return target.Arg{Host: inputs[r.Index]}, nil
	}, random)
}

// Close frees the Func's plans. A later Call compiles again.
func (f *Func) Close() error { return f.plans.Close() }
