// Package attentiontest builds attention steps for the tests of GPU kernels.
package attentiontest

import (
	"cmp"
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Layout is the order of a tensor's axes in memory.
type Layout uint8

const (
	BSHD      Layout = iota // batch, position, head, column
	BHSD                    // batch, head, position, column
	Packed                  // Q, K and V side by side in one BSHD buffer
	Unaligned               // BHSD, with an odd offset and odd gaps between rows
)

// Bias says which axes a bias has.
type Bias uint8

const (
	NoBias     Bias = iota
	FullBias        // all four
	SharedBias      // query and key
	KeyBias         // batch and key, as a padding mask has
	TurnedBias      // key, then query
)

// Open is a side of a window that has no bound.
const Open = math.MaxInt32

// Case describes a step. KVHeads, Keys and ValueDim default to Heads, Queries and Dim.
type Case struct {
	Name                  string
	Batch, Heads, KVHeads int
	Queries, Keys         int
	Dim, ValueDim         int
	Left, Right           int // query i sees keys i-Left to i+Right
	Layout                Layout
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
func (c Case) Step(elem graph.DType) *plan.Attention {
	a := &plan.Attention{
		Batch: c.Batch, Heads: c.Heads, KVHeads: cmp.Or(c.KVHeads, c.Heads),
		Queries: c.Queries, Keys: cmp.Or(c.Keys, c.Queries), Dim: c.Dim, ValueDim: cmp.Or(c.ValueDim, c.Dim),
		Compute: graph.F32, Scale: 1 / math.Sqrt(float64(c.Dim)),
	}
	a.Lo, a.Hi = max(-c.Left, 1-a.Queries), min(c.Right, a.Keys-1)
	if elem == graph.F64 {
		a.Compute = graph.F64
	}
	a.Q = c.Tensor(elem, a.Heads, a.Queries, a.Dim)
	a.K = c.Tensor(elem, a.KVHeads, a.Keys, a.Dim)
	a.V = c.Tensor(elem, a.KVHeads, a.Keys, a.ValueDim)
	a.Out = c.Tensor(elem, a.Heads, a.Queries, a.ValueDim)
	if c.Layout == Packed {
		pack(a)
	}
	a.Bias, a.Score = c.bias(a), c.Score.function(a)
	c.addSequences(a)
	if c.Sinks {
		a.Sinks = &plan.Buffer{DType: a.Compute, Len: a.Heads}
	}
	if c.Dropout != 0 {
		a.Dropout = plan.Dropout{Ordinal: 5, Threshold: philox.Threshold(c.Dropout), Scale: 1 / (1 - c.Dropout)}
	}
	if c.FirstKey != 0 { // the second half of the heads and of the queries
		row := (c.FirstKey + a.Keys + 7) &^ 7
		head := 2 * a.Queries * row
		a.Dropout.Part = &plan.View{
			Offset: a.Heads*head + a.Queries*row + c.FirstKey,
			Rows:   layout.Layout{{Size: a.Batch, Stride: 2 * a.Heads * head}, {Size: a.Heads, Stride: head}, {Size: a.Queries, Stride: row}}.Coalesce(),
			Cols:   layout.Layout{{Size: a.Keys, Stride: 1}}.Coalesce(),
		}
	}
	if c.RunTimeScale {
		a.ScaleAt = plan.View{Buffer: &plan.Buffer{DType: a.Compute, Len: 2}, Offset: 1}
	}
	if c.LSE {
		a.LSE = &plan.Buffer{DType: a.Compute, Len: a.Batch * a.Heads * a.Queries}
	}
	return a
}

// FP8 builds the step on FP8 tensor cores, with a descale for each tensor.
func (c Case) FP8(out graph.DType, promote int) *plan.Attention {
	a, descales := c.Step(graph.E4M3), &plan.Buffer{DType: graph.F32, Len: 3}
	a.Out.Buffer.DType, a.Promote = out, promote
	for i, d := range []*plan.Heads{&a.DescaleQ, &a.DescaleK, &a.DescaleV} {
		*d = plan.Heads{Buffer: descales, Offset: i}
	}
	return a
}

// FP8Cache builds the step with only K and V in FP8, and a descale for each of their rows.
func (c Case) FP8Cache(elem graph.DType) *plan.Attention {
	a, narrow := c.Step(elem), c.Step(graph.E4M3)
	a.K, a.V = narrow.K, narrow.V
	a.DescaleK, a.DescaleV = c.Tensor(graph.E8M0, a.KVHeads, a.Keys, 1), c.Tensor(graph.E8M0, a.KVHeads, a.Keys, 1)
	return a
}

// Tensor lays a tensor of the case's batch size out in a buffer of its own.
func (c Case) Tensor(elem graph.DType, heads, rows, cols int) plan.Heads {
	h := plan.Heads{Stride: [4]int{heads * rows * cols, cols, heads * cols, 1}}
	if c.Layout == BHSD || c.Layout == Unaligned {
		if c.Layout == Unaligned {
			h.Offset, cols = 1, cols+1|1
		}
		h.Stride = [4]int{heads * rows * cols, rows * cols, cols, 1}
	}
	h.Buffer = &plan.Buffer{DType: elem, Len: h.Offset + c.Batch*h.Stride[0]}
	return h
}

func (c Case) addSequences(a *plan.Attention) {
	if !c.Padded && c.Sequences == 0 {
		return
	}
	s, bounds := &plan.Sequences{Packed: !c.Padded, Count: c.Sequences, BottomRight: c.BottomRight}, c.Sequences+1
	if c.Padded {
		s.Count, bounds = c.Batch, c.Batch
	}
	s.Queries, s.Keys = &plan.Buffer{DType: graph.I64, Len: bounds}, &plan.Buffer{DType: graph.I64, Len: bounds}
	a.Sequences, a.Lo, a.Hi = s, -min(c.Left, a.Queries+a.Keys), min(c.Right, a.Queries+a.Keys)
}

func pack(a *plan.Attention) {
	width, rows := a.Q.Stride[2]+a.K.Stride[2]+a.V.Stride[2], max(a.Queries, a.Keys)
	joined, offset := &plan.Buffer{DType: a.Q.Buffer.DType, Len: a.Batch * rows * width}, 0
	for _, h := range []*plan.Heads{&a.Q, &a.K, &a.V} {
		own := h.Stride[2]
		*h = plan.Heads{Buffer: joined, Offset: offset, Stride: [4]int{rows * width, h.Stride[1], width, 1}}
		offset += own
	}
}

func (c Case) bias(a *plan.Attention) plan.Heads {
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
	case TurnedBias:
		h.Stride = [4]int{0, 0, 1, a.Queries}
	}
	h.Buffer = &plan.Buffer{DType: a.Compute, Len: h.At(a.Batch-1, a.Heads-1, a.Queries-1, a.Keys-1) + 1}
	return h
}

// Pairs counts the pairs of a query and a key that it sees, over all heads.
func Pairs(a *plan.Attention) int {
	pairs := 0
	for i := range a.Queries {
		pairs += max(min(i+a.Hi+1, a.Keys)-max(i+a.Lo, 0), 0)
	}
	return pairs * a.Batch * a.Heads
}

// Benchmarks holds the attention of the project's benchmark cases, and neighbours of them.
var Benchmarks = []Case{
	{Name: "A1", Batch: 1, Heads: 32, KVHeads: 8, Queries: 16384, Dim: 128, Left: 4095},
	{Name: "A2", Batch: 4, Heads: 32, KVHeads: 8, Queries: 8192, Dim: 128, Left: 1023},
	{Name: "A3", Batch: 4, Heads: 8, KVHeads: 4, Queries: 8192, Dim: 256, Left: 1023},
	{Name: "A4", Batch: 8, Heads: 12, Queries: 8192, Dim: 64, Left: 64, Right: 64},
	{Name: "A5", Batch: 2, Heads: 32, KVHeads: 8, Queries: 8192, Dim: 128, Left: Open},
	{Name: "B1", Batch: 2, Heads: 16, KVHeads: 4, Queries: 4096, Dim: 128, Left: 1023, Layout: Packed},
	{Name: "B2", Batch: 8, Heads: 4, Queries: 256, Dim: 64, Left: 63, Layout: Packed},
	{Name: "A2near", Batch: 4, Heads: 32, KVHeads: 8, Queries: 8000, Dim: 128, Left: 776},
	{Name: "A3near", Batch: 4, Heads: 8, KVHeads: 4, Queries: 8000, Dim: 256, Left: 776},
	{Name: "A4near", Batch: 8, Heads: 12, Queries: 8000, Dim: 64, Left: 70, Right: 70},
	{Name: "A5near", Batch: 2, Heads: 32, KVHeads: 8, Queries: 8000, Dim: 128, Left: Open},
}
