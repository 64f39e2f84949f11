package passes

import (
	"maps"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/passes/internal/half"
)

// LossScale keeps the runs of a Program within FP16's range. The Program's last output is its
// readings, and if there is a Search its last two inputs are the scale and its inverse.
type LossScale struct {
	*half.Program
	Search    *half.Search    // nil without a backward pass
	Reference *half.Reference // set by Result.Unscaled

	// The program and its options, before the scale.
	plain *graph.Graph
	opts  Options
}

// markSeeds leaves the graph with the marks that scaleLoss needs, or with none.
func markSeeds(c *compilation) (err error) {
	g := c.Graph
	if c.opts.FP16 {
		g, err = half.MarkSeeds(g)
	} else {
		g, err = graph.Expand(g, func(n *graph.Node) bool { return n.Op != graph.Seed })
	}
	c.set(g)
	return err
}

func scaleLoss(c *compilation) error {
	g := c.Program
	// What overflows into a cache shows in the results that read it.
	p, err := half.Scale(g, func(output int) bool { _, inPlace := c.Signature.Update[output]; return inPlace })
	if p == nil {
		return err
	}
	c.LossScale = &LossScale{Program: p, plain: g, opts: Options{Verify: c.opts.Verify, Signature: c.Signature, Mesh: c.opts.Mesh, Ranks: c.opts.Ranks}}
	c.set(p.Graph)
	c.Signature = c.Signature.For(p.Graph)
	inputs, outputs := c.Signature.Inputs, c.Signature.Outputs
	outputs[len(g.Outputs)].Exact = true
	for _, i := range p.Unchecked {
		inputs[i].Exact = true
	}
	if !p.Scaled() {
		return nil
	}
	c.LossScale.Search = half.NewSearch(p)
	// True gradients, before they are scaled and afterwards, are too small for FP16.
	for _, i := range append(p.Seeds, len(g.Inputs)+1) {
		inputs[i].Exact = true
	}
	for i, backward := range p.Backward {
		outputs[i].Exact = outputs[i].Exact || backward
	}
	return nil
}

// Unscaled returns the program of the LossScale's Reference, which is to run in
// float32 on the memory of r's own, and so is split as that is.
func (r *Result) Unscaled() (_ *Result, err error) {
	l := r.LossScale
	if l.Reference, err = l.NewReference(l.plain); err != nil {
		return nil, err
	}
	opts, plain := l.opts, l.opts.Signature
	sig := Signature{Inputs: slices.Clone(plain.Inputs), outputSpecs: map[int]mesh.Spec{}}
	for i := range sig.Inputs {
		sig.Inputs[i].Invariant = false
	}
	for i, output := range l.Reference.Outputs {
		if sig.Outputs = append(sig.Outputs, plain.Outputs[output]); slices.Contains(plain.Add, output) {
			sig.Add = append(sig.Add, i)
		}
		if r.Sharding != nil {
			sig.outputSpecs[i] = r.Sharding.Outputs[output]
		}
	}
	if r.Sharding != nil {
		sig.Specs = maps.Collect(slices.All(r.Sharding.Inputs[:len(sig.Inputs)]))
	}
	opts.Signature, opts.Verbatim = sig, true
	return Run(l.Reference.Graph, opts)
}
