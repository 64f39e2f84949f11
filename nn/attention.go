package nn

import (
	"errors"
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gvalue"
	"github.com/fusegraph/fusegraph/internal/irop"
)

// Unbounded is a side of a Window that has no limit.
const Unbounded = -1

// Window lets query i see the keys from i-Left to i+Right, both included. So
// {Left: 1023} sees 1024 keys, and {Left: Unbounded} is causal attention.
type Window struct {
	Left, Right int
	// BottomRight lines up the last query with the last key, as decoding against
	// a cache needs. Otherwise the first query lines up with the first key.
	BottomRight bool
}

func (w Window) sized(queries, keys int) *graph.Window {
	out := &graph.Window{Left: w.Left, Right: w.Right}
	if w.BottomRight {
		out.Offset = keys - queries
	}
	return out
}

// WindowMask returns a mask to add to attention scores: 0 inside the window, and
// -Inf outside. The last two sizes in shape count queries and keys, and the mask
// repeats along any others. Under a fusegraph machine it takes no memory.
func WindowMask(g *G.ExprGraph, dt tensor.Dtype, w Window, shape ...int) (*G.Node, error) {
	switch {
	case g == nil:
		return nil, errors.New("nn.WindowMask: the graph is nil")
	case dt != tensor.Float32 && dt != tensor.Float64:
		return nil, fmt.Errorf("nn.WindowMask: the dtype is %v; use float32 or float64", dt.Type)
	case len(shape) < 2:
		return nil, fmt.Errorf("nn.WindowMask: the shape is %v; it must end in the numbers of queries and keys", shape)
	}
	d, _ := gvalue.DType(dt)
	t := graph.Type{DType: d, Shape: slices.Clone(shape)}
	band := graph.Attrs{
		Type:  graph.Type{DType: d, Shape: t.Shape[len(shape)-2:]},
		Value: math.Inf(-1), Window: w.sized(t.Dim(-2), t.Dim(-1)),
	}
	return irop.Apply(g, irop.Func{
		Name: fmt.Sprintf("nn.WindowMask(%v, %v)", w, t),
		Body: func(b *graph.Builder, _ []*graph.Value, _ irop.Env) *graph.Value {
			return b.Broadcast(b.With(graph.Band, band), t.Shape)
		},
	})
}

// AttentionOptions are the settings of Attention. The zero value is full
// attention with the usual scale.
type AttentionOptions struct {
	// Window limits the keys that a query sees. Nil lets it see all.
	Window *Window
	// Scale multiplies the scores. 0 stands for 1/√(head size).
	Scale float64
	// Mask, if not nil, is added to the scaled scores. Its shape is
	// [batch, heads, queries, keys], where any size may be 1 and leading axes may be left out.
	Mask *G.Node
	// Dropout is the probability of dropping each weight after the softmax, in training.
	Dropout float64
}

// Attention is dropout(softmax(scale·q·kᵀ + mask))·v for q [batch, heads, queries, size],
// k [batch, kvHeads, keys, size] and v [batch, kvHeads, keys, valueSize]. kvHeads must
// divide heads, and neighbouring query heads share a KV head. A query that sees no key gives 0.
func Attention(q, k, v *G.Node, opts AttentionOptions) (*G.Node, error) {
	if math.IsNaN(opts.Scale) || math.IsInf(opts.Scale, 0) {
		return nil, fmt.Errorf("nn.Attention: the scale is %v; it must be finite", opts.Scale)
	}
	a := attention{scale: opts.Scale, dropout: opts.Dropout}
	if opts.Window != nil {
		a.windowed, a.window = true, *opts.Window
	}
	f := irop.Func{Name: fmt.Sprintf("nn.Attention%v", a), Body: a.build}
	if opts.Dropout != 0 {
		f.Random = 1
	}
	in := G.Nodes{q, k, v}
	if opts.Mask != nil {
		in = append(in, opts.Mask)
	}
	return irop.Apply(nil, f, in...)
}

// attention is a copy of the options, which the caller may change afterwards.
type attention struct {
	windowed       bool
	window         Window
	scale, dropout float64
}

func (a attention) build(b *graph.Builder, in []*graph.Value, env irop.Env) *graph.Value {
	q, k, v := in[0], in[1], in[2]
	if q.Rank() != 4 || k.Rank() != 4 {
		b.Fail(fmt.Errorf("want q and k of shape [batch, heads, length, size], got %v and %v", q.Type, k.Type))
	}
	var attrs graph.Attrs
	if a.windowed {
		attrs.Window = a.window.sized(q.Dim(2), k.Dim(2))
	}
	if a.dropout != 0 {
		attrs.Drop = graph.Drop{P: a.dropout, Ordinal: env.Ordinal, Training: env.Training}
	}
	scale := a.scale
	if scale == 0 {
		scale = 1 / math.Sqrt(float64(q.Dim(3)))
	}
	mask := b.Fill(graph.Type{DType: q.DType, Shape: q.Shape.With(3, k.Dim(2))}, 0)
	if len(in) > 3 {
		mask = b.Broadcast(in[3], mask.Shape)
	}
	return b.With(graph.Attention, attrs, q, k, v, b.Fill(graph.Type{DType: q.DType}, scale), mask)
}
