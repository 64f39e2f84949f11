package rules

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/probe"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// maskTerm is one tensor added to the scores, in the shape of the weights.
type maskTerm struct {
	value *graph.Value
	scale *graph.Value // a scalar that multiplies it and is not a constant, or nil
	probe.Band
	isBand bool
}

// leastScale is a floor for a scale that applies after a mask. Guarding the
// floor, and not the value, lets the scale change without a compile.
const leastScale = 1e-3

// maxMasks bounds how far sums of masks are taken apart.
const maxMasks = 8

// termsOf takes apart what is added to the scores, and finds the bands among
// the parts. A finite fill counts if it is at most hides. A scale that shrinks
// it shrinks the scores too, so it may count up to vanishes.
func termsOf(m *match.Match, addends []addend, hides, vanishes float64) (terms []maskTerm) {
	for i := 0; i < len(addends); i++ {
		a := addends[i]
		constants := slices.DeleteFunc(slices.Clone(a.scales), func(f factor) bool { return !f.constant() })
		variables := slices.DeleteFunc(slices.Clone(a.scales), factor.constant)
		k := maskTerm{value: scaled(m.B, a.views.Apply(m.B, a.value), constants)}
		limit := hides * min(magnitude(constants), 1) * (1 - 0x1p-20) // the scale has been rounded
		if len(variables) == 0 {
			k.Band, k.isBand = m.Inputs.Band(k.value, min(limit, vanishes))
		} else {
			k.scale = times(m.B, m.B.Fill(variables[0].value.Type, 1), variables)
			k.Band, k.isBand = m.Inputs.Band(k.value, min(limit, vanishes/leastScale))
			k.isBand = k.isBand && m.Inputs.AtLeast(k.scale, leastScale)
		}
		sum, views := view.Peel(a.value, view.All)
		if k.isBand || sum.Node.Op != graph.Add || len(addends) >= maxMasks {
			terms = append(terms, k)
			continue
		}
		for _, part := range sum.Node.In {
			addends = append(slices.Clip(addends), addend{term{part, a.views.After(views...)}, a.scales})
		}
	}
	return terms
}

// magnitude is that of a product of constants.
func magnitude(constants []factor) float64 {
	product := 1.0
	for _, f := range constants {
		if f.divides {
			product /= f.value.Node.Value
		} else {
			product *= f.value.Node.Value
		}
	}
	return math.Abs(product)
}

// operand is what is left of the masks for the kernel to read.
type operand struct {
	terms []maskTerm
	fixed bool // its rows need not move, or must not because a sink would not move along
	// seen, if set, is 0 for the keys that must not count in a row's maximum.
	seen  func(scores graph.Type) *graph.Value
	hides float64 // unless it is 0: a key this far down gets no weight
}

// recoverWindow turns as many masks as it can into a window.
//
// A fill of -Inf hides a key for good. A finite one does so only in a row that
// keeps a better key, so the other masks must be known to leave it one.
func recoverWindow(m *match.Match, masks []addend, x graph.Extras, queries, keys int) (*graph.Window, operand) {
	o := operand{fixed: x.Sinks != nil}
	masks = slices.DeleteFunc(masks, func(a addend) bool {
		c, uniform := a.value.Uniform()
		return uniform && !o.fixed && !math.IsInf(c, 0) && !math.IsNaN(c)
	})
	if len(masks) == 0 {
		return nil, o
	}
	vanishes := probe.Underflows - 2*reach(m, x.Score)
	o.hides = min(probe.Hides, vanishes)
	terms := termsOf(m, masks, o.hides, vanishes)
	split := func(finite bool) (band probe.Band, rest []maskTerm, open bool) {
		band = probe.Band{Lo: 1 - queries, Hi: keys - 1}
		for _, k := range terms {
			if lo, hi := max(band.Lo, k.Lo), min(band.Hi, k.Hi); k.isBand && (finite || !k.Finite) && lo <= hi {
				band = probe.Band{Lo: lo, Hi: hi, Finite: band.Finite || k.Finite}
			} else {
				rest = append(rest, k)
			}
		}
		open = band.Hi >= 0 && queries-1+band.Lo < keys // the first and the last query see a key
		if narrows := band.Lo > 1-queries || band.Hi < keys-1; narrows && open && len(rest) > 0 {
			open = len(rest) == 1 && rest[0].scale == nil && m.Inputs.LeavesOpen(rest[0].value, band)
		}
		return band, rest, open
	}
	band, rest, open := split(true)
	if band.Finite && !open {
		band, rest, open = split(false)
	}
	window := windowOf(band, terms, queries, keys)
	if o.terms = rest; !open && window != nil {
		o.seen = func(t graph.Type) *graph.Value {
			return m.B.Broadcast(m.B.Seen(graph.Type{DType: t.DType, Shape: t.Shape[t.Rank()-2:]}, &graph.Attrs{Window: window}, graph.Extras{}), t.Shape)
		}
	}
	return window, o
}

// windowOf describes a band as its user would: from the diagonal that starts
// in the top left corner, or the one that ends in the bottom right corner.
func windowOf(band probe.Band, masks []maskTerm, queries, keys int) *graph.Window {
	for _, k := range masks {
		w := probe.Declared(k.value)
		if lo, hi := w.Bounds(queries, keys); w != nil && lo == band.Lo && hi == band.Hi {
			return w
		}
	}
	left, right := band.Lo > 1-queries, band.Hi < keys-1
	if !left && !right {
		return nil
	}
	// Failing both corners, a side of the band itself serves as the diagonal.
	offset, best := band.Hi, 0
	if !right {
		offset = band.Lo
	}
	for _, corner := range []int{0, keys - queries} {
		fit := 1
		switch {
		case corner < band.Lo || corner > band.Hi:
			fit = 0
		case corner == band.Hi:
			fit = 3
		case 2*corner == band.Lo+band.Hi:
			fit = 2
		}
		if fit > best {
			offset, best = corner, fit
		}
	}
	w := &graph.Window{Left: -1, Right: -1, Offset: offset}
	if left {
		w.Left = offset - band.Lo
	}
	if right || offset == band.Hi {
		w.Right = band.Hi - offset
	}
	return w
}

// windowMask returns a mask of type t that is -Inf outside w.
func windowMask(b *graph.Builder, t graph.Type, w *graph.Window) *graph.Value {
	matrix := graph.Type{DType: t.DType, Shape: t.Shape[t.Rank()-2:]}
	return b.Broadcast(b.With(graph.Band, graph.Attrs{Type: matrix, Window: w, Value: math.Inf(-1)}), t.Shape)
}

// build returns the kernel's mask, of type t. Each row's maximum is subtracted,
// which a softmax ignores: a row of -1e9 would otherwise swallow its scores.
// What then lies far below becomes -Inf, so that the kernel can skip whole tiles.
// The work is done before the masks are repeated over batch and heads.
func (o operand) build(b *graph.Builder, t graph.Type) *graph.Value {
	apply := func(op graph.Op, x, y *graph.Value) *graph.Value {
		return b.Broadcast(b.Op(op, narrowAlike(b, x, b.Broadcast(y, t.Shape))...), t.Shape)
	}
	level := func(x *graph.Value) *graph.Value {
		if o.fixed {
			return x
		}
		visible := x
		if o.seen != nil {
			visible = b.Broadcast(b.Op(graph.Select, narrowAlike(b, o.seen(t), x, b.Fill(t, math.Inf(-1)))...), t.Shape)
		}
		top := b.Reduce(graph.ReduceMax, view.Narrow(b, visible, view.Extent(visible)), t.Rank()-1)
		// Any shift near the maximum will do, and Floor keeps gradients away from it. A row of -Inf needs none.
		return apply(graph.Sub, x, b.Op(graph.Select, b.Scalar(graph.Gt, top, math.Inf(-1)), b.Op(graph.Floor, top), b.Fill(top.Type, 0)))
	}
	sum := b.Fill(t, 0)
	for i, k := range o.terms {
		x := b.Reshape(k.value, t.Shape...)
		if k.scale != nil {
			x = apply(graph.Mul, x, k.scale)
		}
		if x = level(x); i > 0 {
			x = apply(graph.Add, sum, x)
		}
		sum = x
	}
	if len(o.terms) > 1 {
		sum = level(sum)
	}
	if len(o.terms) == 0 || o.fixed || o.hides == 0 || math.IsInf(o.hides, 0) {
		return sum
	}
	sum = view.Narrow(b, sum, view.Extent(sum))
	return b.Broadcast(b.Op(graph.Select, b.Scalar(graph.Le, sum, o.hides), b.Fill(sum.Type, math.Inf(-1)), sum), t.Shape)
}
