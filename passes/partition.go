package passes

import (
	"cmp"
	"maps"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/passes/internal/shard"
)

// Partition is a Program split over a mesh. All but the Programs is the same for every rank.
type Partition struct {
	*shard.Result
	Programs []*graph.Graph // one for each of Options.Ranks
}

func partition(c *compilation) error {
	sig := c.Signature
	opts := shard.Options{Mesh: c.opts.Mesh, Inputs: sig.Specs, Outputs: map[int]mesh.Spec{}, Like: map[int]int{}}
	maps.Copy(opts.Outputs, sig.outputSpecs)
	maps.Copy(opts.Like, sig.Like)
	maps.Copy(opts.Like, sig.Update)
	for i := range sig.Inputs { // a mesh runs no preparations
		sig.Inputs[i].Invariant = false
	}
	for i, p := range sig.Outputs {
		if !p.Resident { // every rank's host gets it whole
			opts.Outputs[i] = mesh.Spec{}
			delete(opts.Like, i)
		}
	}
	ranks, p := c.opts.Ranks, &Partition{}
	if ranks == nil {
		ranks = []int{0}
	}
	for _, opts.Rank = range ranks {
		part, err := shard.Partition(c.Program, opts)
		if err == nil && c.LossScale != nil {
			err = reduceReadings(part)
		}
		if err != nil {
			return err
		}
		p.Result, p.Programs = cmp.Or(p.Result, part), append(p.Programs, part.Graph)
	}
	// With watches the Program is a copy of the Graph, with nodes added at its end.
	for i, v := range c.Graph.Inputs {
		p.Values[v] = p.Inputs[i]
	}
	for i, n := range c.Graph.Nodes {
		for k, v := range n.Out {
			p.Values[v] = p.Values[c.Program.Nodes[i].Out[k]]
		}
	}
	c.Sharding = p
	return nil
}

// reduceReadings makes the loss scale's readings the largest of any rank's, so that all decide alike.
func reduceReadings(part *shard.Result) (err error) {
	g, all := part.Graph, graph.Attrs{Comm: graph.Comm{Ranks: 1, Order: len(part.Collectives), Max: true}}
	for i, axis := range part.Mesh {
		if axis.Size > 1 {
			all.Axes, all.Comm.Ranks = append(all.Axes, i), all.Comm.Ranks*axis.Size
		}
	}
	if all.Axes == nil {
		return nil
	}
	last := len(g.Outputs) - 1
	part.Collectives = append(part.Collectives, shard.Collective{Op: graph.AllReduce, Axes: all.Axes, Type: g.Outputs[last].Type, Cause: "all ranks judge the range of FP16 alike"})
	part.Graph, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		outputs := b.Inline(g, b.InputsLike(g), nil)
		outputs[last] = b.With(graph.AllReduce, all, outputs[last])
		return outputs
	})
	return err
}
