package nn

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
	"github.com/fusegraph/fusegraph/internal/numerics/fp8"
)

// The operands of a decoding op, after q, k and v.
const (
	startOperand = 3 + iota
	firstTable
)

// decoding builds attention through a cache. It works on the cache as one table,
// in which row entry·slots + slot holds all heads of one position.
type decoding struct {
	attention
	ring   bool
	tables int
}

// step is where a run's new rows go. Its values are float64 columns [batch, 1].
type step struct {
	*graph.Builder
	start, count *graph.Value   // the positions so far, and the real rows that follow
	old, fresh   []*graph.Value // each table and its new rows, in BSHD
	slots        int
}

func (d decoding) step(b *graph.Builder, in []*graph.Value) step {
	q, cache := d.layout.swap(b, in[0]), in[firstTable]
	k, v := BSHD.swap(b, d.layout.swap(b, in[1])), BSHD.swap(b, d.layout.swap(b, in[2]))
	s := step{Builder: b, old: in[firstTable:][:d.tables], fresh: []*graph.Value{k, v}, slots: cache.Dim(1)}
	if want := (graph.Type{DType: cache.DType, Shape: cache.Shape.With(1, q.Dim(2))}); !k.Equal(want) || !v.Equal(want) {
		b.Fail(fmt.Errorf("the cache wants k and v of %v with a batch of %d, %d rows like q, and %d heads of size %d; got %v and %v",
			want.DType, want.Dim(0), want.Dim(1), want.Dim(2), want.Dim(3), in[1].Type, in[2].Type))
	}
	if d.tables > len(s.fresh) {
		keys, values := fp8.QuantizeRows(b, k), fp8.QuantizeRows(b, v)
		s.fresh = []*graph.Value{keys.Codes, values.Codes, keys.Descale, values.Descale}
		keys, values = fp8.HeldRows(b, s.old[0], s.old[2]), fp8.HeldRows(b, s.old[1], s.old[3])
		s.old = []*graph.Value{keys.Codes, values.Codes, keys.Descale, values.Descale}
	}
	s.start = starts(b, in[startOperand], cache.Dim(0))
	s.count = b.Reshape(b.Convert(lengthsOf(b, d.queries.of(in), q), graph.F64), s.start.Shape...)
	return s
}

// Indices into a table that are not rows: one skips the write, and the other fails the run.
const skipped, invalid = -1, -2

// wrap is x modulo the number of slots. The half keeps the quotient clear of whole numbers.
func (s step) wrap(x *graph.Value) *graph.Value {
	laps := s.Op(graph.Floor, s.Scalar(graph.Div, s.Scalar(graph.Add, x, 0.5), float64(s.slots)))
	return s.Op(graph.Sub, x, s.Scalar(graph.Mul, laps, float64(s.slots)))
}

// rows turns slots [batch, n] into rows of a table with so many slots for each entry.
func (s step) rows(slots *graph.Value, each int) *graph.Value {
	return s.Op(graph.Add, slots, s.Scalar(graph.Mul, s.Iota(slots.Type, 0), float64(each)))
}

func (s step) or(cond, x *graph.Value, otherwise float64) *graph.Value {
	return s.Op(graph.Select, cond, x, s.Fill(x.Type, otherwise))
}

func (s step) indices(x *graph.Value) *graph.Value {
	return s.Convert(s.Reshape(x, x.Len()), graph.I64)
}

// table flattens the first two axes of a BSHD value.
func (s step) table(x *graph.Value) *graph.Value {
	return s.Reshape(x, x.Shape[:2].Len(), x.Shape[2:].Len())
}

// write puts the real new rows of each entry at its positions from first on.
func (s step) write(cache, fresh, first *graph.Value, ring bool) *graph.Value {
	position, slots := positionsFrom(s.Builder, first, fresh.Dim(1)), float64(cache.Dim(1))
	left := s.Op(graph.Sub, s.Broadcast(s.count, position.Shape), s.Iota(position.Type, 1)) // real rows, from this one on
	slot, written, fits := position, s.Scalar(graph.Gt, left, 0), s.Scalar(graph.Ge, position, 0)
	if ring { // later rows would overwrite all but the last ones
		slot, written = s.wrap(position), s.Op(graph.Mul, written, s.Scalar(graph.Le, left, slots))
	} else {
		fits = s.Op(graph.Mul, fits, s.Scalar(graph.Lt, position, slots))
	}
	at := s.indices(s.or(written, s.or(fits, s.rows(slot, cache.Dim(1)), invalid), skipped))
	return s.Reshape(s.With(graph.Overwrite, graph.Attrs{Axes: []int{0}}, s.table(cache), s.table(fresh), at), cache.Shape...)
}

func (d decoding) update(b *graph.Builder, in []*graph.Value) []*graph.Value {
	s := d.step(b, in)
	return lists.Tabulate(d.tables, func(i int) *graph.Value { return s.write(s.old[i], s.fresh[i], s.start, d.ring) })
}

// unrolled returns the last old positions of a ring in order, followed by the new rows.
func (s step) unrolled(cache, fresh, old *graph.Value) *graph.Value {
	shape := cache.Shape.With(1, s.slots-1+fresh.Dim(1))
	slots := s.wrap(positionsFrom(s.Builder, s.Op(graph.Sub, s.start, old), shape[1]))
	inOrder := s.With(graph.Gather, graph.Attrs{Axes: []int{0}}, s.table(cache), s.indices(s.rows(slots, s.slots)))
	return s.write(s.Reshape(inOrder, shape...), fresh, old, false)
}

func (d decoding) build(b *graph.Builder, in []*graph.Value, env irop.Env) *graph.Value {
	s, a := d.step(b, in), d.attention
	kv, keys := d.update(b, in), b.Op(graph.Add, s.start, s.count)
	switch {
	case d.ring && s.fresh[0].Dim(1) == 1 && len(a.alibi) == 0: // the ring is exactly the query's window, and its order does not matter
		a.window, keys = Window{Left: Unbounded, Right: Unbounded}, b.Scalar(graph.Min, keys, float64(s.slots))
	case d.ring:
		old := b.Scalar(graph.Min, s.start, float64(s.slots-1))
		for i := range kv {
			kv[i] = s.unrolled(s.old[i], s.fresh[i], old)
		}
		keys = b.Op(graph.Add, old, s.count)
	}
	for i, descales := range kv[2:] {
		kv[i] = fp8.Rows(kv[i], descales).Dequantize(b)
	}
	q := d.layout.swap(b, in[0])
	x := graph.Extras{Queries: lengthsOf(b, d.queries.of(in), q), Keys: s.indices(keys)}
	return d.layout.swap(b, a.attend(b, q, BSHD.swap(b, kv[0]), BSHD.swap(b, kv[1]), x, in, env))
}
