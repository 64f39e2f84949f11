package graph

import (
	"fmt"
	"slices"
)

// Ops that ask for gradients. They keep a graph free of backward nodes until
// the fusions have run; Differentiate then removes them.
const (
	// Grad takes Attrs.Count values y, as many seeds of the same types, and then
	// values x. It gives the gradient of the sum of all y·seed with respect to
	// each x, which is an input or a Watch.
	Grad Op = "grad"
	// Watch is the identity. No pass looks through it, so whatever depended on
	// its result still does when gradients are taken.
	Watch Op = "watch"
)

// Seed is the identity. It marks where a backward pass starts, so that FP16 can scale what follows.
const Seed Op = "seed"

func init() {
	defs[Grad] = &def{
		class: Other, arity: -1, attrs: "count",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			n := a.Count
			if n < 1 || n > (len(in)-1)/2 || !slices.EqualFunc(in[:n], in[n:2*n], Type.Equal) ||
				slices.ContainsFunc(in, func(t Type) bool { return !t.DType.IsFloat() }) {
				return nil, fmt.Errorf("want %d floating-point values, their seeds and at least one variable, got %v", n, in)
			}
			return in[2*n:], nil
		},
	}
	defs[Watch] = &def{class: Other, arity: 1, infer: sameFloat, grad: passGradient}
	defs[Seed] = &def{
		class: Composite, arity: 1, infer: sameFloat, grad: passGradient,
		decompose: func(_ *Builder, n *Node) []*Value { return n.In },
	}
}

// Differentiate replaces each Grad node by the nodes that compute it, and drops each Watch.
func Differentiate(g *Graph) (*Graph, error) {
	if !slices.ContainsFunc(g.Nodes, func(n *Node) bool { return n.Op == Grad || n.Op == Watch }) {
		return g, nil
	}
	g, err := Rewrite(g, func(b *Builder, n *Node, in []*Value) []*Value {
		if n.Op != Grad {
			return nil
		}
		ys, seeds, xs := in[:n.Count], in[n.Count:2*n.Count], in[2*n.Count:]
		ys = b.exposeScores(ys, xs)
		adjoint := b.backpropagate(Ancestors(ys...), ys, seeds, xs)
		grads := make([]*Value, len(xs))
		for i, x := range xs {
			if grads[i] = adjoint[x]; grads[i] == nil {
				grads[i] = b.Fill(x.Type, 0)
			}
		}
		return grads
	})
	if err != nil || !slices.ContainsFunc(g.Nodes, func(n *Node) bool { return n.Op == Watch }) {
		return g, err
	}
	return Rewrite(g, func(_ *Builder, n *Node, in []*Value) []*Value {
		if n.Op == Watch {
			return in
		}
		return nil
	})
}

// PassesGradient reports whether a gradient of n's results may give its i-th operand one.
func (n *Node) PassesGradient(i int) bool {
	d := n.Op.def()
	return (d.grad != nil || d.decompose != nil) && n.In[i].DType.IsFloat() && n.Op != StopGradient && (n.Op != Select || i > 0)
}

// accumulate adds two gradients, either of which may be nil for zero.
func (b *Builder) accumulate(sum, term *Value) *Value {
	switch {
	case sum == nil:
		return term
	case term == nil:
		return sum
	}
	return b.Op(Add, sum, term)
}

// dependents marks xs, and the floating-point results of nodes that depend on them.
func dependents(nodes []*Node, xs []*Value) map[*Value]bool {
	varies := map[*Value]bool{}
	for _, x := range xs {
		varies[x] = true
	}
	for _, n := range nodes {
		if slices.ContainsFunc(n.In, func(v *Value) bool { return varies[v] }) {
			for _, v := range n.Out {
				varies[v] = v.DType.IsFloat()
			}
		}
	}
	return varies
}

// backpropagate returns the gradient of every value that lies between xs and ys in nodes.
func (b *Builder) backpropagate(nodes []*Node, ys, seeds, xs []*Value) map[*Value]*Value {
	varies := dependents(nodes, xs)
	adjoint := map[*Value]*Value{}
	for i, y := range ys {
		adjoint[y] = b.accumulate(adjoint[y], seeds[i])
	}
	names := b.Names
	defer func() { b.Names = names }()
	for _, n := range slices.Backward(nodes) {
		dy, need := make([]*Value, len(n.Out)), make([]bool, len(n.In))
		for i, v := range n.Out {
			dy[i] = adjoint[v]
		}
		for i, v := range n.In {
			need[i] = varies[v]
		}
		if !slices.Contains(need, true) || !slices.ContainsFunc(dy, func(v *Value) bool { return v != nil }) {
			continue
		}
		b.Names = n.Names
		for i, dx := range b.gradOf(n, dy, need) {
			if need[i] {
				adjoint[n.In[i]] = b.accumulate(adjoint[n.In[i]], dx)
			}
		}
	}
	return adjoint
}

func (b *Builder) gradOf(n *Node, dy []*Value, need []bool) []*Value {
	switch d := defs[n.Op]; {
	case d.grad != nil:
		return d.grad(b, n, dy, need)
	case d.decompose != nil:
		return b.gradByDecomposition(n, dy, need)
	}
	return nil
}

// gradByDecomposition differentiates the parts of a composite node. The
// forward parts that it adds merge with the node's own when that is expanded.
func (b *Builder) gradByDecomposition(n *Node, dy []*Value, need []bool) []*Value {
	var ys, seeds, xs []*Value
	for i, y := range b.Decompose(n, n.In) {
		if dy[i] != nil {
			ys, seeds = append(ys, y), append(seeds, dy[i])
		}
	}
	for i, x := range n.In {
		if need[i] {
			xs = append(xs, x)
		}
	}
	adjoint := b.backpropagate(ancestorsUntil(ys, func(v *Value) bool { return slices.Contains(n.In, v) }), ys, seeds, xs)
	grads := make([]*Value, len(n.In))
	for i, x := range n.In {
		grads[i] = adjoint[x]
		delete(adjoint, x) // an operand that is given twice gets its gradient once
	}
	return grads
}
