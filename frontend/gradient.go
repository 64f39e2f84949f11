package frontend

import (
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/irop"
)

// differentiate asks for all gradients with one Grad node, if they are exactly
// the derivatives of some costs. That leaves the forward graph free to fuse.
// Otherwise gradient follows Gorgonia's sums use by use.
func (im *importer) differentiate() {
	roots := slices.Clone(im.src.wanted)
	var targets G.Nodes
	for _, n := range im.src.learned {
		if im.back.derived(n) {
			targets = append(targets, n)
		} else {
			roots = append(roots, n.Deriv())
		}
	}
	for _, n := range im.src.nodes {
		if isStatement(n) {
			roots = append(roots, operands(n)...)
		}
	}
	targets = slices.DeleteFunc(append(targets, im.back.needed(roots)...), func(n *G.Node) bool {
		skip := im.watched[n] || !im.back.derived(n)
		im.watched[n] = im.watched[n] || !skip
		return skip
	})
	if len(targets) == 0 {
		return
	}
	costs, exact := im.back.costs(targets)
	if !exact || slices.ContainsFunc(costs, func(n *G.Node) bool { return !sameSize(n, n) }) {
		clear(im.watched)
		im.program.Warnings = append(im.program.Warnings,
			"the gradients are not those of a single call of Grad or Backpropagate, so the backward graph "+
				"is imported as it stands, with each op's gradient corrected; fewer ops fuse")
		return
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
		total = im.fit(n, im.value(n.Deriv()))
	default:
		if s.seed != nil {
			total = im.seed(n)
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
	faulty := n
	if u, ok := im.back.shares[n]; ok && kindOf(n) != "sliceIncrOp" {
		faulty = u.user
	} else if kindOf(n) != "sliceIncrOp" {
		return
	}
	switch name := opName(faulty); {
	case kindOf(faulty) == "sliceIncrOp",
		kindOf(faulty) == "elemUnaryOp" && (name == "invSqrt" || name == "log2"),
		kindOf(faulty) == "linAlgBinOp" && attrsOf(faulty.Op()).int(productKind) == outerProduct:
		im.fail(faulty, "Gorgonia's second derivative of this op is wrong; write it with other ops, "+
			"such as Inverse(Sqrt(x)), Log, nn.Split or a matrix product")
	}
}
