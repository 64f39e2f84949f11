package engine

import (
	"cmp"
	"maps"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes/shard"
)

// partition plans g for each rank that this process runs, or for rank 0 if it runs none.
func (c *Compiled) partition(g *graph.Graph, sig Signature) error {
	s := c.settings
	opts := shard.Options{Mesh: s.Mesh, Inputs: sig.Specs, Outputs: map[int]mesh.Spec{}, Like: map[int]int{}}
	maps.Copy(opts.Outputs, sig.outputSpecs)
	maps.Copy(opts.Like, sig.Like)
	maps.Copy(opts.Like, sig.Update)
	sig.Inputs, sig.Outputs = padded(sig.Inputs, len(g.Inputs)), padded(sig.Outputs, len(g.Outputs))
	for i := range sig.Inputs { // a mesh runs no preparations
		sig.Inputs[i].Invariant = false
	}
	for i, p := range sig.Outputs {
		if !p.Resident { // every rank's host gets it whole
			opts.Outputs[i] = mesh.Spec{}
			delete(opts.Like, i)
		}
	}
	local := []int{0}
	if s.World != nil {
		local = s.World.Ranks()
	}
	c.program = &ranks.Program{Mesh: s.Mesh}
	for _, opts.Rank = range local {
		part, err := shard.Partition(g, opts)
		if err != nil {
			return err
		}
		own, err := c.agree(part)
		if err != nil {
			return err
		}
		p, err := c.lower(own, sig)
		if err != nil {
			return err
		}
		sig.pinTypes(p)
		c.Sharding, c.program.Plans = cmp.Or(c.Sharding, part), append(c.program.Plans, p)
	}
	// Watching makes a copy of the graph, with nodes added at its end, and reports show the original.
	for i, v := range c.Graph.Inputs {
		c.Sharding.Values[v] = c.Sharding.Inputs[i]
	}
	for i, n := range c.Graph.Nodes {
		for k, v := range n.Out {
			c.Sharding.Values[v] = c.Sharding.Values[g.Nodes[i].Out[k]]
		}
	}
	c.Plan, c.program.Inputs = c.program.Plans[0], c.Sharding.Inputs
	c.program.Fingerprint = ranks.Fingerprint(s.Fingerprint(g), c.Sharding.Inputs, c.Sharding.Outputs)
	return nil
}

// Compare returns an error if ranks have different values for the same part of an input.
func (c *Compiled) Compare(inputs []ranks.Input) error {
	return c.settings.World.Compare(c.program, inputs)
}

// pinTypes makes later plans keep resident values in the types that p does.
func (sig Signature) pinTypes(p *plan.Plan) {
	for _, b := range p.Params {
		params := sig.Inputs
		if b.Class == plan.Output {
			params = sig.Outputs
		}
		if b.Resident && b.Index < len(params) {
			params[b.Index].DType = b.DType
		}
	}
}

// Fingerprint is equal on ranks that compute g in the same way. The names of nodes do not count.
func (s *Settings) Fingerprint(g *graph.Graph) uint64 {
	number := map[*graph.Value]int{}
	numbers := func(values []*graph.Value) []int {
		list := make([]int, len(values))
		for i, v := range values {
			if _, ok := number[v]; !ok {
				number[v] = len(number)
			}
			list[i] = number[v]
		}
		return list
	}
	sum := ranks.Fingerprint(s.Mesh, s.Storage, s.TF32, numbers(g.Inputs))
	for _, v := range g.Inputs {
		sum = ranks.Fingerprint(sum, v.Type)
	}
	for _, n := range g.Nodes {
		sum = ranks.Fingerprint(sum, n.Op, numbers(n.In), numbers(n.Out), *n.Attrs)
	}
	return ranks.Fingerprint(sum, numbers(g.Outputs))
}

// Device is where a resident parameter must lie. On a mesh that says how it is split.
func (c *Compiled) Device(r Role) target.Device {
	s := c.settings
	switch {
	case s.World == nil:
		return s.Device
	case r.Output:
		return s.World.Device(s.Mesh, c.Sharding.Outputs[r.Index])
	}
	return s.World.Device(s.Mesh, c.Sharding.Inputs[r.Index])
}

// Params lists the parameters of the plan, and on a mesh of any rank's plan in this process.
func (c *Compiled) Params() []*plan.Buffer {
	if c.program != nil {
		return c.program.Params()
	}
	return c.Plan.Params
}
