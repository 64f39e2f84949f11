package lower

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// expandSelections writes TopK and CheckLabels as reductions and gathers.
func expandSelections(g *graph.Graph) (*graph.Graph, error) {
	if !slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return n.Op == graph.TopK || n.Op == graph.CheckLabels }) {
		return g, nil
	}
	return graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		switch n.Op {
		case graph.TopK:
			return topKByRounds(b, in[0], n.Count)
		case graph.CheckLabels:
			index := in[0]
			if !n.Strict {
				index = b.Scalar(graph.Max, index, 0)
			}
			zeros := b.Fill(graph.Type{DType: graph.I64, Shape: graph.Shape{n.Count}}, 0)
			return []*graph.Value{b.Op(graph.Add, in[0], b.With(graph.Gather, graph.Attrs{Axes: []int{0}}, zeros, index))}
		}
		return nil
	})
}

func topKByRounds(b *graph.Builder, x *graph.Value, k int) []*graph.Value {
	var values, columns []*graph.Value
	left := b.Op(graph.Sub, b.Fill(x.Type, float64(x.Dim(1))), b.Iota(x.Type, 1)) // 0 once an element is taken
	for range k {
		top := b.Reduce(graph.ReduceMax, b.Op(graph.Select, left, x, b.Fill(x.Type, math.Inf(-1))), 1)
		equal := b.Op(graph.Add, b.Op(graph.Eq, x, b.Broadcast(top, x.Shape)), b.Op(graph.Ne, x, x))
		first := b.Reduce(graph.ReduceMax, b.Op(graph.Mul, equal, left), 1)
		left = b.Op(graph.Select, b.Op(graph.Sub, left, b.Broadcast(first, x.Shape)), left, b.Fill(x.Type, 0))
		values, columns = append(values, top), append(columns, b.Op(graph.Sub, b.Fill(first.Type, float64(x.Dim(1))), first))
	}
	return []*graph.Value{b.Concat(1, values...), b.Convert(b.Concat(1, columns...), graph.I64)}
}
