package rules

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// arithmetic is all that happens between an attention's first matmul and its
// softmax: function(scales·matmul) + masks. Its tensors have the shape of the weights.
type arithmetic struct {
	scales   []factor
	function *graph.Value // of a graph.Score, or nil
	masks    []addend
}

// addend is a tensor that is added to the scores.
type addend struct {
	term
	scales []factor // the scalars that multiply it afterwards
}

// reader turns the hops of a path into arithmetic.
type reader struct {
	*match.Match
	path
	weights graph.Type
	varies  map[*graph.Value]bool // computed from the matmul
	source  *graph.Value          // the scaled scores
	lifted  map[*graph.Value]lifted
}

// lifted is a part of a function, and the order in which the weights read it.
type lifted struct {
	value  *graph.Value
	layout layout.Affine
}

func newReader(m *match.Match, p path, weights graph.Type) *reader {
	r := &reader{Match: m, path: p, weights: weights, varies: map[*graph.Value]bool{p.end: true}, lifted: map[*graph.Value]lifted{}}
	for _, h := range p.hops {
		r.varies[h.Out[0]] = true
	}
	return r
}

// affine reads masks and scales off the last hops, and returns the hops before those.
func (r *reader) affine() (a arithmetic, hops []hop) {
	for hops = r.hops; len(hops) > 0; hops = hops[1:] {
		h := hops[0]
		if f, scales := r.scale(h); scales {
			a.scales = append(slices.Clip(a.scales), f)
		} else if h.Op == graph.Add && !r.depends(h.other()) {
			a.masks = append(a.masks, addend{term{h.other(), h.views}, a.scales})
		} else if h.Op == graph.Sub && h.operand == 0 && !r.depends(h.other()) {
			a.masks = append(a.masks, addend{term{h.other(), h.views}, append(slices.Clip(a.scales), r.minusOne())})
		} else {
			break
		}
	}
	return a, hops
}

// arithmeticOf reads masks and scales off the last hops and more scales off the
// first. What lies between becomes a function, which the kernel is generated with.
func arithmeticOf(m *match.Match, p path, weights graph.Type) (a arithmetic, ok bool) {
	r := newReader(m, p, weights)
	a, hops := r.affine()
	if len(hops) == 0 {
		return a, true
	}
	after := a.scales
	a.scales, r.source = nil, p.end
	for _, h := range slices.Backward(hops) {
		f, scales := r.scale(h)
		if !scales || m.Uses(r.source) > 1 {
			break
		}
		a.scales, r.source = append(a.scales, f), h.Out[0]
	}
	if a.function = r.lift(hops[0].Out[0], hops[0].views); a.function != nil {
		a.function = scaled(m.B, a.function, after)
	}
	return a, a.function != nil
}

func (r *reader) minusOne() factor {
	return factor{value: r.B.Fill(graph.Type{DType: r.weights.DType}, -1)}
}

// scale returns the scalar that a hop multiplies the scores by, if that is all it does.
func (r *reader) scale(h hop) (factor, bool) {
	switch {
	case h.Op == graph.Neg:
		return r.minusOne(), true
	case h.Op != graph.Mul && (h.Op != graph.Div || h.operand != 0), r.depends(h.other()):
		return factor{}, false
	}
	f := factor{scalarOf(r.Match, h.other()), h.Op == graph.Div}
	return f, f.value != nil
}

// depends reports whether v is computed from the matmul, element by element. Where
// the search gives up, the matmul escapes the match, and the engine declines.
func (r *reader) depends(v *graph.Value) bool {
	v, _ = view.Peel(v, view.Permutations)
	if _, known := r.varies[v]; !known && len(r.varies) < 4*maxSteps {
		r.varies[v] = false
		r.varies[v] = pointwise(v.Node.Op) && slices.ContainsFunc(v.Node.In, r.depends)
	}
	return r.varies[v]
}

// lift returns v as a function of a Score. It returns nil if v combines
// different elements of the scores, as in s + sᵀ.
func (r *reader) lift(v *graph.Value, views view.Chain) *graph.Value {
	if !r.depends(v) {
		return views.Apply(r.B, v)
	}
	v, inner := view.Peel(v, view.Permutations)
	n, views := v.Node, views.After(inner...)
	r.Absorb(append(inner, n)...)
	l, ok := views.Layout(v)
	if done, seen := r.lifted[v]; !ok || seen && !done.layout.Equal(l) {
		return nil
	} else if seen {
		return done.value
	}
	var out *graph.Value
	if v == r.source {
		if want, _ := r.viewsFrom(v).Layout(v); l.Equal(want) {
			out = r.B.With(graph.Score, graph.Attrs{Type: r.weights})
		}
	} else if pointwise(n.Op) {
		in := make([]*graph.Value, len(n.In))
		for i, operand := range n.In {
			if in[i] = r.lift(operand, views); in[i] == nil {
				return nil
			}
		}
		if n.Op == graph.Activate {
			out = r.B.Decompose(n, in)[0]
		} else {
			out = r.B.Op(n.Op, in...)
		}
	}
	r.lifted[v] = lifted{out, l}
	return out
}

// viewsFrom returns the views from a value on the path to the weights.
func (r *reader) viewsFrom(v *graph.Value) view.Chain {
	for _, h := range r.hops {
		if h.Node == v.Node {
			return h.views
		}
	}
	return r.views
}

// scaled multiplies a tensor by scalars.
func scaled(b *graph.Builder, x *graph.Value, scalars []factor) *graph.Value {
	for _, f := range scalars {
		if c, ok := f.value.Uniform(); ok {
			f.value = b.Fill(x.Type, c)
		}
		x = times(b, x, []factor{{b.Broadcast(f.value, x.Shape), f.divides}})
	}
	return x
}

// visitFunction evaluates a function of a Score from its leaves up. A leaf is
// the Score or a captured tensor.
func visitFunction[T *graph.Value | float64](m *match.Match, f *graph.Value, leaf func(*graph.Value) T, op func(*graph.Node, []T) T) T {
	results := map[*graph.Value]T{}
	var visit func(v *graph.Value) T
	visit = func(v *graph.Value) T {
		switch _, done := results[v]; {
		case done:
		case len(v.Node.In) == 0 || !m.Scored(v):
			results[v] = leaf(v)
		default:
			results[v] = op(v.Node, lists.Map(v.Node.In, visit))
		}
		return results[v]
	}
	return visit(f)
}

// reshapeFunction gives f another shape. Views must not come between a Score and its users, so it rebuilds them.
func reshapeFunction(m *match.Match, f *graph.Value, t graph.Type) *graph.Value {
	return visitFunction(m, f, func(v *graph.Value) *graph.Value {
		if v.Node.Op == graph.Score {
			return m.B.With(graph.Score, graph.Attrs{Type: t})
		}
		return m.B.Reshape(v, t.Shape...)
	}, func(n *graph.Node, in []*graph.Value) *graph.Value { return m.B.Op(n.Op, in...) })
}

// reach bounds how far f, which may be nil, can move a score. Whether a finite
// fill hides a key depends on it. Scores and their multiples count as small.
func reach(m *match.Match, f *graph.Value) float64 {
	if f == nil {
		return 0
	}
	// A captured tensor is only read where it matters, so it is bounded by its user.
	r := visitFunction(m, f, func(*graph.Value) float64 { return 0 }, func(n *graph.Node, in []float64) float64 {
		operand := func(i int) float64 {
			if m.Scored(n.In[i]) {
				return in[i]
			}
			return m.Inputs.Bound(n.In[i])
		}
		switch n.Op {
		case graph.Tanh, graph.Sigmoid, graph.Erf, graph.Sin, graph.Cos:
			return 1
		case graph.Neg, graph.Abs:
			return in[0]
		case graph.Add, graph.Sub, graph.Max, graph.Min:
			return operand(0) + operand(1)
		case graph.Select:
			return max(operand(1), operand(2))
		case graph.Mul:
			if in[0]+in[1] == 0 {
				return 0
			}
			return max(operand(0), 1) * max(operand(1), 1)
		case graph.Div:
			if c, ok := n.In[1].Uniform(); ok {
				return in[0] / math.Abs(c)
			} else if in[0] == 0 && !m.Scored(n.In[1]) {
				return 0
			}
		}
		return math.Inf(1)
	})
	if math.IsNaN(r) || !m.Scored(f) {
		return math.Inf(1)
	}
	return r
}

// maxSlopedBias is far above any distance between positions, and far below the usual fills.
const maxSlopedBias = 1 << 24

// slopedBias returns a as a product of two broadcasts if it is a slope for each
// head times a table that all heads share, as in ALiBi. Computing that in the
// kernel spares a tensor as large as the scores.
func slopedBias(m *match.Match, a addend) *graph.Value {
	product, views := view.Peel(a.value, view.Repetitions)
	if product.Node.Op != graph.Mul {
		return nil
	}
	views = a.views.After(views...)
	slope, table := views.Apply(m.B, product.Node.In[0]), views.Apply(m.B, product.Node.In[1])
	perMatrix := func(v *graph.Value) bool { return view.Extent(v)[v.Rank()-2:].Len() == 1 }
	if perMatrix(table) {
		slope, table = table, slope
	}
	distinct := func(v *graph.Value) int {
		base, _ := view.Peel(v, view.Repetitions)
		return base.Len()
	}
	if !perMatrix(slope) || perMatrix(table) || max(distinct(slope), distinct(table)) >= product.Len() ||
		view.Extent(slope).Len() == 1 || !(m.Inputs.Bound(product) <= maxSlopedBias) {
		return nil
	}
	return m.B.Op(graph.Mul, scaled(m.B, slope, a.scales), table)
}

// generateBiases moves sloped biases from the masks into the function.
func (a *arithmetic) generateBiases(m *match.Match) {
	a.masks = slices.DeleteFunc(a.masks, func(k addend) bool {
		bias := slopedBias(m, k)
		if bias == nil {
			return false
		}
		if a.function == nil {
			a.function = m.B.With(graph.Score, graph.Attrs{Type: bias.Type})
		}
		a.function = m.B.Op(graph.Add, a.function, bias)
		return true
	})
}
