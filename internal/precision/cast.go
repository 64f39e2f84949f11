package precision

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/fp8"
)

// caster rewrites the operands of the sites that run in FP8. The builder gives equal casts one node.
type caster struct {
	*survey
	b     *graph.Builder
	lined map[lines]fp8.Tensor
	codes map[*graph.Value]bool // all that were made
}

// lines is a tensor of the new graph, with a scale for each line along one axis.
type lines struct {
	of   *graph.Value
	axis int
}

// inBlocks reports whether a site's operands are MXFP8. Attention has no such kernel.
func (s *survey) inBlocks(t *site) bool { return s.Blocks && t.node.Op != graph.Attention }

// reusable reports whether v is the user's own quantization, and has no blocks.
func reusable(v *graph.Value) bool {
	return viewed(v).Node.Op == graph.Dequantize && len(viewed(v).Node.Axes) == 0
}

func (t *site) rewritten() bool { return t != nil && t.kept == "" && !t.explicit() }

// summedAxis is the axis of v, which is operand i of a product, that the product sums over.
func summedAxis(v *graph.Value, i int) int { return v.Rank() - 1 - min(i, 1) }

func (c *caster) recipe(old *graph.Value) fp8.Recipe {
	return fp8.Recipe{Format: c.format(old), Strict: true}
}

func (c *caster) replace(n *graph.Node, in []*graph.Value) []*graph.Value {
	t := c.siteOf[n]
	if !t.rewritten() {
		return nil
	}
	if n.Op == graph.MatMul && !c.inBlocks(t) && c.backward(t) && (c.share(n, in, 0) || c.share(n, in, 1)) {
		return c.b.Copy(n, in).Out
	}
	for i, old := range n.In[:min(len(t.operands), len(in))] {
		switch {
		case c.inBlocks(t):
			in[i] = c.blocks(old, in[i], summedAxis(old, i))
		case reusable(old):
		case t.node.Op == graph.Attention:
			in[i] = c.heads(n, in, i)
		case c.byLines(t, i, old):
			in[i] = c.along(old, in[i], nil, summedAxis(old, i)).Dequantize(c.b)
		default:
			in[i] = c.perTensor(c.operand(old), in[i])
		}
	}
	return c.b.Copy(n, in).Out
}

// backward reports whether a site multiplies a gradient.
func (s *survey) backward(t *site) bool {
	return slices.ContainsFunc(t.operands, func(o operand) bool { return !s.forward[viewed(o.root)] })
}

// byLines reports whether v, operand i of a product, has a scale for each row or column of the result, so that
// an outlier harms no other. Any input may be a batch of samples, except one that is learned
// and meets an activation. That is cast in every step, and its one maximum is quicker to find.
func (s *survey) byLines(t *site, i int, v *graph.Value) bool {
	input, ok := s.input(v)
	_, meetsInput := s.input(t.operands[0].root)
	return !s.backward(t) && (i == 0 || meetsInput || !ok || !s.trained[input] || viewed(v).Rank() > 2)
}

// blocks returns v as MXFP8 gives it, with blocks along the axis that is summed over.
func (c *caster) blocks(old, v *graph.Value, axis int) *graph.Value {
	// As the last axis, so that the codes are born in the order that a product reads them.
	turn := func(x *graph.Value) *graph.Value { return x }
	if axis != v.Rank()-1 {
		turn = func(x *graph.Value) *graph.Value { return c.b.Transpose(x) }
	}
	t := c.recipe(old).Blocks(c.b, turn(v), v.Rank()-1)
	c.codes[t.Codes] = true
	return turn(t.Dequantize(c.b))
}

// perTensor returns v, which stands for o in the new graph, as codes with one scale give it.
func (c *caster) perTensor(o operand, v *graph.Value) *graph.Value {
	for range o.views {
		v = v.Node.In[0]
	}
	t := c.recipe(o.root).Current(c.b, v)
	c.codes[t.Codes] = true
	for _, n := range o.views {
		t.Codes = c.b.With(n.Op, *n.Attrs, t.Codes)
	}
	return t.Dequantize(c.b)
}

// heads returns operand i of an attention or of its gradient, as its codes give it. Each query has a
// scale, and so have the keys and the values of each head of each batch entry. Padding becomes zeros.
func (c *caster) heads(n *graph.Node, in []*graph.Value, i int) *graph.Value {
	v, axes := in[i], []int{2, 3}
	x := (&graph.Node{Attrs: n.Attrs, In: in}).Extras()
	lengths := x.Keys
	if i == 0 {
		axes, lengths = axes[1:], x.Queries
	}
	var used *graph.Value
	if lengths != nil {
		rows := graph.Type{DType: v.DType, Shape: graph.Shape{v.Dim(0), 1, v.Dim(2), 1}}
		ends := c.b.Reshape(c.b.Convert(lengths, v.DType), v.Dim(0), 1, 1, 1)
		used = c.b.Op(graph.Lt, c.b.Iota(rows, 2), c.b.Broadcast(ends, rows.Shape))
	}
	return c.along(n.In[i], v, used, axes...).Dequantize(c.b)
}

// along quantizes v so that only elements that differ in the given axes share a scale. If used is
// not nil, v counts as 0 wherever that is. The cast is of the tensor behind any transposition or broadcast.
func (c *caster) along(old, v, used *graph.Value, axes ...int) fp8.Tensor {
	switch n := v.Node; {
	case n.Op == graph.Transpose:
		before := make([]int, len(axes))
		for i, axis := range axes {
			before[i] = n.Axes[axis]
		}
		if slices.Sort(before); used != nil {
			used = c.untranspose(used, n)
		}
		return c.view(c.along(old, n.In[0], used, before...), n)
	case n.Op == graph.Broadcast && used == nil:
		return c.view(c.along(old, n.In[0], nil, axes...), n)
	case used != nil:
		v = c.b.Op(graph.Select, c.b.Broadcast(used, v.Shape), v, c.b.Fill(v.Type, 0))
	}
	t := c.recipe(old).Along(c.b, v, axes...)
	if c.codes[t.Codes] = true; len(axes) == 1 {
		c.lined[lines{v, axes[0]}] = t
	}
	return t
}

// known returns what along has made of v for one axis, if anything.
func (c *caster) known(v *graph.Value, axis int) (t fp8.Tensor, ok bool) {
	switch n := v.Node; n.Op {
	case graph.Transpose:
		axis = n.Axes[axis]
	case graph.Broadcast:
	default:
		t, ok = c.lined[lines{v, axis}]
		return t, ok
	}
	if t, ok = c.known(v.Node.In[0], axis); ok {
		t = c.view(t, v.Node)
	}
	return t, ok
}

// view applies the transposition or broadcast n to t.
func (c *caster) view(t fp8.Tensor, n *graph.Node) fp8.Tensor {
	if t.Codes = c.b.With(n.Op, *n.Attrs, t.Codes); n.Op == graph.Transpose {
		t.Descale = c.b.Transpose(t.Descale, n.Axes...)
	}
	return t
}

// untranspose undoes on x what the transposition n does.
func (c *caster) untranspose(x *graph.Value, n *graph.Node) *graph.Value {
	back := make([]int, len(n.Axes))
	for i, axis := range n.Axes {
		back[axis] = i
	}
	return c.b.Transpose(x, back...)
}

// share lets operand i of the backward product n be the codes that the forward pass made, if there
// are any. Their scales now vary along the sum, so they go into the gradient before that is cast. A row
// then counts by what it adds to the result, and an outlier whose gradient is 0 counts for nothing.
func (c *caster) share(n *graph.Node, in []*graph.Value, i int) bool {
	t, ok := c.known(in[i], summedAxis(in[i], 1-i))
	if !ok || reusable(n.In[1-i]) {
		return false
	}
	gradient := c.weighted(n.In[1-i], in[1-i], c.b.Transpose(t.Descale))
	in[i], in[1-i] = t.Codes, gradient.Dequantize(c.b)
	return true
}

// weighted quantizes v times factors, with one scale.
func (c *caster) weighted(old, v, factors *graph.Value) fp8.Tensor {
	if n := v.Node; n.Op == graph.Transpose {
		t := c.weighted(old, n.In[0], c.untranspose(factors, n))
		t.Codes = c.b.Transpose(t.Codes, n.Axes...)
		return t
	}
	t := c.recipe(old).Current(c.b, c.b.Op(graph.Mul, v, c.b.Broadcast(factors, v.Shape)))
	c.codes[t.Codes] = true
	return t
}
