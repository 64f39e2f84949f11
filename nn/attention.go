package nn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// Layout is the order of the axes of attention's operands and result. None is copied to change it.
type Layout int

const (
	BHSD Layout = iota // batch, heads, length, head size
	BSHD               // batch, length, heads, head size
)

func (l Layout) check() error {
	if l != BHSD && l != BSHD {
		return fmt.Errorf("there is no Layout(%d); use BHSD or BSHD", int(l))
	}
	return nil
}

// swap converts between l and BHSD, in either direction.
func (l Layout) swap(b *graph.Builder, x *graph.Value) *graph.Value {
	if x.Rank() != 4 {
		b.Fail(fmt.Errorf("want four axes for batch, heads, length and head size, got %v", x.Type))
	}
	if l == BSHD {
		return b.Transpose(x, 0, 2, 1, 3)
	}
	return x
}

// AttentionOptions are the settings of Attention, and all of them combine. The
// zero value is full attention with the usual scale.
type AttentionOptions struct {
	Layout   Layout
	MaskType MaskType
	// Window limits the keys that a query sees. Nil sets no limit. A causal
	// MaskType needs its Right to be 0.
	Window *Window

	// QueryLengths and KeyLengths, Int nodes of shape [batch], count each entry's
	// real queries and keys, which come first. Nil counts all. They need a padding MaskType.
	QueryLengths, KeyLengths *G.Node
	// QueryOffsets and KeyOffsets, Int nodes of shape [n+1], bound n sequences that
	// lie end to end in a batch of 1. A nil KeyOffsets equals QueryOffsets. They need a
	// padding MaskType, and no lengths.
	QueryOffsets, KeyOffsets *G.Node

	// Scale multiplies the scores. 0 stands for 1/√(head size).
	Scale float64
	// Softcap, if not 0, turns each scaled score s into Softcap·tanh(s/Softcap).
	Softcap float64
	// ALiBi has a slope for each head. After the cap, a score loses the slope
	// times its key's distance from the query. See ALiBiSlopes.
	ALiBi []float64
	// Mask is added to the scores last, and has a gradient. Its shape is [batch, heads,
	// queries, keys] in every Layout, where any size may be 1 and leading axes may be left out.
	Mask *G.Node
	// Sinks has one element for each head, whose exponential joins the sum of each row of the softmax.
	Sinks *G.Node
	// Dropout is the probability of dropping each weight after the softmax, in training.
	Dropout float64
}

// ALiBiSlopes returns the usual slopes for a number of heads.
func ALiBiSlopes(heads int) (slopes []float64) {
	n := 1 << (bits.Len(uint(max(heads, 1))) - 1) // the largest power of two that fits
	for h := range heads {
		if h < n {
			slopes = append(slopes, math.Exp2(-8*float64(h+1)/float64(n)))
		} else {
			slopes = append(slopes, math.Exp2(-4*float64(2*(h-n)+1)/float64(n)))
		}
	}
	return slopes
}

// Attention is dropout(softmax(scale·q·kᵀ + mask))·v for q [batch, heads, queries, size],
// k [batch, kvHeads, keys, size] and v [batch, kvHeads, keys, valueSize], or the same
// in another Layout. kvHeads must divide heads, and neighbouring query heads share a
// KV head. A query that sees no key, or is padding, gives 0.
func Attention(q, k, v *G.Node, opts AttentionOptions) (*G.Node, error) {
	a, in, err := newAttention(opts, G.Nodes{q, k, v})
	if err != nil {
		return nil, fmt.Errorf("nn.Attention: %w", err)
	}
	return irop.Apply(nil, a.function("nn.Attention", func(b *graph.Builder, in []*graph.Value, env irop.Env) *graph.Value {
		return a.build(b, in[0], in[1], in[2], in, env)
	}), in...)
}

// SelfAttention is Attention on the result of one joined projection. qkv is [batch,
// length, ...], and each position holds its query heads, then its key heads and then
// its value heads: for example [batch, length, 3, heads, size]. The result is
// [batch, length, heads, size], whatever the Layout.
func SelfAttention(qkv *G.Node, heads, kvHeads int, opts AttentionOptions) (*G.Node, error) {
	opts.Layout = BSHD
	a, in, err := newAttention(opts, G.Nodes{qkv})
	if err != nil {
		return nil, fmt.Errorf("nn.SelfAttention: %w", err)
	}
	name := fmt.Sprintf("nn.SelfAttention(%d, %d)", heads, kvHeads)
	return irop.Apply(nil, a.function(name, func(b *graph.Builder, in []*graph.Value, env irop.Env) *graph.Value {
		x, all := in[0], heads+2*kvHeads
		if x.Rank() < 3 || heads < 1 || kvHeads < 1 || all < 3 || x.Shape[2:].Len()%all != 0 {
			b.Fail(fmt.Errorf("want [batch, length, ...] with %d heads of one size at each position, got %v", all, x.Type))
		}
		x = b.Reshape(x, x.Dim(0), x.Dim(1), all, x.Shape[2:].Len()/all)
		return a.build(b, b.Slice(x, 2, 0, 1, heads), b.Slice(x, 2, heads, 1, kvHeads), b.Slice(x, 2, heads+kvHeads, 1, kvHeads), in, env)
	}), in...)
}

// attention is a checked copy of the options, which the caller may change afterwards.
type attention struct {
	layout                  Layout
	window                  Window
	scale, softcap, dropout float64
	alibi                   []float64
	sequences               graph.Extra // Padded, Packed or neither
	// These are places among the op's operands, or absent.
	mask, sinks, queries, keys operand
}

// operand is the index of an optional operand. The first is never optional, so 0 means absent.
type operand int

func (i operand) of(in []*graph.Value) *graph.Value {
	if i == 0 {
		return nil
	}
	return in[i]
}

func optional(in *G.Nodes, n *G.Node) operand {
	if n == nil {
		return 0
	}
	*in = append(*in, n)
	return operand(len(*in) - 1)
}

// newAttention also returns in, followed by the nodes among the options.
func newAttention(o AttentionOptions, in G.Nodes) (attention, G.Nodes, error) {
	a := attention{layout: o.Layout, scale: o.Scale, softcap: o.Softcap, dropout: o.Dropout, alibi: slices.Clone(o.ALiBi)}
	lengths, offsets := o.QueryLengths != nil || o.KeyLengths != nil, o.QueryOffsets != nil || o.KeyOffsets != nil
	var err error
	a.window, err = o.MaskType.window(o.Window)
	switch notFinite := func(x float64) bool { return math.IsNaN(x) || math.IsInf(x, 0) }; {
	case err != nil:
	case notFinite(o.Scale) || notFinite(o.Softcap) || o.Softcap < 0 || slices.ContainsFunc(o.ALiBi, notFinite):
		err = errors.New("the scale, the cap and the slopes must be finite, and the cap must not be negative")
	case lengths && offsets:
		err = errors.New("sequences are either padded or packed: give lengths or offsets, not both")
	case offsets && o.QueryOffsets == nil:
		err = errors.New("packed sequences need QueryOffsets")
	case o.MaskType.padded() && !lengths && !offsets:
		err = fmt.Errorf("the mask type %v needs lengths or offsets", o.MaskType)
	case !o.MaskType.padded() && (lengths || offsets):
		err = fmt.Errorf("the mask type %v takes no lengths or offsets; use Padding, PaddingCausal or PaddingCausalBottomRight", o.MaskType)
	case lengths:
		a.sequences, a.queries, a.keys = graph.Padded, optional(&in, o.QueryLengths), optional(&in, o.KeyLengths)
	case offsets:
		a.sequences, a.queries, a.keys = graph.Packed, optional(&in, o.QueryOffsets), optional(&in, cmp.Or(o.KeyOffsets, o.QueryOffsets))
	}
	a.mask, a.sinks = optional(&in, o.Mask), optional(&in, o.Sinks)
	return a, in, cmp.Or(err, o.Layout.check())
}

func (a attention) function(name string, body irop.Body) irop.Func {
	f := irop.Func{Name: name, Key: fmt.Sprint(a), Body: body}
	if a.dropout != 0 {
		f.Random = 1
	}
	return f
}

// build takes q, k and v in a's layout.
func (a attention) build(b *graph.Builder, q, k, v *graph.Value, in []*graph.Value, env irop.Env) *graph.Value {
	q, k, v = a.layout.swap(b, q), a.layout.swap(b, k), a.layout.swap(b, v)
	var x graph.Extras
	switch a.sequences {
	case graph.Padded:
		x.Queries, x.Keys = lengthsOf(b, a.queries.of(in), q), lengthsOf(b, a.keys.of(in), k)
	case graph.Packed:
		x.Queries, x.Keys = integers(b, "offsets", a.queries.of(in)), integers(b, "offsets", a.keys.of(in))
	default:
	}
	return a.layout.swap(b, a.attend(b, q, k, v, x, in, env))
}

// integers flattens a node of counts or positions.
func integers(b *graph.Builder, what string, v *graph.Value) *graph.Value {
	if !v.DType.IsInt() {
		b.Fail(fmt.Errorf("the %s have type %v; use the dtype Int", what, v.Type))
	}
	return b.Convert(b.Reshape(v, v.Len()), graph.I64)
}

// lengthsOf returns one length for each batch entry of x, which is in BHSD. Nil stands for x's own.
func lengthsOf(b *graph.Builder, lengths, x *graph.Value) *graph.Value {
	if lengths == nil {
		return b.Fill(graph.Type{DType: graph.I64, Shape: x.Shape[:1]}, float64(x.Dim(2)))
	}
	if lengths.Len() != x.Dim(0) {
		b.Fail(fmt.Errorf("want a length for each of %d batch entries, got %v", x.Dim(0), lengths.Type))
	}
	return integers(b, "lengths", lengths)
}

// attend takes q, k and v in BHSD, and their sequences in x.
func (a attention) attend(b *graph.Builder, q, k, v *graph.Value, x graph.Extras, in []*graph.Value, env irop.Env) *graph.Value {
	attrs := graph.Attrs{Window: a.window.sized(q.Dim(2), k.Dim(2)), Extra: a.sequences}
	if a.sequences != 0 && a.window.BottomRight {
		attrs.Window.Offset, attrs.Extra = 0, attrs.Extra|graph.BottomRight
	}
	if a.dropout != 0 {
		attrs.Drop = graph.Drop{P: a.dropout, Ordinal: env.Ordinal, Training: env.Training}
	}
	scores := graph.Type{DType: q.DType, Shape: q.Shape.With(3, k.Dim(2))}
	if a.softcap != 0 || len(a.alibi) > 0 {
		x.Score = a.score(b, scores, &attrs, x)
		attrs.Extra |= graph.Scored
	}
	if sinks := a.sinks.of(in); sinks != nil {
		x.Sinks, attrs.Extra = b.Reshape(sinks, sinks.Len()), attrs.Extra|graph.Sinks
	}
	if a.window.Left == Unbounded && a.window.Right == Unbounded {
		attrs.Window = nil
	}
	mask := b.Fill(scores, 0)
	if given := a.mask.of(in); given != nil {
		mask = b.Broadcast(given, scores.Shape)
	}
	scale := b.Fill(graph.Type{DType: q.DType}, cmp.Or(a.scale, 1/math.Sqrt(float64(q.Dim(3)))))
	return b.With(graph.Attention, attrs, append([]*graph.Value{q, k, v, scale, mask}, x.Operands()...)...)
}

// score builds the cap and ALiBi, as a function of the scaled scores.
func (a attention) score(b *graph.Builder, scores graph.Type, attrs *graph.Attrs, x graph.Extras) *graph.Value {
	s := b.With(graph.Score, graph.Attrs{Type: scores})
	if a.softcap != 0 {
		s = b.Scalar(graph.Mul, b.Op(graph.Tanh, b.Scalar(graph.Mul, s, 1/a.softcap)), a.softcap)
	}
	if len(a.alibi) == 0 {
		return s
	}
	if len(a.alibi) != scores.Dim(1) {
		b.Fail(fmt.Errorf("want an ALiBi slope for each of %d heads, got %d", scores.Dim(1), len(a.alibi)))
	}
	slopes := b.Const(graph.NewTensor(graph.Type{DType: scores.DType, Shape: graph.Shape{len(a.alibi), 1, 1}}, a.alibi))
	return b.Op(graph.Sub, s, b.Op(graph.Mul, b.Broadcast(slopes, scores.Shape), b.Op(graph.Abs, b.Distance(scores, attrs, x))))
}
