// Package precision puts a graph's matmuls and attention into FP8. It decides
// where that pays, and passes those operands through a quantize and a dequantize,
// which lowering then turns into FP8 steps.
package precision

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/numerics/fp8"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Options says what is to run in FP8, and how.
type Options struct {
	Blocks  bool     // matmuls use MXFP8
	Force   bool     // use FP8 even where it is slower
	Without []string // names of the user's matmuls, attentions and weights that keep 16 bits
}

// Pass is the assignment of precision to one graph. It starts before the other
// passes, while gradients can still be told apart, and finishes after them.
type Pass struct {
	Options
	// Cost is the target's.
	Cost plan.FP8Cost
	// Invariant says which inputs are run-invariant, and so quantized only when they have changed.
	Invariant []bool
	// Recasts says that those are quantized in every run all the same.
	Recasts bool

	outputs  int    // the graph's own
	forward  []int  // the outputs that depend on no gradient
	trained  []bool // the inputs whose gradients are taken
	training bool   // whether any gradient is
}

// Result is a graph with its precision assigned.
type Result struct {
	Graph   *graph.Graph // with the inputs and outputs of the original
	Choices []string     // one line for each matmul and attention
	Casts   int          // the tensors that are quantized
}

// Start returns g with more outputs: the values that it differentiates.
func (p *Pass) Start(g *graph.Graph) *graph.Graph {
	wider := *g
	wider.Outputs, p.outputs, p.trained = slices.Clone(g.Outputs), len(g.Outputs), g.Trained()
	backward := map[*graph.Node]bool{}
	for _, n := range g.Nodes {
		backward[n] = n.Op == graph.Grad || slices.ContainsFunc(n.In, func(v *graph.Value) bool { return backward[v.Node] })
		if n.Op == graph.Grad {
			wider.Outputs = append(wider.Outputs, n.In[:n.Count]...)
			p.training = true
		}
	}
	for i, v := range wider.Outputs {
		if !backward[v.Node] {
			p.forward = append(p.forward, i)
		}
	}
	return &wider
}

// Finish takes what the other passes made of the graph that Start returned.
func (p *Pass) Finish(g *graph.Graph) (*Result, error) {
	s := p.survey(g)
	s.choose()
	cast, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		c := &caster{survey: s, b: b, lined: map[lines]fp8.Tensor{}}
		return b.Inline(g, b.InputsLike(g), c.replace)[:p.outputs]
	})
	if err != nil {
		return nil, err
	}
	return &Result{Graph: cast, Choices: s.describe(), Casts: casts(cast) - casts(g)}, nil
}

func casts(g *graph.Graph) (count int) {
	for _, n := range g.Nodes {
		if n.Op == graph.Quantize {
			count++
		}
	}
	return count
}
