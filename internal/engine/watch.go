package engine

import (
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/mem"
)

// What a watch found in a value.
const (
	foundInf = 1
	foundNaN = 2
)

// watchable lists the nodes whose results a watch inspects: all that compute
// floating-point values. Inputs, constants and masks may hold what they like.
func watchable(g *graph.Graph) []*graph.Node {
	var nodes []*graph.Node
	for _, n := range g.Nodes {
		if len(n.In) > 0 && n.Op.Class() != graph.View && n.Out[0].DType.IsFloat() {
			nodes = append(nodes, n)
		}
	}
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
	for i, found := range mem.As[float32](c.flags) {
		if n := c.watched[i]; found != 0 {
			return fmt.Errorf("%s in the result of %s, from node %q", [...]string{foundInf: "Inf", foundNaN: "NaN"}[int(found)], n.Op, n.Names)
		}
	}
	return nil
}
