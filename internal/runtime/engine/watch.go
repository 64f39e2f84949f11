package engine

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// What a watch found in a value.
const (
	foundInf = 1
	foundNaN = 2
)

// watch adds an output for the watches. On a mesh it is partitioned with the rest, so all ranks find the same.
func (c *Compiled) watch(g *graph.Graph) (*graph.Graph, error) {
	if c.settings.WatchNaN || c.settings.WatchInf {
		c.watched = watchable(g)
	}
	if len(c.watched) == 0 {
		return g, nil
	}
	wider := *g
	wider.Outputs = slices.Clone(g.Outputs)
	for _, n := range c.watched {
		wider.Outputs = append(wider.Outputs, n.Out[0])
	}
	c.own[Role{Output: true, Index: c.outputs}] = mem.Alloc(len(c.watched) * graph.F32.Size())
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		results := b.Inline(&wider, b.InputsLike(g), nil)
		return append(results[:c.outputs:c.outputs], c.settings.flags(b, results[c.outputs:]))
	})
}

// watchable lists the nodes whose results a watch inspects: those that compute
// floating-point values. Inputs, constants and padding may hold what they like,
// and so may what attention takes as its mask or computes inside its kernel.
func watchable(g *graph.Graph) []*graph.Node {
	seen := map[*graph.Value]bool{}
	for _, v := range g.Outputs {
		seen[v] = true
	}
	var nodes []*graph.Node
	for _, n := range slices.Backward(g.Nodes) {
		if !slices.ContainsFunc(n.Out, func(v *graph.Value) bool { return seen[v] }) {
			continue
		}
		operands := n.In
		if n.Op == graph.Attention || n.Op == graph.AttentionGrad {
			operands = slices.Concat(n.In[:3], n.In[5:len(n.In)-len(n.Extras().Operands())])
		}
		for _, v := range operands {
			seen[v] = true
		}
		moves := n.Op.Class() == graph.View || n.Op == graph.Pad || n.Op == graph.Concat || n.Op == graph.Seed
		if len(n.In) > 0 && !moves && n.Out[0].DType.IsFloat() {
			nodes = append(nodes, n)
		}
	}
	slices.Reverse(nodes)
	return nodes
}

// flags returns a vector with, for each value, the worst that a watch finds in it, or 0.
func (s *Settings) flags(b *graph.Builder, values []*graph.Value) *graph.Value {
	flags := make([]*graph.Value, len(values))
	for i, v := range values {
		x := b.Reshape(v, v.Len())
		found := b.Fill(x.Type, 0)
		if s.WatchInf {
			found = b.Scalar(graph.Mul, b.Scalar(graph.Eq, b.Op(graph.Abs, x), math.Inf(1)), foundInf)
		}
		if s.WatchNaN {
			found = b.Op(graph.Select, b.Op(graph.Ne, x, x), b.Fill(x.Type, foundNaN), found)
		}
		flags[i] = b.Convert(b.Reduce(graph.ReduceMax, found, 0), graph.F32)
	}
	return b.Concat(0, flags...)
}

func (c *Compiled) checkFlags() error {
	if len(c.watched) == 0 {
		return nil
	}
	for i, found := range mem.As[float32](c.own[Role{Output: true, Index: c.outputs}]) {
		if n := c.watched[i]; found != 0 {
			return fmt.Errorf("%s in the result of %s, from node %q", [...]string{foundInf: "Inf", foundNaN: "NaN"}[int(found)], n.Op, n.Names)
		}
	}
	return nil
}
