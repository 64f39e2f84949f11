package frontend

import (
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// placeholders maps each node that an op of the user's may write a further result
// into to those ops, in the order of creation. As on the TapeMachine, a use of
// the node sees what the ops that are older than it have written.
type placeholders map[*G.Node]G.Nodes

// findPlaceholders takes for one each Iop, and each input that is made for the purpose.
func findPlaceholders(nodes G.Nodes, isScratch func(*G.Node) bool) placeholders {
	p := placeholders{}
	for _, n := range nodes {
		for _, x := range operands(n) {
			if kindOf(x) != "Iop" && !isScratch(x) || kindOf(n) != "" || native(n) || slices.Contains(p[x], n) {
				continue
			}
			if _, typed := gvalue.NodeType(x); typed {
				p[x] = append(p[x], n)
			}
		}
	}
	return p
}

// written returns what a placeholder holds after some of the ops that write to it.
func (im *importer) written(x *G.Node, writers G.Nodes) *graph.Value {
	if len(writers) == 0 {
		return im.translateOp(x)
	}
	last := writers[len(writers)-1]
	im.value(last)
	node := im.hosts[last]
	return node.Out[1+slices.Index(node.Host.(*hostOp).written, slices.Index(operands(last), x))]
}

// hasPlaceholderGradient reports whether the SymDiff of a user's op makes a placeholder.
func hasPlaceholderGradient(n *G.Node) bool {
	if kindOf(n) != "" || isLeaf(n) || native(n) || !typed(n) {
		return false
	}
	d, err := differentiateHost(n, slices.Repeat([]bool{true}, len(operands(n))))
	return err == nil && len(d.placeholders) > 0
}
