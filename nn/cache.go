package nn

import (
	"errors"
	"fmt"
	"sync/atomic"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
	"github.com/fusegraph/fusegraph/internal/numerics/fp8"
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
	// FP8 keeps keys and values in E4M3, which halves what a step reads against 16 bits.
	// Each head of each position has its own scale, so no token affects another's accuracy.
	FP8 bool
}

// KVCache holds one layer's keys and values from run to run, for decoding. Several
// graphs may use it in turn, such as one for the prompt and one for each later token.
type KVCache struct {
	name   string
	tables []*tensor.Dense // in the order of tableNames: [batch, slots, kvHeads, size], with a size of 1 for descales
	left   int             // of the window
	ring   bool
}

// tableNames lists what a cache holds. Only one in FP8 has the last two.
var tableNames = []string{" keys", " values", " key descales", " value descales"}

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
	sizes := []int{o.HeadSize, o.HeadSize}
	if o.FP8 {
		sizes = append(sizes, 1, 1)
	}
	for _, size := range sizes {
		c.tables = append(c.tables, tensor.New(tensor.Of(o.Dtype), tensor.WithShape(o.Batch, slots, o.KVHeads, size)))
	}
	return c, nil
}

// Nodes returns the inputs that stand for the cache in g, once Attention has
// added them. Give them to fusegraph.WithResident, or each run copies the whole cache.
func (c *KVCache) Nodes(g *G.ExprGraph) G.Nodes {
	if c == nil || g == nil {
		return nil
	}
	var nodes G.Nodes
	for i := range c.tables {
		nodes = append(nodes, g.ByName(c.name+tableNames[i])...)
	}
	return nodes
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
	a, in, err := newAttention(opts, append(G.Nodes{q, k, v, start}, make(G.Nodes, len(c.tables))...))
	if err != nil {
		return nil, fmt.Errorf("nn.KVCache.Attention: %w", err)
	}
	a.sequences, a.queries = graph.Padded, optional(&in, lengths)
	d := decoding{a, c.ring, len(c.tables)}
	f := a.function("nn.KVCache.Attention", d.build)
	for i, table := range c.tables {
		in[firstTable+i] = G.NodeFromAny(q.Graph(), table, G.WithName(c.name+tableNames[i]))
		f.Updates = append(f.Updates, firstTable+i)
	}
	f.Update = d.update
	return irop.Apply(nil, f, in...)
}

func (c *KVCache) check(q *G.Node, o AttentionOptions) error {
	switch {
	case c == nil || c.tables == nil:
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
