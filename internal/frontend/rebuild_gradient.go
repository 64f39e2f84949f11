package frontend

import (
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// gradient returns the new node for a derivative.
func (c copier) gradient(d derivative) *G.Node {
	if d == c.src.back.own(d.of) && !c.src.back.derived(d.of) {
		return c.shaped(c.node(d.of.Deriv()), d.of)
	}
	if c.gradients[d] == nil {
		targets := c.src.gradients.targets[d.call]
		costs, seeds, wrt := c.nodes(d.call.costs), G.Nodes(nil), c.nodes(targets)
		for _, n := range d.call.costs {
			seeds = append(seeds, c.shaped(c.node(c.src.back.sums[n].seed), n))
		}
		var grads G.Nodes
		if len(c.src.gradients.calls) == 1 && len(costs) > 0 {
			var err error
			grads, err = G.Backpropagate(costs, seeds, wrt)
			c.check(d.call.costs[0], err)
		} else {
			grads = c.backpropagate(costs, seeds, wrt)
		}
		for i, g := range grads {
			c.gradients[derivative{d.call, targets[i]}] = g
		}
	}
	return c.gradients[d]
}

// backpropagate does on the new graph what Gorgonia's does, but neither reads nor sets a Deriv. So calls do not affect each other.
func (c copier) backpropagate(costs, seeds, wrt G.Nodes) (grads G.Nodes) {
	nodes, _ := closure(slices.Concat(costs, wrt), map[*G.Node]bool{})
	varies, terms := map[*G.Node]bool{}, map[*G.Node]G.Nodes{}
	for _, n := range wrt {
		varies[n] = true
	}
	varying := func(n *G.Node) (indices []int) {
		for i, x := range operands(n) {
			carries := carriesGradient(n, i)
			if kindOf(n) == "sliceIncrOp" { // Gorgonia has its operands the wrong way round
				carries = !carries
			}
			if carries && varies[x] {
				indices = append(indices, i)
			}
		}
		return indices
	}
	for _, n := range nodes {
		varies[n] = varies[n] || len(varying(n)) > 0
	}
	for i, n := range costs {
		terms[n] = append(terms[n], seeds[i])
	}
	for _, n := range slices.Backward(nodes) {
		if len(terms[n]) > 1 {
			terms[n] = G.Nodes{c.add(n, irop.Func{Name: "sum of gradients", Body: addAll}, terms[n])}
		}
		if indices := varying(n); len(terms[n]) > 0 && len(indices) > 0 {
			shares, err := symDiff(n, terms[n][0], indices)
			c.check(n, err)
			for _, i := range indices {
				x := operands(n)[i]
				terms[x] = append(terms[x], c.shaped(shares[i], x))
			}
		}
	}
	for _, n := range wrt {
		if len(terms[n]) == 0 {
			terms[n] = G.Nodes{c.add(n, irop.Func{Name: "zeros", Body: zerosLike}, G.Nodes{n})}
		}
		grads = append(grads, terms[n][0])
	}
	return grads
}

// symDiff builds the shares of some of n's operands in its gradient.
func symDiff(n, grad *G.Node, indices []int) (G.Nodes, error) {
	switch op := n.Op().(type) {
	case *tupleOp:
		return op.gradients(indices), nil
	case *irop.Op:
		return op.Gradients(operands(n), n, grad, indices)
	}
	if isGradientOp(n) {
		return nil, errors.New("on Gorgonia's machines this op has no second derivative; run the graph with NewMachine")
	}
	return n.Op().(G.SDOp).SymDiff(slices.Clone(operands(n)), n, grad)
}

func addAll(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
	sum := in[0]
	for _, term := range in[1:] {
		sum = b.Op(graph.Add, sum, term)
	}
	return sum
}

func zerosLike(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
	return b.Fill(in[0].Type, 0)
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
	return c.add(like, irop.Func{Name: fmt.Sprint("to ", t.Shape), Body: body}, G.Nodes{fresh})
}
