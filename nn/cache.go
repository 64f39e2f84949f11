package nn

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/irop"
)

// KVCacheOptions give the size of a KVCache.
type KVCacheOptions struct {
	Dtype                    tensor.Dtype
	Batch, KVHeads, HeadSize int
	// Length is the most positions that a sequence can have. With a Window it may be 0, for no limit.
	Length int
	// Window is that of the layer, or nil. If it is shorter than Length, the cache
	// is a ring that holds only the window, and sequences can have any length.
	Window *Window
}

// KVCache holds one layer's keys and values from run to run, for decoding. Several
// graphs may use it in turn, such as one for the prompt and one for each later token.
type KVCache struct {
	name         string
	keys, values *tensor.Dense // [batch, slots, kvHeads, size]
	left         int           // of the window
	ring         bool
}

var caches atomic.Int64

// NewKVCache returns an empty cache.
func NewKVCache(o KVCacheOptions) (*KVCache, error) {
	w, err := CausalBottomRight.window(o.Window)
	c := &KVCache{name: fmt.Sprint("KV cache ", caches.Add(1)), left: w.Left}
	slots := o.Length
	if c.ring = w.Left >= 0 && (o.Length == 0 || w.Left < o.Length-1); c.ring {
		slots = w.Left + 1
	}
	const maxElements = 1 << 40
	switch {
	case err != nil:
		return nil, fmt.Errorf("nn.NewKVCache: %w", err)
	case o.Dtype != tensor.Float32 && o.Dtype != tensor.Float64:
		return nil, fmt.Errorf("nn.NewKVCache: the dtype is %v; use float32 or float64", o.Dtype.Type)
	case min(o.Batch, slots, o.KVHeads, o.HeadSize) < 1 || float64(o.Batch)*float64(slots)*float64(o.KVHeads)*float64(o.HeadSize) > maxElements:
		return nil, fmt.Errorf("nn.NewKVCache: a batch of %d with %d positions and %d heads of size %d is empty or too large",
			o.Batch, slots, o.KVHeads, o.HeadSize)
	}
	c.keys = tensor.New(tensor.Of(o.Dtype), tensor.WithShape(o.Batch, slots, o.KVHeads, o.HeadSize))
	c.values = tensor.New(tensor.Of(o.Dtype), tensor.WithShape(o.Batch, slots, o.KVHeads, o.HeadSize))
	return c, nil
}

// Nodes returns the inputs that stand for the cache in g, once Attention has
// added them. Give them to fusegraph.WithResident, or each run copies the whole cache.
func (c *KVCache) Nodes(g *G.ExprGraph) G.Nodes {
	if c == nil || g == nil {
		return nil
	}
	return slices.Concat(g.ByName(c.name+" keys"), g.ByName(c.name+" values"))
}

// Attention adds k and v to the cache on each run, and lets each query attend to
// its own position and those before it, within the cache's window. It has no gradient.
//
// start, an Int node of shape [batch], says how many positions each sequence
// has so far; 0 starts a new one. opts.QueryLengths says how many of the new
// rows are real, if not all. The keys of opts.Mask are positions, as many as
// the cache's Length. opts.MaskType and opts.Window may be left out.
func (c *KVCache) Attention(q, k, v, start *G.Node, opts AttentionOptions) (*G.Node, error) {
	if err := c.check(q, opts); err != nil {
		return nil, fmt.Errorf("nn.KVCache.Attention: %w", err)
	}
	lengths := opts.QueryLengths
	opts.MaskType, opts.Window, opts.QueryLengths = CausalBottomRight, &Window{Left: c.left}, nil
	a, in, err := newAttention(opts, G.Nodes{q, k, v, start, nil, nil})
	if err != nil {
		return nil, fmt.Errorf("nn.KVCache.Attention: %w", err)
	}
	a.sequences, a.queries = graph.Padded, optional(&in, lengths)
	in[keysOperand] = G.NodeFromAny(q.Graph(), c.keys, G.WithName(c.name+" keys"))
	in[valuesOperand] = G.NodeFromAny(q.Graph(), c.values, G.WithName(c.name+" values"))
	d := decoding{a, c.ring}
	f := a.function("nn.KVCache.Attention", d.build)
	f.Updates, f.Update = []int{keysOperand, valuesOperand}, d.update
	return irop.Apply(nil, f, in...)
}

func (c *KVCache) check(q *G.Node, o AttentionOptions) error {
	switch {
	case c == nil || c.keys == nil:
		return errors.New("make the cache with NewKVCache")
	case q == nil || q.Graph() == nil:
		return errors.New("q is nil, or in no graph")
	case o.KeyLengths != nil || o.QueryOffsets != nil || o.KeyOffsets != nil || o.Dropout != 0:
		return errors.New("a cache takes no KeyLengths, offsets or Dropout")
	case o.Window != nil && (o.Window.Left != c.left || o.Window.Right != 0):
		return fmt.Errorf("the window is (%d, %d), but the cache was made for (%d, 0)", o.Window.Left, o.Window.Right, c.left)
	case o.Mask != nil && c.ring:
		return errors.New("a ring does not keep its keys in order, so it takes no Mask; make the cache with no Window")
	}
	return nil
}

// The operands of a decoding op, after q, k and v.
const (
	startOperand = 3 + iota
	keysOperand
	valuesOperand
)

// decoding builds attention through a cache. It works on the cache as one table,
// in which row entry·slots + slot holds all heads of one position.
type decoding struct {
	attention
	ring bool
}

// step is where a run's new rows go. Its values are float64 columns [batch, 1].
type step struct {
	*graph.Builder
	start, count *graph.Value // the positions so far, and the real rows that follow
	k, v         *graph.Value // in BSHD
	slots        int
}

func (d decoding) step(b *graph.Builder, in []*graph.Value) step {
	q, cache := d.layout.swap(b, in[0]), in[keysOperand]
	s := step{Builder: b, k: BSHD.swap(b, d.layout.swap(b, in[1])), v: BSHD.swap(b, d.layout.swap(b, in[2])), slots: cache.Dim(1)}
	if want := (graph.Type{DType: cache.DType, Shape: cache.Shape.With(1, q.Dim(2))}); !s.k.Equal(want) || !s.v.Equal(want) {
		b.Fail(fmt.Errorf("the cache wants k and v of %v with a batch of %d, %d rows like q, and %d heads of size %d; got %v and %v",
			want.DType, want.Dim(0), want.Dim(1), want.Dim(2), want.Dim(3), in[1].Type, in[2].Type))
	}
	s.start = starts(b, in[startOperand], cache.Dim(0))
	s.count = b.Reshape(b.Convert(lengthsOf(b, d.queries.of(in), q), graph.F64), s.start.Shape...)
	return s
}

// Indices into a table that are not rows: one skips the write, and the other fails the run.
const skipped, invalid = -1, -2

// wrap is x modulo the number of slots. The half keeps the quotient clear of whole numbers.
func (s step) wrap(x *graph.Value) *graph.Value {
	turns := s.Op(graph.Floor, s.Scalar(graph.Div, s.Scalar(graph.Add, x, 0.5), float64(s.slots)))
	return s.Op(graph.Sub, x, s.Scalar(graph.Mul, turns, float64(s.slots)))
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
	return []*graph.Value{s.write(in[keysOperand], s.k, s.start, d.ring), s.write(in[valuesOperand], s.v, s.start, d.ring)}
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
	case d.ring && s.k.Dim(1) == 1 && len(a.alibi) == 0: // the ring is exactly the query's window, and its order does not matter
		a.window, keys = Window{Left: Unbounded, Right: Unbounded}, b.Scalar(graph.Min, keys, float64(s.slots))
	case d.ring:
		old := b.Scalar(graph.Min, s.start, float64(s.slots-1))
		kv, keys = []*graph.Value{s.unrolled(in[keysOperand], s.k, old), s.unrolled(in[valuesOperand], s.v, old)}, b.Op(graph.Add, old, s.count)
	}
	q := d.layout.swap(b, in[0])
	x := graph.Extras{Queries: lengthsOf(b, d.queries.of(in), q), Keys: s.indices(keys)}
	return d.layout.swap(b, a.attend(b, q, BSHD.swap(b, kv[0]), BSHD.swap(b, kv[1]), x, in, env))
}
