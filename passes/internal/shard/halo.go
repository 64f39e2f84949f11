package shard

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// span is a range of rows or of heads.
type span struct{ first, size int }

// window says which rows of an attention one rank works on.
type window struct {
	queries, keys span
	axes          axisSet // the mesh axes that split the sequence
	before, after int     // the halo: rows of other ranks that its queries may see
}

// windowOf also reports whether exchanging a halo beats gathering the keys.
func (e *emitter) windowOf(s site, sp split) (w window, halo bool) {
	queries, keys := s.In[0].Dim(rowAxis), s.In[keyOperand].Dim(rowAxis)
	w = window{queries: span{0, queries}, keys: span{0, keys}, axes: sp.on(s.rule.Range)}
	inOrder := true // of the group's members
	for _, a := range w.axes.list() {
		w.queries.first += e.Mesh.Coord(e.rank, a) * sp[a].step
		inOrder, w.queries.size = inOrder && sp[a].step < w.queries.size, min(w.queries.size, sp[a].step)
	}
	lo, hi := s.Window.Bounds(queries, keys)
	before, after := max(-lo, 0), max(hi, 0)
	if w.axes == 0 || queries != keys || !inOrder || max(before, after) >= keys-w.queries.size {
		return w, false
	}
	first := max(w.queries.first-before, 0)
	w.before, w.after, w.keys = before, after, span{first, min(w.queries.first+w.queries.size+after, keys) - first}
	return w, true
}

// hop is the part of a halo that belongs to one other rank.
type hop struct {
	shift    int // that rank is this many places earlier
	from, to int // the first row: in that rank's shard, and among this one's with its halo
	size     int
}

// hops lists the parts of a shard with its halo, in order. The shard itself has a shift of 0.
func (w window) hops() []hop {
	var hops []hop
	n := w.queries.size
	for row := -w.before; row < n+w.after; {
		from := (row%n + n) % n
		size := min(n-from, n+w.after-row)
		hops = append(hops, hop{(from - row) / n, from, row + w.before, size})
		row += size
	}
	return hops
}

// outside is the number of the halo's rows that lie before the sequence's start.
func (w window) outside() int { return w.keys.first - (w.queries.first - w.before) }

func (e *emitter) exchange(x *graph.Value, w window, shift int, what string) *graph.Value {
	if shift == 0 {
		return x
	}
	cause := fmt.Sprintf("%s %d rows of attention's halo, %d before and %d after each shard", what, x.Dim(rowAxis), w.before, w.after)
	return e.collective(graph.Exchange, x, w.axes.list(), graph.Comm{Shift: shift}, cause)
}

type haloKey struct {
	value  *graph.Value
	spec   mesh.Spec
	window window
}

// withHalo returns the rows w.keys of keys or values. The ranks at the ends take part in every
// exchange, and then slice off what lies outside the sequence; so no rank's collective is dead code.
func (e *emitter) withHalo(v *graph.Value, spec mesh.Spec, w window) *graph.Value {
	// Codes travel if all rows share their descale, and attention still sees FP8 operands.
	if n := v.Node; n.Op == graph.Dequantize && len(n.Axes) == 0 && (n.In[1].Len() == 1 || n.In[1].Dim(rowAxis) == 1) {
		s := e.sites[e.siteOf[n]]
		return e.like(n, *n.Attrs, e.withHalo(n.In[0], spec, w), e.get(n.In[1], s.giving(e.Mesh, spec).spec(s.in(1))))[0]
	}
	key := haloKey{v, spec, w}
	if e.halos[key] == nil {
		own := e.get(v, spec)
		var parts []*graph.Value
		for _, h := range w.hops() {
			parts = append(parts, e.exchange(e.Slice(own, rowAxis, h.from, 1, h.size), w, h.shift, "fetches"))
		}
		e.halos[key] = e.Slice(e.Concat(rowAxis, parts...), rowAxis, w.outside(), 1, w.keys.size)
	}
	return e.halos[key]
}

// returnHalo is the transpose of withHalo: it sends the gradients of the halo to their owners, who add them.
func (e *emitter) returnHalo(grad *graph.Value, w window) *graph.Value {
	n := w.queries.size
	grad = e.pad(grad, rowAxis, w.outside(), w.before+n+w.after)
	hops, bounds := w.hops(), []int{0, n}
	terms := make([]*graph.Value, len(hops))
	for i, h := range hops {
		terms[i] = e.exchange(e.Slice(grad, rowAxis, h.to, 1, h.size), w, -h.shift, "returns the gradient of")
		bounds = append(bounds, h.from, h.from+h.size)
	}
	// Each run of rows adds just the terms that reach it, which spares padding them.
	bounds = slices.Compact(slices.Sorted(slices.Values(bounds)))
	runs := make([]*graph.Value, len(bounds)-1)
	for k, first := range bounds[:len(runs)] {
		for i, h := range hops {
			if first < h.from || first >= h.from+h.size {
				continue
			}
			term := e.Slice(terms[i], rowAxis, first-h.from, 1, bounds[k+1]-first)
			if runs[k] != nil {
				term = e.Op(graph.Add, runs[k], term)
			}
			runs[k] = term
		}
	}
	return e.Concat(rowAxis, runs...)
}

// pad lengthens an axis to size with zeros, of which start come first.
func (m mover) pad(x *graph.Value, axis, start, size int) *graph.Value {
	if x.Dim(axis) == size {
		return x
	}
	return m.With(graph.Pad, graph.Attrs{
		Type:  graph.Type{DType: x.DType, Shape: x.Shape.With(axis, size)},
		Start: make(graph.Shape, x.Rank()).With(axis, start), Step: slices.Repeat([]int{1}, x.Rank()),
	}, x)
}
