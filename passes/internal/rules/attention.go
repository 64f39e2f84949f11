package rules

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Attention keeps the score matrix of softmax(scale·q·kᵀ + mask)·v out of memory.
var Attention = []*match.Rule{
	{Name: string(graph.Attention), Match: match.Op(graph.MatMul, match.Any("weights"), match.Any("v")), Explains: true,
		Rewrite: func(m *match.Match) *graph.Value { return attention(m, m.Value("weights"), m.Value("v"), nil) }},
	// The same, transposed: vᵀ·weightsᵀ.
	{Name: string(graph.Attention), Match: match.Op(graph.MatMul, match.Any("v"), match.Any("weights")), Explains: true,
		Rewrite: func(m *match.Match) *graph.Value {
			if findSoftmax(m.Value("weights"), path{}, maxPath) == nil {
				return nil
			}
			weights := m.B.Transpose(m.Value("weights"))
			if out := attention(m, weights, m.B.Transpose(m.Value("v")), weights.Node); out != nil {
				return m.B.Transpose(out)
			}
			return nil
		}},
	{Name: string(graph.Attention), Match: match.OneOf(graph.Attention), Rewrite: declaredAttention, Explains: true},
}

// maxHead is the widest head that the kernels hold.
const maxHead = 256

// attention returns weights·v as a fused node. added is a node on the way that is not part of the graph.
func attention(m *match.Match, weights, v *graph.Value, added *graph.Node) *graph.Value {
	top := findSoftmax(weights, path{}, maxPath)
	if top == nil {
		return nil
	}
	softmax := top.end.Node
	candidates := findScores(m.B, softmax.In[0], *top)
	if len(candidates) == 0 {
		return nil
	}
	queries, keys := weights.Dim(-2), weights.Dim(-1)
	if !normalizesRows(*top, keys) {
		if added != nil { // an ordinary product with the result of a softmax
			return nil
		}
		return m.Decline("the softmax is not over the keys")
	}
	var p path
	var q, k *graph.Value
	for _, p = range candidates {
		if q, k = p.operands(m.B, queries, keys); q != nil && p.obstacle == nil {
			break
		}
	}
	m.Absorb(slices.DeleteFunc(p.nodes, func(n *graph.Node) bool { return n == added })...)
	switch {
	case p.obstacle != nil:
		return m.Decline("%s stands between the two products", match.Describe(p.obstacle))
	case q == nil:
		return m.Decline("the scores are rearranged between the two products")
	case p.renumbered:
		return m.Decline("the dropout numbers the weights in another order than the kernel")
	case tooWide(m, q, v), m.Escapes():
		return nil
	}

	scales := make([]factor, len(p.scales))
	for i, f := range p.scales {
		if scales[i] = (factor{scalarOf(m, f.value), f.divides}); scales[i].value == nil {
			return m.Decline("the scores are scaled by %s, which is not one number", match.Describe(f.value.Node))
		}
	}
	masks := masksOf(m, p.masks, scales)
	q, onQ := unscaled(m, q)
	k, onK := unscaled(m, k)
	scale := times(m.B, m.B.Fill(graph.Type{DType: q.DType}, 1), slices.Concat(scales, onQ, onK))

	window, operand := recoverWindow(m, masks, queries, keys)
	h := arrangeHeads(m.B, weights.Shape, q, k, v, operand)
	out := m.Fuse(attend(m.B, h, scale, operand, graph.Attrs{Window: window, Drop: p.drop}))
	return m.B.Reshape(out, weights.Shape.With(weights.Rank()-1, v.Dim(-1))...)
}

// declaredAttention gives the mask of a ready-made node the same treatment.
func declaredAttention(m *match.Match) *graph.Value {
	n := m.Root.Node
	if m.Uses(n.Out[1]) > 0 { // a shifted mask would shift the log-sum-exp
		return nil
	}
	h, scale, given := heads{n.In[0], n.In[1], n.In[2]}, n.In[3], n.In[4]
	attrs, rest := n.Attrs, operand{}
	if masks := masksOf(m, []addend{{term: term{value: given}}}, nil); len(masks) > 0 {
		if n.Window != nil {
			masks = append(masksOf(m, []addend{{term: term{value: windowMask(m.B, given.Type, n.Window)}}}, nil), masks...)
		}
		attrs.Window, rest = recoverWindow(m, masks, given.Dim(2), given.Dim(3))
	}
	fused, notes := attend(m.B, h, scale, rest, attrs)
	if tooWide(m, h.q, h.v) {
		return m.B.Decompose(fused, fused.In)[0]
	}
	return m.Fuse(fused, notes)
}

// attend returns an Attention node, and what the report says of it besides its attributes.
func attend(b *graph.Builder, h heads, scale *graph.Value, mask operand, attrs graph.Attrs) (*graph.Node, string) {
	notes := fmt.Sprintf(" heads=%d/%d", h.q.Dim(1), h.k.Dim(1))
	if len(mask.terms) > 0 {
		notes += " mask=operand"
	}
	scores := graph.Type{DType: h.q.DType, Shape: h.q.Shape.With(3, h.k.Dim(2))}
	return b.Node(graph.Attention, attrs, h.q, h.k, h.v, scale, mask.build(b, scores)), notes
}

func tooWide(m *match.Match, q, v *graph.Value) bool {
	size := max(q.Dim(-1), v.Dim(-1))
	if size > maxHead {
		m.Decline("the head size is %d, and the kernel holds at most %d", size, maxHead)
	}
	return size > maxHead
}

// normalizesRows reports whether each row of the weights is one row of the softmax at the end of p.
func normalizesRows(p path, keys int) bool {
	axis := p.end.Node.Axes[0]
	l, ok := p.views.Layout(p.end)
	if !ok || p.end.Shape[axis] != keys {
		return false
	}
	_, row, ok := l.Dims.Split(keys)
	return ok && slices.Equal(row, view.Axis(keys, p.end.Shape.Strides()[axis]).Merged())
}

// scalarOf returns the scalar that all of v's elements equal, or nil.
func scalarOf(m *match.Match, v *graph.Value) *graph.Value {
	if x, ok := v.Uniform(); ok {
		return m.B.Fill(graph.Type{DType: v.DType}, x)
	}
	if extent := view.Extent(v); extent.Len() == 1 {
		return m.B.Reshape(view.Narrow(m.B, v, extent))
	}
	if !m.Inputs.AllEqual(v) {
		return nil
	}
	return m.B.Reshape(m.B.Slice(m.B.Reshape(v, v.Len()), 0, 0, 1, 1))
}

// unscaled strips scalar factors from q or k, which saves a pass over it.
func unscaled(m *match.Match, v *graph.Value) (*graph.Value, []factor) {
	base, views := view.Peel(v, view.Repetitions)
	n := base.Node
	if n.Op != graph.Mul && n.Op != graph.Div || m.SoleUser(base) == nil ||
		slices.ContainsFunc(views, func(n *graph.Node) bool { return m.Uses(n.Out[0]) > 1 }) {
		return v, nil
	}
	x, scale := n.In[0], n.In[1]
	if n.Op == graph.Mul && view.Extent(scale).Len() > 1 {
		x, scale = scale, x
	}
	if view.Extent(scale).Len() > 1 {
		return v, nil
	}
	return views.Apply(m.B, x), []factor{{scalarOf(m, scale), n.Op == graph.Div}}
}
