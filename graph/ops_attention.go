package graph

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

const (
	// Attention takes q [B, H, Sq, D], k [B, Hkv, Sk, D], v [B, Hkv, Sk, Dv], a
	// scalar scale, and a mask [B, H, Sq, Sk] that is a Fill of 0 where there is
	// none. It gives dropout(softmax(scale·q·kᵀ + mask))·v over the keys in
	// Attrs.Window, and each row's log-sum-exp [B, H, Sq, 1]. Query head h reads
	// KV head h/(H/Hkv). A row that sees no key gives 0.
	Attention Op = "attention"
	// AttentionGrad takes the operands of an Attention, its two results, and the
	// gradient of the first. It gives the gradients of q, k and v.
	AttentionGrad Op = "attention_grad"
)

func inferAttention(in []Type, a *Attrs) ([]Type, error) {
	q, k, v := in[0], in[1], in[2]
	if q.Rank() != 4 || k.Rank() != 4 || v.Rank() != 4 || !q.DType.IsFloat() || q.Dim(1)%k.Dim(1) != 0 ||
		!k.Equal(Type{q.DType, Shape{q.Dim(0), k.Dim(1), k.Dim(2), q.Dim(3)}}) || !v.Equal(Type{q.DType, k.Shape.With(3, v.Dim(3))}) {
		return nil, fmt.Errorf("want q [B,H,Sq,D], k [B,Hkv,Sk,D] and v [B,Hkv,Sk,Dv] with Hkv dividing H, got %v", in[:3])
	}
	scale, mask := Type{DType: q.DType}, Type{q.DType, q.Shape.With(3, k.Dim(2))}
	if !in[3].Equal(scale) || !in[4].Equal(mask) {
		return nil, fmt.Errorf("want a scale of type %v and a mask of type %v, got %v and %v", scale, mask, in[3], in[4])
	}
	return []Type{{q.DType, q.Shape.With(3, v.Dim(3))}, {q.DType, q.Shape.With(3, 1)}}, cmp.Or(a.Window.check(), a.Drop.check())
}

// repeatHeads gives each of the query heads its own copy of its KV head.
func (b *Builder) repeatHeads(x *Value, heads int) *Value {
	s := x.Shape
	groups := b.Broadcast(b.Reshape(x, s[0], s[1], 1, s[2], s[3]), Shape{s[0], s[1], heads / s[1], s[2], s[3]})
	return b.Reshape(groups, s.With(1, heads)...)
}

// scores returns the scaled and masked scores of an attention node.
func (b *Builder) scores(n *Node) *Value {
	q, k := n.In[0], n.In[1]
	s := b.Op(MatMul, q, b.Transpose(b.repeatHeads(k, q.Dim(1))))
	s = b.addBias(b.Op(Mul, s, b.Broadcast(n.In[3], s.Shape)), n.In[4])
	if n.Window == nil {
		return s
	}
	return b.Op(Select, b.visible(s.Type, n.Window), s, b.Fill(s.Type, math.Inf(-1)))
}

func (b *Builder) decomposeAttention(n *Node) []*Value {
	s := b.scores(n)
	weights := b.dropout(b.With(Softmax, Attrs{Axes: []int{3}}, s), n.Drop)
	shift, _, sum := b.exponentials(s, 3)
	return []*Value{b.Op(MatMul, weights, b.repeatHeads(n.In[2], s.Dim(1))), b.Op(Add, shift, b.Op(Log, sum))}
}

func (b *Builder) decomposeAttentionGrad(n *Node) []*Value {
	q, k, v, dOut := n.In[0], n.In[1], n.In[2], n.In[7]
	heads := q.Dim(1)
	sumGroups := func(x *Value) *Value {
		groups := b.Reshape(x, x.Dim(0), k.Dim(1), heads/k.Dim(1), x.Dim(2), x.Dim(3))
		return b.Reshape(b.Reduce(ReduceSum, groups, 2), x.Shape.With(1, k.Dim(1))...)
	}
	p := b.With(Softmax, Attrs{Axes: []int{3}}, b.scores(n))
	dp := b.dropout(b.Op(MatMul, dOut, b.Transpose(b.repeatHeads(v, heads))), n.Drop)
	ds := b.Op(Mul, b.Op(Mul, p, b.Op(Sub, dp, b.spread(ReduceSum, b.Op(Mul, dp, p), 3))), b.Broadcast(n.In[3], p.Shape))
	return []*Value{
		b.Op(MatMul, ds, b.repeatHeads(k, heads)),
		sumGroups(b.Op(MatMul, b.Transpose(ds), q)),
		sumGroups(b.Op(MatMul, b.Transpose(b.dropout(p, n.Drop)), dOut)),
	}
}

func (b *Builder) attentionGrad(n *Node, dy []*Value, need []bool) []*Value {
	if need[4] || dy[1] != nil { // a mask's gradient is as large as the scores anyway
		return b.gradByDecomposition(n, dy, need)
	}
	if !need[3] {
		return b.Node(AttentionGrad, n.Attrs, slices.Concat(n.In, n.Out, dy[:1])...).Out
	}
	// With the scale moved onto q, its gradient follows from q's.
	q, scale := n.In[0], b.Broadcast(n.In[3], n.In[0].Shape)
	operands := []*Value{b.Op(Mul, q, scale), n.In[1], n.In[2], b.Fill(n.In[3].Type, 1), n.In[4]}
	g := b.Node(AttentionGrad, n.Attrs, slices.Concat(operands, n.Out, dy[:1])...).Out
	return []*Value{b.Op(Mul, g[0], scale), g[1], g[2], b.Reshape(b.Reduce(ReduceSum, b.Op(Mul, g[0], q), 0, 1, 2, 3))}
}

func init() {
	defs[Attention] = &def{
		class: Composite, arity: 5, attrs: "window " + dropAttrs,
		infer: inferAttention, decompose: (*Builder).decomposeAttention, grad: (*Builder).attentionGrad,
	}
	defs[AttentionGrad] = &def{
		class: Composite, arity: 8, attrs: "window " + dropAttrs,
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			out, err := inferAttention(in, a)
			if err == nil && !slices.EqualFunc(in[5:], append(out, out[0]), Type.Equal) {
				err = fmt.Errorf("want the results %v and a gradient like the first, got %v", out, in[5:])
			}
			return in[:3], err
		},
		decompose: (*Builder).decomposeAttentionGrad,
	}
}
