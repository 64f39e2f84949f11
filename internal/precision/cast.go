package precision

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/fp8"
)

// historyLen is the number of runs whose maxima decide a delayed scale.
const historyLen = 1024

// caster rewrites the operands of the sites that run in FP8.
type caster struct {
	*survey
	b       *graph.Builder
	casts   map[*graph.Value]fp8.Tensor // with one scale, by the root in the old graph
	codes   map[*graph.Value]bool       // all that were made
	delayed []*delayed
	states  []graph.Tensor
}

// delayed is the state of all the tensors of one format whose scaling is delayed.
type delayed struct {
	fp8.Recipe
	places         map[*graph.Value]int // by the root in the old graph
	maxima         []*graph.Value
	history, scale *graph.Value
}

// inBlocks reports whether a site's operands are MXFP8. Attention has no such kernel.
func (s *survey) inBlocks(t *site) bool { return s.Scaling == Blocks && t.node.Op != graph.Attention }

// delays reports whether v is scaled by the maxima of earlier runs. A steady input is not cast in every run.
func (s *survey) delays(v *graph.Value) bool {
	return s.Scaling == Delayed && !s.steady(v) && !reusable(v)
}

// reusable reports whether v is the user's own quantization, with one scale.
func reusable(v *graph.Value) bool {
	return viewed(v).Node.Op == graph.Dequantize && len(viewed(v).Node.Axes) == 0
}

func (t *site) rewritten() bool { return t != nil && t.kept == "" && !t.explicit() }

// openState adds the inputs that delayed scaling keeps from run to run.
func (c *caster) openState() {
	for _, format := range []graph.DType{graph.E4M3, graph.E5M2} {
		d := &delayed{Recipe: fp8.Recipe{Format: format}, places: map[*graph.Value]int{}}
		for _, t := range c.sites {
			for _, o := range t.operands {
				if _, placed := d.places[o.root]; !placed && t.rewritten() && c.delays(o.root) && c.format(o.root) == format {
					d.places[o.root] = len(d.places)
				}
			}
		}
		if n := len(d.places); n > 0 {
			d.history, d.scale = c.state("amax history", 0, n, historyLen), c.state("delayed scales", 1, n)
			d.maxima, c.delayed = make([]*graph.Value, n), append(c.delayed, d)
		}
	}
}

func (c *caster) state(name string, first float64, shape ...int) *graph.Value {
	t := graph.Type{DType: graph.F32, Shape: shape}
	c.states = append(c.states, graph.NewTensor(t, slices.Repeat([]float64{first}, t.Len())))
	c.b.Names = []string{name}
	defer func() { c.b.Names = nil }()
	return c.b.Input(t)
}

// closeState returns the next value of each input that openState added.
func (c *caster) closeState() (next []*graph.Value) {
	for _, d := range c.delayed {
		history, scale := d.Record(c.b, d.history, d.scale, c.b.Concat(0, d.maxima...))
		next = append(next, history, scale)
	}
	return next
}

func (c *caster) replace(n *graph.Node, in []*graph.Value) []*graph.Value {
	t := c.siteOf[n]
	if !t.rewritten() {
		return nil
	}
	for i, old := range n.In[:min(len(t.operands), len(in))] {
		if c.inBlocks(t) {
			in[i] = c.blocks(old, in[i], old.Rank()-1-min(i, 1))
		} else {
			in[i] = c.perTensor(c.operand(old), in[i])
		}
	}
	return c.b.Copy(n, in).Out
}

// blocks returns v as MXFP8 gives it, with blocks along the axis that is summed over.
func (c *caster) blocks(old, v *graph.Value, axis int) *graph.Value {
	// As the last axis, so that the codes are born in the order that a product reads them.
	turn := func(x *graph.Value) *graph.Value { return x }
	if axis != v.Rank()-1 {
		turn = func(x *graph.Value) *graph.Value { return c.b.Transpose(x) }
	}
	t := fp8.Recipe{Format: c.format(old)}.Blocks(c.b, turn(v), v.Rank()-1)
	c.codes[t.Codes] = true
	return turn(t.Dequantize(c.b))
}

// perTensor returns v, which stands for o in the new graph, as its codes give it.
func (c *caster) perTensor(o operand, v *graph.Value) *graph.Value {
	if reusable(o.root) {
		return v
	}
	t, known := c.casts[o.root]
	if !known {
		for range o.views {
			v = v.Node.In[0]
		}
		t = c.quantize(o.root, v)
		c.casts[o.root], c.codes[t.Codes] = t, true
	}
	for _, n := range o.views {
		t.Codes = c.b.With(n.Op, *n.Attrs, t.Codes)
	}
	return t.Dequantize(c.b)
}

func (c *caster) quantize(old, v *graph.Value) fp8.Tensor {
	for _, d := range c.delayed {
		if i, ok := d.places[old]; ok {
			d.maxima[i] = c.b.Op(graph.AbsMax, v)
			return d.Scaled(c.b, v, c.b.Slice(d.scale, 0, i, 1, 1))
		}
	}
	return fp8.Recipe{Format: c.format(old)}.Current(c.b, v)
}
