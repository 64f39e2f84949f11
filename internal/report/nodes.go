package report

import (
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/passes"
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

// nodesOf lists g's nodes, each input just before its first user. The passes
// build a new graph in every sweep, so only the user's names tie a node to a
// remark; claims holds the remarks that mention each name.
func nodesOf(g *graph.Graph, claims map[string][]int, mesh *Mesh) []Node {
	nodes := []Node{}
	if g == nil {
		return nodes
	}
	places := map[*graph.Node]int{}
	var place func(n *graph.Node) int
	place = func(n *graph.Node) int {
		if _, ok := places[n]; !ok {
			node := describe(n, claims)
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

func describe(n *graph.Node, claims map[string][]int) Node {
	attrs := *n.Attrs
	attrs.Type, attrs.Data = graph.Type{}, nil // the type is the result's, and constants may be huge
	node := Node{Op: n.Op, Attrs: strings.TrimSpace(attrs.String()), Names: n.Names}
	node.Types = lists.Map(n.Out, func(v *graph.Value) string { return v.Type.String() })
	if n.Op != graph.Input {
		for _, name := range n.Names {
			node.Remarks = append(node.Remarks, claims[name]...)
		}
	}
	slices.Sort(node.Remarks)
	node.Remarks = slices.Compact(node.Remarks)
	return node
}

// fusion returns the first fusion that covers n, or -1.
func (d *Document) fusion(n Node) int {
	for _, r := range n.Remarks {
		if d.Remarks[r].Kind == passes.Fused {
			return r
		}
	}
	return -1
}

// closeRegions adds to each fusion the nodes that lay between two of its own,
// and were simplified away before it matched, so that it lacks their names.
func (d *Document) closeRegions() {
	survives := map[string]bool{}
	for _, n := range d.After {
		for _, name := range n.Names {
			survives[name] = true
		}
	}
	nodes := d.Before
	upstream := make([]int, len(nodes)) // the fusion that a node is in, or follows through vanished nodes
	for i, n := range nodes {
		upstream[i] = d.fusion(n)
		if upstream[i] < 0 && !slices.ContainsFunc(n.Names, func(name string) bool { return survives[name] }) {
			for _, in := range n.In {
				upstream[i] = max(upstream[i], upstream[in])
			}
		}
	}
	for i := len(nodes) - 1; i >= 0; i-- {
		f := d.fusion(nodes[i])
		for _, in := range nodes[i].In {
			if f >= 0 && upstream[in] == f && d.fusion(nodes[in]) < 0 {
				nodes[in].Remarks = append(nodes[in].Remarks, f)
			}
		}
	}
}
