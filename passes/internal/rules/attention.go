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
			if findSoftmax(m.B, m.Value("weights"), path{}, maxPath) == nil {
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

// attention returns weights·v as a fused node. added is a node on the way that is not part of the graph.
func attention(m *match.Match, weights, v *graph.Value, added *graph.Node) *graph.Value {
	top := findSoftmax(m.B, weights, path{}, maxPath)
	if top == nil {
		return nil
	}
	candidates := top.toMatMuls()
	if len(candidates) == 0 {
		return nil
	}
	queries, keys := weights.Dim(-2), weights.Dim(-1)
	if !top.normalizesRows(keys) {
		if added != nil { // an ordinary matmul with the result of a softmax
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
		return m.Decline("%s stands between the two matmuls", match.Describe(p.obstacle))
	case q == nil:
		return m.Decline("the scores are rearranged between the two matmuls")
	case p.renumbered:
		return m.Decline("the dropout numbers the weights in another order than the kernel")
	case p.sink != nil && view.Extent(p.sink)[weights.Rank()-2:].Len() > 1:
		return m.Decline("the sink differs from query to query")
	case tooWide(m, q, v):
		return nil
	}
	a, ok := arithmeticOf(m, p, weights.Type)
	if !ok {
		return m.Decline("different scores are combined between the two matmuls")
	}
	if m.Escapes() {
		return nil
	}
	a.generateBiases(m)
	q, onQ := unscaled(m, q)
	k, onK := unscaled(m, k)
	scale := times(m.B, m.B.Fill(graph.Type{DType: q.DType}, 1), slices.Concat(a.scales, onQ, onK))

	attrs, extras := graph.Attrs{Drop: p.drop}, graph.Extras{Sinks: p.sink, Score: a.function}
	window, mask := recoverWindow(m, a.masks, extras, queries, keys)
	h := arrangeHeads(m.B, weights.Shape, heads{q, k, v}, mask, p.sink)
	if attrs.Window = window; p.sink != nil {
		attrs.Extra, extras.Sinks = graph.Sinks, m.B.Reshape(perHead(m.B, p.sink, h.q.Dim(1)), h.q.Dim(1))
	}
	if a.function != nil {
		attrs.Extra, extras.Score = attrs.Extra|graph.Scored, reshapeFunction(m, a.function, h.scores())
	}
	out := m.Fuse(attend(m.B, h, scale, mask, attrs, extras))
	return m.B.Reshape(out, weights.Shape.With(weights.Rank()-1, v.Dim(-1))...)
}

// declaredAttention gives the mask of a ready-made node the same treatment.
func declaredAttention(m *match.Match) *graph.Value {
	n := m.Root.Node
	if m.Uses(n.Out[1]) > 0 { // a shifted mask would shift the log-sum-exp
		return nil
	}
	h, scale, given := heads{n.In[0], n.In[1], n.In[2]}, n.In[3], n.In[4]
	attrs, extras, mask := *n.Attrs, n.Extras(), operand{}
	masks := []addend{{term: term{value: given}}}
	switch x, uniform := given.Uniform(); {
	case uniform && x == 0:
	case extras.Queries != nil:
		mask = givenMask(m, n)
	default:
		if n.Window != nil {
			masks = slices.Insert(masks, 0, addend{term: term{value: windowMask(m.B, given.Type, n.Window)}})
		}
		attrs.Window, mask = recoverWindow(m, masks, extras, given.Dim(2), given.Dim(3))
	}
	fused, notes := attend(m.B, h, scale, mask, attrs, extras)
	if tooWide(m, h.q, h.v) { // its own gradient keeps sequences apart, and that of its decomposition would not
		return m.Settle(fused)
	}
	return m.Fuse(fused, notes)
}

// givenMask is the mask of an Attention node as one operand, with no window taken out of it.
func givenMask(m *match.Match, n *graph.Node) operand {
	b, x, mask := m.B, n.Extras(), n.In[4]
	// Moving a bias that a batch shares would copy it for each sequence, and a small one swallows no score.
	const small = 1 << 8
	shared := x.Queries != nil && view.Extent(mask)[0] < mask.Dim(0)
	o := operand{terms: []maskTerm{{value: mask}}, fixed: x.Sinks != nil || shared && m.Inputs.Bound(mask) <= small}
	if x.Queries != nil || n.Window != nil {
		o.seen = func(t graph.Type) *graph.Value {
			oneHead := graph.Type{DType: t.DType, Shape: t.Shape.With(1, 1)}
			if x.Queries == nil {
				oneHead.Shape[0] = 1
			}
			return b.Broadcast(b.Seen(oneHead, n.Attrs, x), t.Shape)
		}
	}
	return o
}

// attend returns an Attention node, and what the report says of it besides its attributes.
func attend(b *graph.Builder, h heads, scale *graph.Value, mask operand, attrs graph.Attrs, extras graph.Extras) (*graph.Node, string) {
	notes := fmt.Sprintf(" heads=%d/%d", h.q.Dim(1), h.k.Dim(1))
	if len(mask.terms) > 0 {
		notes += " mask=operand"
	}
	in := append([]*graph.Value{h.q, h.k, h.v, scale, mask.build(b, h.scores())}, extras.Operands()...)
	return b.Node(graph.Attention, attrs, in...), notes
}

func tooWide(m *match.Match, q, v *graph.Value) bool {
	size := max(q.Dim(-1), v.Dim(-1))
	if size > graph.MaxHeadSize {
		m.Decline("the head size is %d, and the kernel holds at most %d", size, graph.MaxHeadSize)
	}
	return size > graph.MaxHeadSize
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
