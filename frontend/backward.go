package frontend

import (
	"math"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/gvalue"
)

// backward explains the nodes that Backpropagate left in a graph.
//
// Gorgonia builds a node's gradient as a chain of additions: a seed, if the node
// is a cost, and then one share from each use. Replay finds the shares, so what
// remains of a chain is its seed. Deriv is never trusted beyond that, because
// it looks the same for one call of Grad as for several.
type backward struct {
	sums   map[*G.Node]*sum    // for each node that has a Deriv
	shares map[*G.Node]use     // nodes made to hold one use's share
	totals map[*G.Node]*G.Node // from a node made to hold a whole gradient to its owner
	made   map[*G.Node]bool
	// firstBorn is the least born of the sums.
	firstBorn int64
}

// use is one operand of one node.
type use struct {
	user    *G.Node
	operand int
}

// sum is the structure of a node's gradient.
type sum struct {
	seed *G.Node // may be nil
	uses []use   // in the order in which their shares are added
	// born is the highest ID of any node that the gradient is defined by. A
	// node with no higher ID is the user's own, even if the gradient equals it.
	born int64
}

func explainBackward(all G.Nodes) *backward {
	b := &backward{
		sums: map[*G.Node]*sum{}, shares: map[*G.Node]use{}, totals: map[*G.Node]*G.Node{},
		made: map[*G.Node]bool{}, firstBorn: math.MaxInt64,
	}
	r := newReplayer(all)
	offered := map[*G.Node]map[*G.Node][]use{} // for each node, the uses that gave each share
	for _, n := range slices.Backward(all) {
		if n.Deriv() == nil {
			continue
		}
		s, additions := explainSum(n.Deriv(), offered[n])
		s.born = n.ID()
		if s.seed != nil {
			s.born = max(s.born, s.seed.ID())
		}
		for _, u := range s.uses {
			s.born = max(s.born, b.sums[u.user].born)
		}
		b.sums[n], b.firstBorn = s, min(b.firstBorn, s.born)
		isNew := func(x *G.Node) bool { return x != nil && !isLeaf(x) && x.ID() > s.born }
		if d := n.Deriv(); isNew(d) && sameSize(d, n) && (b.totals[d] == nil || isVariable(n)) {
			b.totals[d] = n
		}

		shares, made := r.replay(n)
		for _, x := range slices.Concat(additions, made) {
			b.made[x] = b.made[x] || isNew(x)
		}
		for i, share := range shares {
			x := operands(n)[i]
			if share == nil {
				continue
			}
			if offered[x] == nil {
				offered[x] = map[*G.Node][]use{}
			}
			offered[x][share] = append(offered[x][share], use{n, i})
			if _, known := b.shares[share]; !known && isNew(share) && share != n.Deriv() && sameSize(share, x) {
				b.shares[share] = use{n, i}
			}
		}
	}
	return b
}

// explainSum takes a chain of additions apart, and returns those additions too.
func explainSum(chain *G.Node, offered map[*G.Node][]use) (s *sum, additions G.Nodes) {
	s = &sum{}
	// Equal shares have equal values. The oldest use is the likeliest to belong to this chain.
	take := func(share *G.Node) bool {
		uses := offered[share]
		if len(uses) > 0 {
			s.uses = append(s.uses, uses[len(uses)-1])
			offered[share] = uses[:len(uses)-1]
		}
		return len(uses) > 0
	}
	for !take(chain) {
		if kindOf(chain) != "elemBinOp" || binarySymbol(chain.Op()) != "+" || !take(operands(chain)[1]) {
			s.seed = chain
			break
		}
		additions = append(additions, chain)
		chain = operands(chain)[0]
	}
	slices.Reverse(s.uses)
	return s, additions
}

// sameSize reports whether a and b are floating-point nodes with as many elements.
func sameSize(a, b *G.Node) bool {
	ta, _ := gvalue.NodeType(a)
	tb, _ := gvalue.NodeType(b)
	return ta.DType.IsFloat() && ta.DType == tb.DType && ta.Len() == tb.Len()
}

func isDiscrete(n *G.Node) bool {
	t, _ := gvalue.NodeType(n)
	return !t.DType.IsFloat()
}

// isLeftover reports whether n is Backpropagate's, if nothing uses it. The label
// finds those that replay cannot, but is also put on older nodes that it reuses.
func (b *backward) isLeftover(n *G.Node) bool {
	return b.made[n] || len(b.sums) > 0 && n.ID() > b.firstBorn && inBackwardGroup(n)
}

// isCost reports whether differentiation started from n.
func (b *backward) isCost(n *G.Node) bool {
	s := b.sums[n]
	return s != nil && s.seed != nil && !b.made[s.seed]
}

// derived reports whether n's gradient is to be computed from its sum, and not read from its Deriv.
func (b *backward) derived(n *G.Node) bool {
	d, s := n.Deriv(), b.sums[n]
	return !isDiscrete(n) && len(s.uses) > 0 && (!sameSize(d, n) || !isLeaf(d) && d.ID() > s.born)
}

// needed returns the nodes whose gradients roots depend on, and whether they depend on a share alone.
func (b *backward) needed(roots G.Nodes) (targets G.Nodes, partial bool) {
	walk(roots, func(n *G.Node) G.Nodes {
		if owner := b.totals[n]; owner != nil {
			targets = append(targets, owner)
			return nil
		}
		if u, ok := b.shares[n]; ok {
			targets, partial = append(targets, u.user), true
			return G.Nodes{u.user}
		}
		return operands(n)
	})
	return targets, partial
}

// costs returns the seeded nodes that the targets' gradients come from. It
// returns nil unless those gradients are exactly the derivatives of these costs:
// no path from a cost is left out, and no cost or seed is built on a gradient.
func (b *backward) costs(targets G.Nodes) (costs G.Nodes) {
	var reached, seeds G.Nodes
	walk(targets, func(n *G.Node) (users G.Nodes) {
		reached = append(reached, n)
		if seed := b.sums[n].seed; seed != nil {
			costs, seeds = append(costs, n), append(seeds, seed)
		}
		for _, u := range b.sums[n].uses {
			users = append(users, u.user)
		}
		return users
	})
	paths := map[*G.Node]int{}
	walk(costs, func(n *G.Node) (next G.Nodes) {
		for i, x := range operands(n) {
			if differentiable(n, i) {
				paths[x]++
				next = append(next, x)
			}
		}
		return next
	})
	incomplete := func(n *G.Node) bool { return paths[n] != len(b.sums[n].uses) }
	earlier, _ := b.needed(slices.Concat(costs, seeds))
	if len(earlier) > 0 || slices.ContainsFunc(reached, incomplete) || slices.ContainsFunc(costs, isDiscrete) {
		return nil
	}
	return costs
}

// walk visits roots, and the nodes that visit returns, once each.
func walk(roots G.Nodes, visit func(*G.Node) G.Nodes) {
	seen := map[*G.Node]bool{}
	for todo := slices.Clone(roots); len(todo) > 0; todo = todo[1:] {
		if n := todo[0]; !seen[n] {
			seen[n] = true
			todo = append(todo, visit(n)...)
		}
	}
}

// isGradientOp reports whether n's op is one that only Gorgonia's SymDiff
// makes, and that depends on the forward op's private state.
func isGradientOp(n *G.Node) bool {
	switch kindOf(n) {
	case "dropoutDiffOp", "softmaxDiffOp", "byIndicesOpDiffOp", "col2imOp", "maxPoolDiffOp", "avgPoolDiffOp",
		"batchnormDiffOp", "groupNormDiffOp", "upsampleDiffOp", "sparsemaxDiffOp", "ctcLossDiffOp":
		return true
	}
	return false
}
