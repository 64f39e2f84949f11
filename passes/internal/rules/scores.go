package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// path leads from an attention's weights back towards its first product. It
// keeps the views apart from the arithmetic, which commutes with them.
type path struct {
	end   *graph.Value
	nodes []*graph.Node
	views view.Chain // from end to the weights

	drop       graph.Drop
	renumbered bool // the dropout's elements are not in the order of the weights
	scales     []factor
	masks      []addend
	obstacle   *graph.Node // an op on the way that the kernel cannot do
}

// addend is a tensor that is added to the scores.
type addend struct {
	term
	negated bool
	scales  int // how many of the path's scales apply after it
}

// Bounds on a path's length and on a search, which keep the work for each node constant.
const (
	maxPath  = 3
	maxSteps = 64
)

// step extends p through the views that lead to v, and the node that they view.
func (p path) step(v *graph.Value) path {
	var views view.Chain
	p.end, views = view.Peel(v, view.Permutations)
	p.views = p.views.After(views...)
	slices.Reverse(views)
	p.nodes = slices.Concat(p.nodes, views, []*graph.Node{p.end.Node})
	p.scales, p.masks = slices.Clip(p.scales), slices.Clip(p.masks)
	return p
}

// findSoftmax returns a path from v that ends at a softmax, or nil.
func findSoftmax(v *graph.Value, p path, depth int) *path {
	p = p.step(v)
	n := p.end.Node
	switch {
	case n.Op == graph.Softmax:
		return &p
	case depth == 0:
		return nil
	case n.Op == graph.Dropout && p.drop == graph.Drop{}:
		l, ok := p.views.Layout(p.end)
		p.drop, p.renumbered = n.Drop, !ok || !l.InOrder()
	case n.Op == graph.Dropout || n.Op.Class() == graph.Elementwise:
		p.obstacle = n
	default:
		return nil
	}
	for _, operand := range n.In {
		if found := findSoftmax(operand, p, depth-1); found != nil {
			return found
		}
	}
	return nil
}

// findScores returns the continuations of p from v that end at a product, shortest first.
func findScores(b *graph.Builder, v *graph.Value, p path) (found []path) {
	todo := []path{p.step(v)}
	for i := 0; i < len(todo) && i < maxSteps; i++ {
		switch p, n := todo[i], todo[i].end.Node; {
		case n.Op == graph.MatMul:
			found = append(found, p)
		case n.Op.Class() == graph.Elementwise || n.Op == graph.Dropout:
			for j, operand := range n.In {
				todo = append(todo, p.through(b, n, j).step(operand))
			}
		}
	}
	return found
}

// through records what n does to its operand i.
func (p path) through(b *graph.Builder, n *graph.Node, i int) path {
	switch other := n.In[len(n.In)-1-i]; {
	case n.Op == graph.Add, n.Op == graph.Sub && i == 0:
		p.masks = append(p.masks, addend{term{other, p.views}, n.Op == graph.Sub, len(p.scales)})
	case n.Op == graph.Mul, n.Op == graph.Div && i == 0:
		p.scales = append(p.scales, factor{other, n.Op == graph.Div})
	case n.Op == graph.Neg:
		p.scales = append(p.scales, factor{value: b.Fill(other.Type, -1)})
	default:
		p.obstacle = n
	}
	return p
}

// operands returns q and k, each with one row for each position, if the
// product at the end of p has the weights' elements in order, or transposed.
func (p path) operands(b *graph.Builder, queries, keys int) (q, k *graph.Value) {
	x, y := p.end.Node.In[0], p.end.Node.In[1]
	rows, cols := p.end.Dim(-2), p.end.Dim(-1)
	switch l, ok := p.views.Layout(p.end); {
	case ok && rows == queries && cols == keys && l.InOrder():
		return x, b.Transpose(y)
	case ok && rows == keys && cols == queries && l.Equal(transposed(p.end.Len()/rows/cols, rows, cols)):
		return b.Transpose(y), x
	}
	return nil, nil
}
