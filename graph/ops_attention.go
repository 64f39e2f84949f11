package graph

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

const (
	// Attention takes q [B, H, Sq, D], k [B, Hkv, Sk, D], v [B, Hkv, Sk, Dv], a
	// scalar scale, a mask [B, H, Sq, Sk] that is a Fill of 0 where there is none,
	// and then the Extras that Attrs.Extra names. It gives
	// dropout(softmax(scale·q·kᵀ + mask))·v over the keys in Attrs.Window, and each
	// row's log-sum-exp [B, H, Sq, 1]. Query head h reads KV head h/(H/Hkv). A row
	// that sees no key gives 0. With sequences, nothing that a row does not see reaches it, NaN included.
	//
	// One shard of a larger attention draws that one's dropout mask: its weights are
	// the block of shape Attrs.Part, at Start, of a tensor of Attrs.Type whose last axis is the keys.
	Attention Op = "attention"
	// AttentionGrad takes the first five operands of an Attention, its two results,
	// the gradient of the first, and its Extras. It gives the gradients of q, k and
	// v, and with MaskGrad that of the mask.
	AttentionGrad Op = "attention_grad"
)

// MaxHeadSize is the widest head that attention's kernels hold.
const MaxHeadSize = 256

// WideAttention reports whether n is an Attention or AttentionGrad that must be decomposed to run.
func (n *Node) WideAttention() bool {
	return (n.Op == Attention || n.Op == AttentionGrad) && max(n.In[0].Dim(3), n.In[2].Dim(3)) > MaxHeadSize
}

// The operands that Attention and AttentionGrad have before their Extras.
const attentionArity, attentionGradArity = 5, 8

func inferAttention(in []Type, a *Attrs, arity int) ([]Type, error) {
	if want := arity + a.Extra.operands(); len(in) != want {
		return nil, fmt.Errorf("want %d operands, got %d", want, len(in))
	}
	q, k, v := in[0], in[1], in[2]
	if q.Rank() != 4 || k.Rank() != 4 || v.Rank() != 4 || !q.DType.IsFloat() || q.Dim(1)%k.Dim(1) != 0 ||
		!k.Equal(Type{q.DType, Shape{q.Dim(0), k.Dim(1), k.Dim(2), q.Dim(3)}}) || !v.Equal(Type{q.DType, k.Shape.With(3, v.Dim(3))}) {
		return nil, fmt.Errorf("want q [B,H,Sq,D], k [B,Hkv,Sk,D] and v [B,Hkv,Sk,Dv] with Hkv dividing H, got %v", in[:3])
	}
	scale, mask := Type{DType: q.DType}, Type{q.DType, q.Shape.With(3, k.Dim(2))}
	if !in[3].Equal(scale) || !in[4].Equal(mask) {
		return nil, fmt.Errorf("want a scale of type %v and a mask of type %v, got %v and %v", scale, mask, in[3], in[4])
	}
	return []Type{{q.DType, q.Shape.With(3, v.Dim(3))}, {q.DType, q.Shape.With(3, 1)}},
		cmp.Or(a.Window.check(), a.Drop.check(), checkPart(mask, a), a.Extra.check(in[arity:], mask, arity == attentionGradArity))
}

// block describes the Part of an attention as a Slice.
func (a *Attrs) block() Attrs {
	return Attrs{Type: Type{a.Type.DType, a.Part}, Start: a.Start, Step: slices.Repeat([]int{1}, len(a.Part))}
}

func checkPart(weights Type, a *Attrs) error {
	if a.Part == nil && a.Start == nil && a.Type.DType == 0 {
		return nil
	}
	block := a.block()
	if err := cmp.Or(a.Type.check(), block.Type.check(), checkSlice(a.Type, block.Type, &block)); err != nil {
		return err
	}
	if t := block.Type; t.Rank() == 0 || t.DType != weights.DType || t.Len() != weights.Len() || t.Dim(-1) != weights.Dim(-1) {
		return fmt.Errorf("the part %v does not hold the weights %v", t, weights)
	}
	return nil
}

// dropWeights applies the dropout of an attention node.
func (b *Builder) dropWeights(x *Value, n *Node) *Value {
	if n.Part == nil || !n.Drop.Random() {
		return b.dropout(x, n.Drop)
	}
	whole := b.With(Keep, Attrs{Type: n.Type, Drop: Drop{P: n.Drop.P, Ordinal: n.Drop.Ordinal}})
	return b.where(b.Reshape(b.With(Slice, n.block(), whole), x.Shape...), b.Scalar(Mul, x, n.Drop.Scale()))
}

// repeatHeads gives each of the query heads its own copy of its KV head.
func (b *Builder) repeatHeads(x *Value, heads int) *Value {
	s := x.Shape
	groups := b.Broadcast(b.Reshape(x, s[0], s[1], 1, s[2], s[3]), Shape{s[0], s[1], heads / s[1], s[2], s[3]})
	return b.Reshape(groups, s.With(1, heads)...)
}

// scaledScores returns scale·q·kᵀ for an attention node.
func (b *Builder) scaledScores(n *Node) *Value {
	q, k := n.In[0], n.In[1]
	s := b.Op(MatMul, q, b.Transpose(b.repeatHeads(k, q.Dim(1))))
	return b.Op(Mul, s, b.Broadcast(n.In[3], s.Shape))
}

// weights returns the softmax of an attention node, and each row's log-sum-exp.
func (b *Builder) weights(n *Node) (weights, lse *Value) {
	s, x := b.scaledScores(n), n.Extras()
	if x.Score != nil {
		s = b.withScores(x.Score, s)
	}
	s = b.addBias(s, n.In[4])
	if n.Window != nil || x.Queries != nil {
		s = b.Op(Select, b.Seen(s.Type, n.Attrs, x), s, b.Fill(s.Type, math.Inf(-1)))
	}
	keys := s.Dim(3)
	if x.Sinks != nil {
		s = b.Concat(3, s, b.Broadcast(b.Reshape(x.Sinks, 1, s.Dim(1), 1, 1), s.Shape.With(3, 1)))
	}
	shift, _, sum := b.exponentials(s, 3)
	return b.Slice(b.With(Softmax, Attrs{Axes: []int{3}}, s), 3, 0, 1, keys), b.Op(Add, shift, b.Op(Log, sum))
}

func (b *Builder) decomposeAttention(n *Node) []*Value {
	p, lse := b.weights(n)
	return []*Value{b.isolate(n).overKeys(b.dropWeights(p, n), b.repeatHeads(n.In[2], p.Dim(1))), lse}
}

func (b *Builder) decomposeAttentionGrad(n *Node) []*Value {
	q, k, v, dOut := n.In[0], n.In[1], n.In[2], n.In[7]
	heads := q.Dim(1)
	sumGroups := func(x *Value) *Value {
		groups := b.Reshape(x, x.Dim(0), k.Dim(1), heads/k.Dim(1), x.Dim(2), x.Dim(3))
		return b.Reshape(b.Reduce(ReduceSum, groups, 2), x.Shape.With(1, k.Dim(1))...)
	}
	p, _ := b.weights(n)
	apart := b.isolate(n)
	dp := apart.hide(b.dropWeights(b.Op(MatMul, dOut, b.Transpose(b.repeatHeads(v, heads))), n))
	dMask := apart.hide(b.Op(Mul, p, b.Op(Sub, dp, b.spread(ReduceSum, b.Op(Mul, dp, p), 3))))
	ds := b.Op(Mul, dMask, b.Broadcast(n.In[3], p.Shape))
	if slope := n.Extras().Slope; slope != nil {
		ds = b.where(p, b.Op(Mul, ds, b.withScores(slope, b.scaledScores(n))))
	}
	return []*Value{
		apart.overKeys(ds, b.repeatHeads(k, heads)),
		sumGroups(apart.overQueries(ds, q)),
		sumGroups(apart.overQueries(b.dropWeights(p, n), dOut)),
		dMask,
	}[:len(n.Out)]
}

func (b *Builder) attentionGrad(n *Node, dy []*Value, need []bool) []*Value {
	if dy[1] != nil { // only a second derivative goes through the log-sum-exp
		return b.gradByDecomposition(n, dy, need)
	}
	operands, a, x := slices.Concat(n.In[:attentionArity], n.Out, dy[:1], n.In[attentionArity:]), *n.Attrs, n.Extras()
	q, scale := n.In[0], b.Broadcast(n.In[3], n.In[0].Shape)
	if need[3] { // with the scale moved onto q, its gradient follows from q's
		operands[0], operands[3] = b.Op(Mul, q, scale), b.Fill(n.In[3].Type, 1)
	}
	if x.Score != nil {
		a.Extra, operands = a.Extra|Sloped, append(operands, b.scoreSlope(x.Score))
	}
	if need[4] {
		a.Extra |= MaskGrad
	}
	g := b.Node(AttentionGrad, a, operands...).Out
	if n.In[1].Dim(2) == 1 {
		// One key's score has a gradient of two equal terms. They cancel here, but a kernel takes one from the rounded result.
		g = b.decomposeAttentionGrad(g[0].Node)
	}
	grads := make([]*Value, len(n.In))
	copy(grads, g[:3])
	// times multiplies a result, which is 0 in padding, by an operand, which may be NaN there.
	times := func(result, operand *Value) *Value {
		if x.Queries != nil {
			operand = b.where(result, operand)
		}
		return b.Op(Mul, result, operand)
	}
	if need[3] {
		grads[0], grads[3] = b.Op(Mul, g[0], scale), b.Reshape(b.Reduce(ReduceSum, times(g[0], q), 0, 1, 2, 3))
	}
	if need[4] {
		grads[4] = g[3]
	}
	if x.Sinks != nil {
		lse := n.Out[1]
		share := b.Op(Exp, b.Op(Sub, b.Broadcast(b.Reshape(x.Sinks, 1, lse.Dim(1), 1, 1), lse.Shape), b.Scalar(Max, lse, lowest(lse.DType))))
		lost := b.Op(Mul, share, b.Reduce(ReduceSum, times(n.Out[0], dy[0]), 3))
		grads[attentionArity+(a.Extra&(Padded|Packed)).operands()] = b.Op(Neg, b.Reshape(b.Reduce(ReduceSum, lost, 0, 2), x.Sinks.Shape...))
	}
	return grads
}

// shardAttention lets ranks split the batch, the KV heads, the heads of a group
// and the queries. Keys as many as the queries are split with them, and each
// rank must then fetch the others that its window reaches.
func shardAttention(n *Node) *mesh.Rule {
	if n.Part != nil {
		return nil
	}
	q, k, v := n.In[0], n.In[1], n.In[2]
	batch, heads, group := factor(1, q.Dim(0)), factor(2, k.Dim(1)), factor(3, q.Dim(1)/k.Dim(1))
	queries, keys := factor(4, q.Dim(2)), whole(k.Dim(2))
	if n.Extra&(Packed|BottomRight) != 0 { // where a query's window lies is known only at run time
		queries.Label = mesh.Whole
	} else if keys.Size == queries.Size {
		keys = queries
	}
	perQuery := func(cols int) factors { return factors{batch, heads, group, queries, whole(cols)} }
	scores, results := perQuery(k.Dim(2)), []factors{perQuery(v.Dim(3)), perQuery(1)}
	rule := &mesh.Rule{Out: results, Range: queries.Label, In: []factors{
		perQuery(q.Dim(3)), {batch, heads, keys, whole(k.Dim(3))}, {batch, heads, keys, whole(v.Dim(3))}, nil, scores,
	}}
	if n.Op == AttentionGrad {
		rule.Out = append(rule.In[:3:3], scores)[:len(n.Out)]
		rule.In = slices.Concat(rule.In, results, results[:1])
	}
	switch {
	case n.Extra&Padded != 0:
		rule.In = append(rule.In, factors{batch}, factors{batch})
	case n.Extra&Packed != 0:
		offsets := byAxis(n.Extras().Queries, 0)
		rule.In = append(rule.In, offsets, offsets)
	}
	if n.Extra&Sinks != 0 {
		rule.In = append(rule.In, factors{heads, group})
	}
	rule.In = append(rule.In, slices.Repeat([]factors{scores}, len(n.In)-len(rule.In))...)
	return rule
}

func init() {
	defs[Attention] = &def{
		class: Composite, traits: Fused | Multiplies | Attends | Nonlinear, arity: -1, attrs: "type start part window extra " + dropAttrs,
		infer:     func(in []Type, a *Attrs) ([]Type, error) { return inferAttention(in, a, attentionArity) },
		decompose: (*Builder).decomposeAttention, grad: (*Builder).attentionGrad, shard: shardAttention,
	}
	defs[AttentionGrad] = &def{
		class: Composite, traits: Multiplies | Attends | Nonlinear, arity: -1, attrs: "type start part window extra " + dropAttrs,
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			out, err := inferAttention(in, a, attentionGradArity)
			if err != nil {
				return nil, err
			}
			if given := in[attentionArity:attentionGradArity]; !slices.EqualFunc(given, append(out, out[0]), Type.Equal) {
				return nil, fmt.Errorf("want the results %v and a gradient like the first, got %v", out, given)
			}
			if a.Extra&MaskGrad != 0 {
				return append(in[:3:3], in[4]), nil
			}
			return in[:3], nil
		},
		decompose: (*Builder).decomposeAttentionGrad, shard: shardAttention,
	}
}
