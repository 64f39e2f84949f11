package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/recurrence"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// GLU fuses act(x·w0 + bias0) * (x·w1 + bias1).
var GLU = []*match.Rule{{Name: string(graph.DualGemmGLU), Match: match.OneOf(graph.Mul), Rewrite: glu, Explains: true}}

// affine describes a value as part of a matmul, reshaped, plus biases.
type affine struct {
	matmul   *graph.Value
	views    view.Chain // from the matmul to the value
	biases   []term
	nodes    []*graph.Node
	obstacle *graph.Node // an op on the way that the fused kernel cannot do
}

// term is a value that was added on the way, with the views that followed.
type term struct {
	value *graph.Value
	views view.Chain
}

// affinesOf lists the ways to read v as an affine: either operand of a sum may be the matmul.
func affinesOf(v *graph.Value, a affine, depth int) []affine {
	v, views := view.Peel(v, []graph.Op{graph.Reshape, graph.Transpose, graph.Slice})
	n := v.Node
	a.views, a.nodes = a.views.After(views...), slices.Concat(a.nodes, views, []*graph.Node{n})
	if n.Op == graph.MatMul {
		a.matmul = v
		return []affine{a}
	}
	if depth == 0 || n.Op != graph.Add && n.Op != graph.Mul && n.Op != graph.Div && n.Op != graph.Dropout {
		return nil
	}
	var found []affine
	for i, operand := range n.In {
		next := a
		if n.Op == graph.Add {
			next.biases = append(slices.Clip(a.biases), term{n.In[1-i], a.views})
		} else {
			next.obstacle = n
		}
		found = append(found, affinesOf(operand, next, depth-1)...)
	}
	return found
}

// operands returns the matrices whose matmul has the value's elements in order.
func (a affine) operands(b *graph.Builder) (x, y *graph.Value, ok bool) {
	x, y = a.matmul.Node.In[0], a.matmul.Node.In[1]
	l, ok := a.views.Layout(a.matmul)
	if !ok {
		return nil, nil, false
	}
	r, rows, cols := x.Rank(), a.matmul.Dim(-2), a.matmul.Dim(-1)
	batch := a.matmul.Len() / rows / cols
	each := l.Modes.Len() / batch
	for _, step := range []int{1, 2} { // a joined matmul is cut in halves, or into even and odd columns
		if n := each / rows; n > 0 && l.Offset+(n-1)*step < cols &&
			l.Equal(layout.Join(l.Offset, layout.Of(batch*rows, cols), layout.Of(n, step))) {
			return x, b.Slice(y, r-1, l.Offset, step, n), true
		}
		if n, first := each/cols, l.Offset/cols; n > 0 && first+(n-1)*step < rows &&
			l.Equal(layout.Join(first*cols, layout.Of(batch, rows*cols), layout.Of(n, step*cols), layout.Of(cols, 1))) {
			return b.Slice(x, r-2, first, step, n), y, true
		}
	}
	if l.Equal(transposed(batch, rows, cols)) {
		return b.Transpose(y), b.Transpose(x), true
	}
	return nil, nil, false
}

// weights is the operand of the whole matmul that the two sides do not share.
func (a affine) weights(sharesLeft bool) *graph.Value {
	if sharesLeft {
		return a.matmul.Node.In[1]
	}
	return a.matmul.Node.In[0]
}

// transposed is the layout of a batch of matrices with rows and columns swapped.
func transposed(batch, rows, cols int) layout.Affine {
	return layout.Join(0, layout.Of(batch, rows*cols), layout.Of(cols, 1), layout.Of(rows, cols))
}

func (a affine) bias(b *graph.Builder, t graph.Type) *graph.Value {
	if len(a.biases) == 0 {
		return b.Fill(t, 0)
	}
	sum := b.Fill(t, minusZero)
	for _, bias := range a.biases {
		sum = b.Op(graph.Add, sum, b.Reshape(bias.views.Apply(b, bias.value), t.Shape...))
	}
	return sum
}

// same reports whether two values are the same view of one tensor, however they were spelled.
func same(x, y *graph.Value) bool {
	xBase, xLayout := view.Of(x, view.All)
	yBase, yLayout := view.Of(y, view.All)
	return x.Equal(y.Type) && xBase == yBase && xLayout.Equal(yLayout)
}

// maxAffineDepth allows two biases, or a bias and a scale.
const maxAffineDepth = 2

func glu(m *match.Match) *graph.Value {
	factors, opened := factorsOf(m, nil)
	for i, f := range factors {
		gate, reshapes := view.Peel(f.value, view.Reshapes)
		if op := gate.Node.Op; f.divides || op != graph.Activate && op != graph.Sigmoid && op != graph.Tanh {
			continue
		}
		for _, gated := range affinesOf(gate.Node.In[0], affine{}, maxAffineDepth) {
			for j, other := range factors {
				if j == i || other.divides {
					continue
				}
				for _, up := range affinesOf(other.value, affine{}, maxAffineDepth) {
					if fused := dualGemm(m, gate.Node, gated, up); fused != nil {
						m.Absorb(slices.Concat(opened, reshapes, []*graph.Node{gate.Node}, up.nodes, gated.nodes)...)
						return times(m.B, m.B.Reshape(fused, m.Root.Shape...), without(factors, i, j))
					}
				}
			}
		}
	}
	return nil
}

// dualGemm returns act(gated) * up as one node, in the shape of the matmuls.
func dualGemm(m *match.Match, act *graph.Node, gated, up affine) *graph.Value {
	b := m.B
	x0, y0, ok0 := gated.operands(b)
	x1, y1, ok1 := up.operands(b)
	if !ok0 || !ok1 {
		return m.Decline("the two sides are not whole rows or columns of matmuls")
	}
	left, right := same(x0, x1) && y0.Equal(y1.Type), same(y0, y1) && x0.Equal(x1.Type)
	switch {
	case act.Op != graph.Activate && !left && !right:
		return nil
	case act.Op != graph.Activate && m.Uses(gated.weights(left)) >= recurrence.MinSteps: // a recurrence's gates stay in its cell
		return nil
	case act.Op == graph.Tanh:
		return m.Decline("the gate is tanh, not GELU, SiLU, ReLU or sigmoid")
	case !left && !right:
		return m.Decline("the two matmuls share no operand")
	case left && right:
		return m.Decline("the gate and the value are the same matmul")
	}
	for _, side := range []affine{gated, up} {
		if side.obstacle != nil {
			return m.Decline("%s stands between a matmul and the gate", match.Describe(side.obstacle))
		}
	}
	t := graph.Type{DType: x0.DType, Shape: x0.Shape.With(x0.Rank()-1, y0.Dim(-1))}
	attrs := *act.Attrs
	if act.Op == graph.Sigmoid {
		attrs.Act = graph.Logistic.Standard()
	}
	bias0, bias1 := gated.bias(b, t), up.bias(b, t)
	if left {
		return m.Fuse(b.Node(graph.DualGemmGLU, attrs, x0, y0, y1, bias0, bias1), "")
	}
	// The weights stand on the left, as in W·x.
	flip := func(v *graph.Value) *graph.Value { return b.Transpose(v) }
	return flip(m.Fuse(b.Node(graph.DualGemmGLU, attrs, flip(y0), flip(x0), flip(x1), flip(bias0), flip(bias1)), ""))
}
