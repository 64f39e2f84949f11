package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// path leads from an attention's weights back towards its first matmul. It
// keeps the views apart from the arithmetic, which commutes with them.
type path struct {
	end   *graph.Value
	nodes []*graph.Node
	views view.Chain // from end to the weights

	drop       graph.Drop
	renumbered bool         // the dropout's elements are not in the order of the weights
	obstacle   *graph.Node  // an op on the way that the kernel cannot do
	axis       int          // of the softmax, in the shape of end
	sink       *graph.Value // a column that joins the softmax, repeated to the shape of the weights
	hops       []hop        // the arithmetic before the softmax, last first
}

// hop is an op on the scores.
type hop struct {
	*graph.Node
	operand int        // the one through which the scores come
	views   view.Chain // from its result to the weights
}

// other returns the second operand, or the only one.
func (h hop) other() *graph.Value { return h.In[len(h.In)-1-h.operand] }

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
	return p
}

// findSoftmax returns a path from v that ends at a softmax's operand, or nil.
func findSoftmax(b *graph.Builder, v *graph.Value, p path, depth int) *path {
	p = p.step(v)
	n := p.end.Node
	switch {
	case n.Op == graph.Softmax:
		p.end, p.axis = n.In[0], n.Axes[0]
		return &p
	case n.Op == graph.Slice:
		return p.pastSink(b)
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
		if found := findSoftmax(b, operand, p, depth-1); found != nil {
			return found
		}
	}
	return nil
}

// pastSink continues a path that ends at a slice, if that takes away a column
// which was joined to the scores for their softmax.
func (p path) pastSink(b *graph.Builder) *path {
	slice := p.end.Node
	softmax, after := view.Peel(slice.In[0], view.Reshapes)
	if softmax.Node.Op != graph.Softmax {
		return nil
	}
	joined, before := view.Peel(softmax.Node.In[0], view.Reshapes)
	concat, width := joined.Node, p.end.Dim(-1)+1
	alongRows := func(v *graph.Value) bool { return v.Dim(-1) == width && v.Node.Axes[0] == v.Rank()-1 }
	if concat.Op != graph.Concat || len(concat.In) != 2 || !alongRows(joined) || !alongRows(softmax) {
		return nil
	}
	p.axis = p.end.Rank() - 1
	first := slice.Start[p.axis]
	if first > 1 || concat.In[1-first].Dim(-1) != 1 {
		return nil
	}
	scores, sink := concat.In[first], concat.In[1-first]
	rows := joined.Len() / width
	if l, ok := (view.Chain{slice}).Layout(joined); !ok || !l.Equal(layout.Join(first, layout.Of(rows, width), layout.Of(width-1, 1))) {
		return nil
	}
	p.nodes = slices.Concat(p.nodes, after, []*graph.Node{softmax.Node}, before, []*graph.Node{concat})
	if reshaped := b.Reshape(scores, p.end.Shape...); reshaped != scores {
		p.views = p.views.After(reshaped.Node)
	}
	p.end, p.axis, p.sink = scores, scores.Rank()-1, p.views.Apply(b, b.Broadcast(sink, scores.Shape))
	return &p
}

// normalizesRows reports whether each row of the weights is one row of the softmax whose operand p ends at.
func (p path) normalizesRows(keys int) bool {
	l, ok := p.views.Layout(p.end)
	if !ok || p.end.Shape[p.axis] != keys {
		return false
	}
	_, row, ok := l.Modes.Split(keys)
	return ok && slices.Equal(row, layout.Of(keys, p.end.Shape.Strides()[p.axis]))
}

// pointwise reports whether op maps each element on its own, and can be generated into a kernel.
func pointwise(op graph.Op) bool { return op.Class() == graph.Elementwise || op == graph.Activate }

// toMatMuls returns the continuations of p that end at a matmul, shortest first.
func (p path) toMatMuls() (found []path) {
	todo := []path{p.step(p.end)}
	for i := 0; i < len(todo) && i < maxSteps; i++ {
		switch p, n := todo[i], todo[i].end.Node; {
		case n.Op == graph.MatMul:
			found = append(found, p)
		case n.Op == graph.Dropout:
			p.obstacle = n
			todo = append(todo, p.step(n.In[0]))
		case pointwise(n.Op):
			for j, operand := range n.In {
				if next := p; slices.Index(n.In, operand) == j {
					next.hops = append(slices.Clip(p.hops), hop{n, j, p.views})
					todo = append(todo, next.step(operand))
				}
			}
		}
	}
	return found
}

// operands returns q and k, each with one row for each position, if the
// matmul at the end of p has the weights' elements in order, or transposed.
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
