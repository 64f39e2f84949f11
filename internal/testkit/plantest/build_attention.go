package plantest

import (
	"cmp"
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// HeadLayout is the order of a tensor's axes in memory.
type HeadLayout uint8

const (
	BSHD      HeadLayout = iota // batch, position, head, column
	BHSD                        // batch, head, position, column
	PackedQKV                   // Q, K and V side by side in one BSHD buffer
	Unaligned                   // BHSD, with an odd offset and odd gaps between rows
)

// Bias says which axes a bias has.
type Bias uint8

const (
	NoBias         Bias = iota
	FullBias            // all four
	SharedBias          // query and key
	KeyBias             // batch and key, as a padding mask has
	TransposedBias      // key, then query
)

// Open is a side of a window that has no bound.
const Open = math.MaxInt32

// Attention describes an attention step. KVHeads, Keys and ValueDim default to Heads, Queries and Dim.
type Attention struct {
	Name                  string
	Batch, Heads, KVHeads int
	Queries, Keys         int
	Dim, ValueDim         int
	Left, Right           int // query i sees keys i-Left to i+Right
	Layout                HeadLayout
	Bias                  Bias
	Dropout               float64 // the chance of dropping a weight
	FirstKey              int     // if not 0, the step is a shard of a larger one, and this is its first key there
	RunTimeScale, LSE     bool
	Padded                bool // each batch entry has its own lengths
	Sequences             int  // packed end to end, if not 0
	BottomRight, Sinks    bool
	Score                 Score
}

// Step builds the step with operands of the given type, and a scale of 1/√Dim.
func (c Attention) Step(elem graph.DType) *plan.Attention {
	a := &plan.Attention{
		Batch: c.Batch, Heads: c.Heads, KVHeads: cmp.Or(c.KVHeads, c.Heads),
		Queries: c.Queries, Keys: cmp.Or(c.Keys, c.Queries), Dim: c.Dim, ValueDim: cmp.Or(c.ValueDim, c.Dim),
		Compute: graph.F32, Scale: 1 / math.Sqrt(float64(c.Dim)),
	}
	a.Lo, a.Hi = max(-c.Left, 1-a.Queries), min(c.Right, a.Keys-1)
	if elem == graph.F64 {
		a.Compute = graph.F64
	}
	c.Layout.Operands(a, elem)
	a.Bias, a.Score = c.bias(a), c.Score.function(a)
	c.addSequences(a)
	if c.Sinks {
		a.Sinks = Buffer(a.Compute, a.Heads)
	}
	if c.Dropout != 0 {
		a.Dropout = plan.Dropout{Ordinal: 5, Threshold: philox.Threshold(c.Dropout), Scale: 1 / (1 - c.Dropout)}
	}
	if c.FirstKey != 0 { // the second half of the heads and of the queries
		row := (c.FirstKey + a.Keys + 7) &^ 7
		head := 2 * a.Queries * row
		a.Dropout.Part = &plan.View{
			Offset: a.Heads*head + a.Queries*row + c.FirstKey,
			Rows:   Modes(a.Batch, 2*a.Heads*head, a.Heads, head, a.Queries, row),
			Cols:   Modes(a.Keys, 1),
		}
	}
	if c.RunTimeScale {
		a.ScaleAt = plan.View{Buffer: Buffer(a.Compute, 2), Offset: 1}
	}
	if c.LSE {
		a.LSE = Buffer(a.Compute, a.Batch*a.Heads*a.Queries)
	}
	return a
}

// FP8 builds the step on FP8 tensor cores, with a descale for each tensor.
func (c Attention) FP8(out graph.DType, promote int) *plan.Attention {
	a, descales := c.Step(graph.E4M3), Buffer(graph.F32, 3)
	a.Out.Buffer.DType, a.Promote = out, promote
	for i, d := range []*plan.Heads{&a.DescaleQ, &a.DescaleK, &a.DescaleV} {
		*d = plan.Heads{Buffer: descales, Offset: i}
	}
	return a
}

// FP8Cache builds the step with only K and V in FP8, and a descale for each of their rows.
func (c Attention) FP8Cache(elem graph.DType) *plan.Attention {
	a, narrow := c.Step(elem), c.Step(graph.E4M3)
	a.K, a.V = narrow.K, narrow.V
	a.DescaleK, a.DescaleV = c.Layout.Tensor(graph.E8M0, a.Batch, a.KVHeads, a.Keys, 1), c.Layout.Tensor(graph.E8M0, a.Batch, a.KVHeads, a.Keys, 1)
	return a
}

// Grad builds the backward step, with each gradient laid out as its tensor is.
func (c Attention) Grad(elem graph.DType) *plan.AttentionGrad {
	c.LSE = true
	return GradOf(c.Step(elem))
}

// GradOf is Attention.Grad for a forward step that keeps its LSE.
func GradOf(a *plan.Attention) *plan.AttentionGrad {
	grads := map[*plan.Buffer]*plan.Buffer{}
	grad := func(h plan.Heads) plan.Heads {
		if grads[h.Buffer] == nil {
			grads[h.Buffer] = Buffer(h.Buffer.DType, h.Buffer.Len)
		}
		h.Buffer = grads[h.Buffer]
		return h
	}
	return &plan.AttentionGrad{Attention: *a, DOut: grad(a.Out), DQ: grad(a.Q), DK: grad(a.K), DV: grad(a.V)}
}

// WithDBias makes g compute the gradient of its bias too.
func WithDBias(g *plan.AttentionGrad) *plan.AttentionGrad {
	g.DBias = Buffer(g.Compute, g.Batch*g.Heads*g.Queries*g.Keys)
	return g
}

// Tensor lays a tensor out in a buffer of its own.
func (l HeadLayout) Tensor(elem graph.DType, batch, heads, rows, cols int) plan.Heads {
	h := plan.Heads{Stride: [4]int{heads * rows * cols, cols, heads * cols, 1}}
	if l == BHSD || l == Unaligned {
		if l == Unaligned {
			h.Offset, cols = 1, cols+1|1
		}
		h.Stride = [4]int{heads * rows * cols, rows * cols, cols, 1}
	}
	h.Buffer = Buffer(elem, h.Offset+batch*h.Stride[0])
	return h
}

// Operands gives a its Q, K, V and Out.
func (l HeadLayout) Operands(a *plan.Attention, elem graph.DType) {
	a.Q = l.Tensor(elem, a.Batch, a.Heads, a.Queries, a.Dim)
	a.K = l.Tensor(elem, a.Batch, a.KVHeads, a.Keys, a.Dim)
	a.V = l.Tensor(elem, a.Batch, a.KVHeads, a.Keys, a.ValueDim)
	a.Out = l.Tensor(elem, a.Batch, a.Heads, a.Queries, a.ValueDim)
	if l == PackedQKV {
		packQKV(a)
	}
}

func (c Attention) addSequences(a *plan.Attention) {
	if !c.Padded && c.Sequences == 0 {
		return
	}
	s, bounds := &plan.Sequences{Packed: !c.Padded, Count: c.Sequences, BottomRight: c.BottomRight}, c.Sequences+1
	if c.Padded {
		s.Count, bounds = c.Batch, c.Batch
	}
	s.Queries, s.Keys = Buffer(graph.I64, bounds), Buffer(graph.I64, bounds)
	a.Sequences, a.Lo, a.Hi = s, -min(c.Left, a.Queries+a.Keys), min(c.Right, a.Queries+a.Keys)
}

func packQKV(a *plan.Attention) {
	width, rows := a.Q.Stride[2]+a.K.Stride[2]+a.V.Stride[2], max(a.Queries, a.Keys)
	joined, offset := Buffer(a.Q.Buffer.DType, a.Batch*rows*width), 0
	for _, h := range []*plan.Heads{&a.Q, &a.K, &a.V} {
		own := h.Stride[2]
		*h = plan.Heads{Buffer: joined, Offset: offset, Stride: [4]int{rows * width, h.Stride[1], width, 1}}
		offset += own
	}
}

func (c Attention) bias(a *plan.Attention) plan.Heads {
	var h plan.Heads
	switch c.Bias {
	case NoBias:
		return h
	case FullBias:
		h.Stride = [4]int{a.Heads * a.Queries * a.Keys, a.Queries * a.Keys, a.Keys, 1}
	case SharedBias:
		h.Stride = [4]int{0, 0, a.Keys, 1}
	case KeyBias:
		h.Stride = [4]int{a.Keys, 0, 0, 1}
	case TransposedBias:
		h.Stride = [4]int{0, 0, 1, a.Queries}
	}
	h.Buffer = Buffer(a.Compute, h.At(a.Batch-1, a.Heads-1, a.Queries-1, a.Keys-1)+1)
	return h
}
