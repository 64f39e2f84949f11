package report

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes"
)

// reusedNames finds the names that a user has given to several nodes. The parts of one node are imported in a row.
func reusedNames(g *graph.Graph) map[string]bool {
	reused, places := map[string]bool{}, map[string]int{}
	for i := 0; g != nil && i < len(g.Nodes); i++ {
		for _, name := range g.Nodes[i].Names {
			if place, ok := places[name]; ok && place < i-1 {
				reused[name] = true
			}
			places[name] = i
		}
	}
	return reused
}

// cover gives each node the remarks that it is in. The passes build a new graph in every sweep, so only the user's names tie the two.
func cover(nodes []Node, remarks []Remark, reused map[string]bool) {
	bearers := map[string][]int{}
	for i, n := range nodes {
		for _, name := range n.Names {
			if n.Op != graph.Input {
				bearers[name] = append(bearers[name], i)
			}
		}
	}
	for r, remark := range remarks {
		var sure, doubtful []int
		for _, name := range remark.Names {
			if reused[name] {
				doubtful = append(doubtful, bearers[name]...)
			} else {
				sure = append(sure, bearers[name]...)
			}
		}
		for _, i := range connect(nodes, sure, doubtful, last(remark.Names)) {
			if !slices.Contains(nodes[i].Remarks, r) {
				nodes[i].Remarks = append(nodes[i].Remarks, r)
			}
		}
	}
}

// connect adds to a region the doubtful nodes that touch it. It never follows the region's result, which leads to the next layer.
func connect(nodes []Node, region, doubtful []int, result string) []int {
	if len(region) == 0 {
		return doubtful
	}
	feeds := func(from, to int) bool {
		return slices.Contains(nodes[to].In, from) && !slices.Contains(nodes[from].Names, result)
	}
	for next := 0; next < len(region); next++ {
		for _, i := range doubtful {
			if (feeds(i, region[next]) || feeds(region[next], i)) && !slices.Contains(region, i) {
				region = append(region, i)
			}
		}
	}
	return region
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
