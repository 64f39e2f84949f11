package frontend

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gvalue"
	"github.com/fusegraph/fusegraph/internal/irop"
)

// gradient returns the new node for n's gradient. If Backpropagate has not made
// it, it is built as the importer's is, from the sums in the user's graph.
func (c copier) gradient(n *G.Node) *G.Node {
	fresh, back := c.node(n), c.src.back
	if fresh.Deriv() != nil {
		return fresh.Deriv()
	}
	var terms G.Nodes
	if !back.derived(n) {
		terms = G.Nodes{c.shaped(c.node(n.Deriv()), n)}
	} else {
		if back.sums[n].seed != nil {
			terms = G.Nodes{c.seed(n)}
		}
		for _, u := range back.sums[n].uses {
			// One of our ops takes a repeated operand once, and gives its whole gradient.
			if _, ours := c.node(u.user).Op().(*irop.Op); !ours || slices.Index(operands(u.user), n) == u.operand {
				terms = append(terms, c.shaped(c.share(u), n))
			}
		}
	}
	total := terms[0]
	if len(terms) > 1 {
		total = c.add(n, irop.Func{Name: "sum of gradients", Body: addAll}, false, terms)
	}
	G.SetDerivOf(total, fresh)
	return total
}

func addAll(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
	sum := in[0]
	for _, term := range in[1:] {
		sum = b.Op(graph.Add, sum, term)
	}
	return sum
}

func (c copier) seed(n *G.Node) *G.Node { return c.shaped(c.node(c.src.back.sums[n].seed), n) }

func (c copier) share(u use) *G.Node {
	user := c.node(u.user)
	i := u.operand
	if _, ours := user.Op().(*irop.Op); ours {
		i = slices.Index(c.inputs[u.user], operands(u.user)[i])
	}
	grads, err := user.Op().(G.SDOp).SymDiff(slices.Clone(operands(user)), user, c.gradient(u.user))
	c.check(u.user, err)
	return grads[i]
}

// shaped gives a new node the shape of an old one, which it may have to be repeated to.
func (c copier) shaped(fresh, like *G.Node) *G.Node {
	t, ok := gvalue.NodeType(like)
	if !ok || slices.Equal(graph.Shape(fresh.Shape()), t.Shape) {
		return fresh
	}
	body := func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
		if in[0].Len() == 1 {
			return b.Broadcast(b.Reshape(in[0]), t.Shape)
		}
		return b.Reshape(in[0], t.Shape...)
	}
	return c.add(like, irop.Func{Name: fmt.Sprint("to ", t.Shape), Body: body}, false, G.Nodes{fresh})
}
