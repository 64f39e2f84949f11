package lower

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// reordered is g with some nodes brought forward: each node follows those that it is
// mapped to, as it does its operands. None of those may depend on it.
func reordered(g *graph.Graph, follows map[*graph.Node][]*graph.Node) *graph.Graph {
	out := &graph.Graph{Inputs: g.Inputs, Outputs: g.Outputs}
	var seen serial.Map[*graph.Node, bool]
	var visit func(n *graph.Node)
	visit = func(n *graph.Node) {
		if n.Op == graph.Input || seen.Get(n) {
			return
		}
		seen.Set(n, true)
		for _, earlier := range follows[n] {
			visit(earlier)
		}
		for _, v := range n.In {
			visit(v.Node)
		}
		out.Nodes = append(out.Nodes, n)
	}
	for _, n := range g.Nodes {
		visit(n)
	}
	return out
}
