package precision

import (
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/numerics/fp8"
)

// lines is a tensor of the new graph, with a scale for each line along one axis.
type lines struct {
	of   *graph.Value
	axis int
}

// byLines reports whether v, operand i of a matmul, has a scale for each row or column of the result, so that
// an outlier harms no other. Any input may be a batch of samples, except one that is learned
// and meets an activation. That is cast in every step, and its one maximum is quicker to find.
func (s *survey) byLines(t *site, i int, v *graph.Value) bool {
	if s.backward(t) {
		return !s.forward[viewed(v)] && !sumsSamples(t, i)
	}
	return i == 0 || !s.learned(v) || isMatrixInput(t.node.In[0])
}

// sumsSamples reports whether a matmul sums the rows of its operand i against an activation,
// as a weight's gradient does. Every row then reaches every result, and one scale will do.
func sumsSamples(t *site, i int) bool {
	v := t.node.In[min(i, 1)]
	return v.Rank() == 2 && transposed(v) == (i == 0) && !isMatrixInput(t.node.In[1-min(i, 1)])
}

func transposed(v *graph.Value) bool {
	return v.Node.Op == graph.Transpose && v.Node.Axes[v.Rank()-1] != v.Rank()-1
}

func isMatrixInput(v *graph.Value) bool {
	return viewed(v).Node.Op.Class() == graph.Source && viewed(v).Rank() <= 2
}

func (s *survey) learned(v *graph.Value) bool {
	i, ok := s.input(v)
	return ok && s.trained[i] && isMatrixInput(v)
}

// mixesRows reports whether a site may sum over the rows of an activation on its right, as attention's
// weights and a graph's adjacency matrix do. Their zeros hide some rows from each result.
func (s *survey) mixesRows(t *site) bool {
	if t.node.Op != graph.MatMul || s.backward(t) || reusable(t.node.In[0]) || reusable(t.node.In[1]) {
		return false
	}
	left, right := t.node.In[0], t.node.In[1]
	return !transposed(right) && !s.learned(left) && !isMatrixInput(right)
}

// balance moves a power of two from each column of a matmul's left operand to that row of the right
// one, so that every such row reaches the top of some column. An outlier then costs no result that hides it.
func (c *caster) balance(n *graph.Node, in []*graph.Value) {
	last := in[1].Rank() - 1
	for i, v := range in { // for the backward matmuls
		c.along(n.In[i], v, last)
	}
	r := fp8.Recipe{Format: graph.E4M3, RoundDown: true}
	level := c.times(in[1], r.CurrentScale(c.b, in[1], last-1))
	lift := r.CurrentScale(c.b, level, last)
	in[0], in[1] = c.times(in[0], c.b.Transpose(fp8.Inverse(c.b, lift))), c.times(in[1], lift)
}

func (c *caster) times(v, factors *graph.Value) *graph.Value {
	return c.b.Op(graph.Mul, v, c.b.Broadcast(factors, v.Shape))
}

// along quantizes v with a scale for each line along an axis. The cast is of the tensor behind any transposition or broadcast.
func (c *caster) along(old, v *graph.Value, axis int) fp8.Tensor {
	switch n := v.Node; n.Op {
	case graph.Transpose:
		return c.view(c.along(old, n.In[0], n.Axes[axis]), n)
	case graph.Broadcast:
		return c.view(c.along(old, n.In[0], axis), n)
	default:
		t := c.recipe(old).Along(c.b, v, axis)
		c.lined[lines{v, axis}] = t
		return t
	}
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

func (c *caster) has(v *graph.Value, axis int) bool {
	_, ok := c.known(v, axis)
	return ok
}

// view applies the transposition or broadcast n to t.
func (c *caster) view(t fp8.Tensor, n *graph.Node) fp8.Tensor {
	if t.Codes = c.b.With(n.Op, *n.Attrs, t.Codes); n.Op == graph.Transpose {
		t.Descale = c.b.Transpose(t.Descale, n.Axes...)
	}
	return t
}

// share lets operand i of the backward matmul n be the codes that the forward pass made, if there
// are any. Their scales now vary along the sum, so they go into the gradient before that is cast. A row
// then counts by what it adds to the result, and an outlier whose gradient is 0 counts for nothing.
func (c *caster) share(site *site, n *graph.Node, in []*graph.Value, i int) bool {
	t, ok := c.known(in[i], summedAxis(in[i], 1-i))
	if !ok || reusable(n.In[1-i]) {
		return false
	}
	var axes []int
	if c.byLines(site, 1-i, n.In[1-i]) {
		axes = []int{summedAxis(in[1-i], 1-i)}
	}
	gradient := c.weighted(n.In[1-i], in[1-i], c.b.Transpose(t.Descale), axes)
	in[i], in[1-i] = t.Codes, gradient.Dequantize(c.b)
	return true
}

// weighted quantizes v times factors, with a scale for each line along an axis if axes holds one, and otherwise with one.
func (c *caster) weighted(old, v, factors *graph.Value, axes []int) fp8.Tensor {
	switch n := v.Node; {
	case n.Op == graph.Transpose && axes != nil:
		return c.view(c.weighted(old, n.In[0], c.b.Untranspose(factors, n.Axes), []int{n.Axes[axes[0]]}), n)
	case n.Op == graph.Transpose:
		t := c.weighted(old, n.In[0], c.b.Untranspose(factors, n.Axes), nil)
		t.Codes = c.b.Transpose(t.Codes, n.Axes...)
		return t
	case axes != nil:
		return c.recipe(old).Along(c.b, c.times(v, factors), axes...)
	case factors.Dim(-1) == 1 && c.has(v, v.Rank()-1): // the amaxes of its rows give that of the whole
		rows := c.b.Scalar(graph.Min, c.times(fp8.Amax(c.b, v, v.Rank()-1), factors), math.MaxFloat32)
		return c.recipe(old).Scaled(c.b, c.times(v, factors), c.recipe(old).CurrentScale(c.b, rows))
	}
	return c.recipe(old).Current(c.b, c.times(v, factors))
}
