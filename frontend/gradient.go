package frontend

import (
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/irop"
)

// request is the gradients that a machine needs.
type request struct {
	targets G.Nodes // the nodes whose gradients are computed
	// costs is nil unless the targets' gradients are exactly the derivatives of some costs.
	costs G.Nodes
	// partial is set if one use's share of a gradient is needed by itself.
	partial bool
}

func (s *Source) gradientRequest() (r request) {
	roots, inputs := s.results(), G.Nodes(nil)
	for _, n := range s.learned {
		if s.back.derived(n) {
			inputs = append(inputs, n)
		} else {
			roots = append(roots, n.Deriv())
		}
	}
	more, partial := s.back.needed(roots)
	walk(append(inputs, more...), func(n *G.Node) G.Nodes {
		if s.back.derived(n) {
			r.targets = append(r.targets, n)
		}
		return nil
	})
	r.partial = partial
	if len(r.targets) > 0 {
		r.costs = s.back.costs(r.targets)
	}
	return r
}

// results lists the nodes whose values leave the machine.
func (s *Source) results() G.Nodes {
	nodes := slices.Clone(s.wanted)
	for _, n := range s.nodes {
		if isStatement(n) {
			nodes = append(nodes, operands(n)...)
		}
	}
	return nodes
}

// differentiate asks for all gradients with one Grad node, if they are exactly
// the derivatives of some costs. That leaves the forward graph free to fuse.
// Otherwise gradient follows Gorgonia's sums use by use.
func (im *importer) differentiate() {
	r := im.src.gradientRequest()
	targets, costs := r.targets, r.costs
	if len(targets) == 0 {
		return
	}
	if costs == nil {
		im.program.Warnings = append(im.program.Warnings,
			"the gradients are not those of a single call of Grad or Backpropagate, so the backward graph "+
				"is imported as it stands, with each op's gradient corrected; fewer ops fuse")
		return
	}
	for _, n := range targets {
		im.watched[n] = true
	}

	var ys, seeds, xs []*graph.Value
	for _, n := range costs {
		ys, seeds = append(ys, im.value(n)), append(seeds, im.seed(n))
	}
	for _, n := range targets {
		xs = append(xs, im.value(n))
	}
	im.at(costs[0])
	for i, g := range im.Node(graph.Grad, graph.Attrs{Count: len(ys)}, slices.Concat(ys, seeds, xs)...).Out {
		im.gradients[targets[i]] = g
	}
}

// seed returns the seed of n's gradient, in the type of n's value.
func (im *importer) seed(n *G.Node) *graph.Value {
	return im.fit(n, im.value(im.back.sums[n].seed))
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

// gradient returns the gradient of n, in the type of its value.
func (im *importer) gradient(n *G.Node) *graph.Value {
	if g := im.gradients[n]; g != nil {
		return g
	}
	s := im.back.sums[n]
	var total *graph.Value
	switch {
	case !im.back.derived(n):
		total = im.Op(graph.Seed, im.fit(n, im.value(n.Deriv())))
	default:
		if s.seed != nil {
			total = im.Op(graph.Seed, im.seed(n))
		}
		for _, u := range s.uses {
			term := im.share(u)
			if total != nil {
				term = im.Op(graph.Add, total, term)
			}
			total = term
		}
	}
	im.gradients[n] = total
	return total
}

// share returns what one use adds to its operand's gradient. It is our own
// derivative of the user's op, which corrects those that Gorgonia gets wrong.
func (im *importer) share(u use) *graph.Value {
	n := u.user
	im.checkSecondOrder(n)
	dy, y, in := im.gradient(n), im.value(n), im.operandsOf(n)
	x := in[u.operand]
	im.at(n)
	switch {
	case !native(n):
		need := make([]bool, len(in))
		need[u.operand] = true
		return y.Node.Host.Grad(im.Builder, y.Node, []*graph.Value{dy}, need)[u.operand]
	case !x.DType.IsFloat() || !y.DType.IsFloat():
		return im.Fill(x.Type, 0)
	}
	f := func(b *graph.Builder, in []*graph.Value) *graph.Value { return im.apply(b, n, in) }
	return irop.Pullback(im.Builder, f, in, dy, u.operand)[0]
}

// checkSecondOrder refuses a gradient that passes through a backward node that
// Gorgonia builds or differentiates wrongly: its sums then have the wrong terms.
func (im *importer) checkSecondOrder(n *G.Node) {
	u, isShare := im.back.shares[n]
	if !isShare {
		return
	}
	switch kind := kindOf(u.user); {
	case kind == "sliceOp",
		kind == "elemUnaryOp" && (opName(u.user) == "invSqrt" || opName(u.user) == "log2"),
		kind == "linAlgBinOp" && attrsOf(u.user.Op()).int(productKind) == outerProduct:
		im.fail(u.user, "Gorgonia's second derivative of this op is wrong; write it with other ops, "+
			"such as Inverse(Sqrt(x)), Log, nn.Split or a matrix product")
	}
}
