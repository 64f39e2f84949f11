package precision

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/numerics/fp8"
)

// caster rewrites the operands of the sites that run in FP8. The builder gives equal casts one node.
type caster struct {
	*survey
	b     *graph.Builder
	lined map[lines]fp8.Tensor
}

// inBlocks reports whether a site's operands are MXFP8. Attention has no such kernel.
func (s *survey) inBlocks(t *site) bool { return s.Blocks && t.node.Op != graph.Attention }

// reusable reports whether v is the user's own quantization, and has no blocks.
func reusable(v *graph.Value) bool {
	return explicit(v) && len(viewed(v).Node.Axes) == 0
}

func (t *site) rewritten() bool { return t != nil && t.kept == "" && !t.explicit() }

// summedAxis is the axis of v, which is operand i of a matmul, that the matmul sums over.
func summedAxis(v *graph.Value, i int) int { return v.Rank() - 1 - min(i, 1) }

func (c *caster) recipe(old *graph.Value) fp8.Recipe {
	return fp8.Recipe{Format: c.format(old), Strict: true}
}

func (c *caster) replace(n *graph.Node, in []*graph.Value) []*graph.Value {
	t := c.siteOf[n]
	if !t.rewritten() {
		return nil
	}
	if n.Op == graph.MatMul && !c.inBlocks(t) && c.backward(t) && (c.share(t, n, in, 0) || c.share(t, n, in, 1)) {
		return c.b.Copy(n, in).Out
	}
	if c.mixesRows(t) {
		c.balance(n, in)
	}
	for i, old := range n.In[:min(len(t.operands), len(in))] {
		switch {
		case c.inBlocks(t):
			in[i] = c.blocks(old, in[i], summedAxis(old, i))
		case reusable(old):
		case t.node.Op == graph.Attention:
			in[i] = c.heads(old, in[i], i).Dequantize(c.b)
		case c.byLines(t, i, old) || c.has(in[i], summedAxis(old, i)):
			in[i] = c.along(old, in[i], summedAxis(old, i)).Dequantize(c.b)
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

// blocks returns v as MXFP8 gives it, with blocks along the axis that is summed over.
func (c *caster) blocks(old, v *graph.Value, axis int) *graph.Value {
	// As the last axis, so that the codes are born in the order that a matmul reads them.
	transpose := func(x *graph.Value) *graph.Value { return x }
	if axis != v.Rank()-1 {
		transpose = func(x *graph.Value) *graph.Value { return c.b.Transpose(x) }
	}
	t := c.recipe(old).Blocks(c.b, transpose(v), v.Rank()-1)
	return transpose(t.Dequantize(c.b))
}

// perTensor returns v, which stands for o in the new graph, as codes with one scale give it.
func (c *caster) perTensor(o operand, v *graph.Value) *graph.Value {
	for range o.views {
		v = v.Node.In[0]
	}
	t := c.recipe(o.root).Current(c.b, v)
	t.Codes = o.views.Apply(c.b, t.Codes)
	return t.Dequantize(c.b)
}

// heads returns operand i of an attention or of its gradient, as its codes give it. Each row has a scale, so that none
// costs another its accuracy. Those of keys and values are powers of two, which a kernel can trade for one a head without rounding again.
func (c *caster) heads(old, v *graph.Value, i int) fp8.Tensor {
	switch n := v.Node; {
	case i == 0:
		return c.along(old, v, v.Rank()-1)
	case n.Op == graph.Transpose && n.Axes[v.Rank()-1] == v.Rank()-1, n.Op == graph.Broadcast && n.In[0].Dim(-1) == v.Dim(-1):
		return c.view(c.heads(old, n.In[0], i), n)
	}
	return fp8.QuantizeRows(c.b, v)
}
