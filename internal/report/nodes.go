package report

import (
	"strings"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Node is a node of a graph. Its operands come earlier in the list.
type Node struct {
	Op      graph.Op `json:"op"`
	Attrs   string   `json:"attrs,omitempty"`
	Types   []string `json:"types"`
	Specs   []string `json:"specs,omitempty"` // of each result, if any is sharded
	In      []int    `json:"in,omitempty"`
	Names   []string `json:"names,omitempty"`
	Output  bool     `json:"output,omitempty"`
	Remarks []int    `json:"remarks,omitempty"` // those that cover it
}

// nodesOf lists g's nodes, each input just before its first user.
func nodesOf(g *graph.Graph, mesh *Mesh) []Node {
	nodes := []Node{}
	if g == nil {
		return nodes
	}
	places := map[*graph.Node]int{}
	var place func(n *graph.Node) int
	place = func(n *graph.Node) int {
		if _, ok := places[n]; !ok {
			node := describe(n)
			node.Specs = mesh.specs(n)
			for _, v := range n.In {
				node.In = append(node.In, place(v.Node))
			}
			places[n], nodes = len(nodes), append(nodes, node)
		}
		return places[n]
	}
	for _, n := range g.Nodes {
		place(n)
	}
	for _, v := range g.Inputs {
		place(v.Node)
	}
	for _, v := range g.Outputs {
		nodes[places[v.Node]].Output = true
	}
	return nodes
}

func describe(n *graph.Node) Node {
	attrs := *n.Attrs
	attrs.Type, attrs.Data = graph.Type{}, nil // the type is the result's, and constants may be huge
	node := Node{Op: n.Op, Attrs: strings.TrimSpace(attrs.String()), Names: n.Names}
	node.Types = lists.Map(n.Out, func(v *graph.Value) string { return v.Type.String() })
	return node
}
