package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func isLoss(n *graph.Node) bool {
	return n.Op == graph.CrossEntropy || n.Op == graph.CrossEntropyGrad || n.Op == graph.CrossEntropyAndGrad
}

// hasLossKernel reports whether the target runs the loss n as a step of its own. Otherwise it becomes a loop.
func hasLossKernel(n *graph.Node, target plan.Target) bool {
	x := n.In[0]
	logits := plan.Dense(&plan.Buffer{DType: x.DType, Len: x.Len()}, x.Dim(0), x.Dim(1))
	return target.CanFuse(&plan.CrossEntropy{Rows: x.Dim(0), Cols: x.Dim(1), Logits: logits}) == nil
}

// pairLosses makes one node of a loss and its gradient, unless that must wait for a loss.
func pairLosses(g *graph.Graph) (*graph.Graph, error) {
	if !has(g, graph.CrossEntropyGrad) {
		return g, nil
	}
	type operands struct {
		logits, labels *graph.Value
		smoothing      float64
	}
	losses, gradients, partner := map[operands]*graph.Node{}, map[*graph.Node][]*graph.Node{}, map[*graph.Node]*graph.Node{}
	var waits serial.Map[*graph.Node, bool]
	waiting := func(v *graph.Value) bool { return waits.Get(v.Node) }
	for _, n := range g.Nodes {
		waits.Set(n, n.Op == graph.CrossEntropy || slices.ContainsFunc(n.In, waiting))
		if !isLoss(n) {
			continue
		}
		key := operands{n.In[0], n.In[1], n.Value}
		if loss := losses[key]; n.Op == graph.CrossEntropy {
			losses[key] = n
		} else if n.Op == graph.CrossEntropyGrad && loss != nil && gradients[loss] == nil && !waiting(n.In[2]) {
			gradients[loss], partner[n] = []*graph.Node{n}, loss
		}
	}
	results := map[*graph.Node][]*graph.Value{}
	return graph.Rewrite(reordered(g, gradients), func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		if loss := partner[n]; loss != nil {
			both := b.Node(graph.CrossEntropyAndGrad, *n.Attrs, in...).Out
			results[loss] = both[1:]
			return both[:1]
		}
		return results[n]
	})
}

func has(g *graph.Graph, ops ...graph.Op) bool {
	return slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return slices.Contains(ops, n.Op) })
}
