package frontend

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// request is the gradients that a machine needs.
type request struct {
	calls   []*backprop
	targets map[*backprop]G.Nodes // the nodes whose gradients are computed
}

// gradientRequest finds the gradients of the learned inputs, and those that results and other gradients are built on.
func (s *Source) gradientRequest() (r request, err error) {
	r.targets = map[*backprop]G.Nodes{}
	var hidden G.Nodes
	for _, a := range s.asked {
		if a.Gradient {
			hidden = append(hidden, a.Node)
		}
	}
	if s.implicit != nil {
		r.calls, r.targets[s.implicit] = []*backprop{s.implicit}, slices.Concat(s.learned, hidden)
		return r, nil
	}
	asked := map[derivative]bool{}
	ask := func(d derivative) (needs G.Nodes) {
		if r.targets[d.call] == nil {
			r.calls = append(r.calls, d.call)
			for _, n := range d.call.costs {
				needs = append(needs, n, s.back.sums[n].seed)
			}
		}
		if !asked[d] {
			asked[d], r.targets[d.call] = true, append(r.targets[d.call], d.of)
		}
		return needs
	}
	roots := s.results()
	for _, n := range slices.Concat(s.learned, hidden) {
		if s.back.derived(n) {
			roots = append(roots, ask(s.back.own(n))...)
		} else {
			roots = append(roots, n.Deriv())
		}
	}
	walk(roots, func(n *G.Node) G.Nodes {
		d, isTotal := s.back.totals[n]
		if !isTotal {
			return operands(n)
		}
		if other := s.back.clashes[n]; other != nil {
			err = fmt.Errorf("node %q is used, but Gorgonia has made it the gradient of both %q and %q, which differ: "+
				"take each from the input's Grad method after the run", Name(n), Name(d.of), Name(other))
		}
		return ask(d)
	})
	return r, err
}

// results lists the nodes whose values leave the machine.
func (s *Source) results() G.Nodes {
	nodes := slices.Clone(s.wanted)
	for _, a := range s.asked {
		nodes = append(nodes, a.Node)
	}
	for _, n := range s.nodes {
		if isStatement(n) {
			nodes = append(nodes, operands(n)...)
		}
	}
	return nodes
}

// gradient returns a derivative, in the type of its node's value. One Grad node
// gives all of a call's gradients, which leaves the forward graph free to fuse.
func (im *importer) gradient(d derivative) *graph.Value {
	if im.src.implicit == nil && d == im.back.own(d.of) && !im.back.derived(d.of) {
		return im.Op(graph.Seed, im.fit(d.of, im.value(d.of.Deriv())))
	}
	if len(d.call.costs) == 0 { // they are all integers
		return im.Fill(im.value(d.of).Type, 0)
	}
	if im.gradients[d] == nil {
		var ys, seeds []*graph.Value
		for _, n := range d.call.costs {
			ys, seeds = append(ys, im.value(n)), append(seeds, im.seed(n))
		}
		targets := im.src.gradients.targets[d.call]
		xs := lists.Map(targets, im.value)
		im.at(d.call.costs[0])
		for i, g := range im.Node(graph.Grad, graph.Attrs{Count: len(ys)}, slices.Concat(ys, seeds, xs)...).Out {
			im.gradients[derivative{d.call, targets[i]}] = g
		}
	}
	return im.gradients[d]
}

// fit gives a gradient the type of n's value.
func (im *importer) fit(n *G.Node, g *graph.Value) *graph.Value {
	t := im.value(n).Type
	im.at(n)
	switch {
	case g.Len() == t.Len():
		g = im.Reshape(g, t.Shape...)
	case g.Len() == 1:
		g = im.Broadcast(im.Reshape(g), t.Shape)
	default:
		im.fail(n, "it has type %v but its gradient has type %v; give Backpropagate a seed of the same shape", t, g.Type)
	}
	return im.Convert(g, t.DType)
}
