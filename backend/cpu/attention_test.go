package cpu

import (
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/plantest"
)

// heads lays out [batch, head, row, col], or with heads inside rows.
func heads(dtype graph.DType, interleaved bool, batch, count, rows, cols int) plan.Heads {
	h := plan.Heads{Buffer: &plan.Buffer{DType: dtype, Len: batch * count * rows * cols}, Stride: [4]int{count * rows * cols, rows * cols, cols, 1}}
	if interleaved {
		h.Stride[1], h.Stride[2] = cols, count*cols
	}
	return h
}

// withOperands gives a the buffers of both passes.
func withOperands(a plan.Attention, dtype graph.DType, interleaved bool) *plan.AttentionGrad {
	query := func(cols int) plan.Heads { return heads(dtype, interleaved, a.Batch, a.Heads, a.Queries, cols) }
	key := func(cols int) plan.Heads { return heads(dtype, interleaved, a.Batch, a.KVHeads, a.Keys, cols) }
	a.Q, a.K, a.V, a.Out = query(a.Dim), key(a.Dim), key(a.ValueDim), query(a.ValueDim)
	a.LSE = &plan.Buffer{DType: a.Compute, Len: a.Batch * a.Heads * a.Queries}
	return &plan.AttentionGrad{Attention: a, DOut: query(a.ValueDim), DQ: query(a.Dim), DK: key(a.Dim), DV: key(a.ValueDim)}
}

func TestAttention(t *testing.T) {
	eachCase(t, 120, func(t *testing.T, d dice) {
		a := plan.Attention{Batch: 1 + d.IntN(2), KVHeads: 1 + d.IntN(2), Compute: d.compute(), Scale: pick(d, 0.3, -0.7, 0)}
		a.Heads, a.Queries, a.Keys = a.KVHeads*(1+d.IntN(2)), pick(d, 1, 5, 32, 70), pick(d, 3, 33, 64, 140, 300)
		a.Dim, a.ValueDim = pick(d, 2, 7, 16, 20), pick(d, 3, 8, 16, 33)
		a.Lo, a.Hi = 1-a.Queries, a.Keys-1
		if !d.oneIn(3) {
			a.Lo = pick(d, a.Lo, a.Lo+d.IntN(a.Queries), d.IntN(a.Keys-2))
			a.Hi = min(a.Hi, pick(d, a.Hi, max(a.Lo+2, 0), max(a.Lo+2+d.IntN(40), 2-a.Queries/2)))
		}
		if d.oneIn(3) {
			a.Dropout = plan.Dropout{Ordinal: 2, Threshold: 16384, Scale: 4.0 / 3}
		}
		if d.oneIn(4) {
			a.ScaleAt = plan.View{Buffer: &plan.Buffer{DType: a.Compute, Len: 2}, Offset: 1}
		}
		if d.oneIn(3) {
			a.Bias = heads(a.Compute, false, 1, a.Heads, a.Queries, a.Keys)
			a.Bias.Stride[0] = 0
			a.Bias.Stride[d.IntN(3)] = 0
		}
		g := withOperands(a, d.storage(a.Compute), d.oneIn(2))
		in := plantest.Random(g, d.Uint64())
		if a.Bias.Buffer != nil && a.Queries > 1 && a.Bias.Stride[2] != 0 {
			for key := range a.Keys {
				in.Tensor(a.Bias.Buffer).Set(a.Bias.At(0, 0, 1, key), math.Inf(-1))
			}
		}
		check(t, &g.Attention, a.Compute, in)
		must(t, plantest.Run(&g.Attention, in, random))
		check(t, g, a.Compute, in)
	})
}
