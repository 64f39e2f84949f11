package attentiontest

import (
	"math"

	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// FarScores names the one of Extremes whose gradients are ill-conditioned.
const FarScores = "scores far below zero"

// Extremes lists ways to put the ends of float32's range into the operands of a step in which every query sees
// every key. The unfused graph gives the reference's result for each. dOut has no buffer in a forward step.
func Extremes(a *plan.Attention, dOut plan.Heads) map[string]func(plantest.Memory) {
	const col, key = 3, 21
	largest := math.MaxFloat32
	if a.TF32 { // to which more would round as infinite, in a matmul too
		largest = 0x1.ffcp127
	}
	// set changes one column of the rows from first to end, in every head.
	set := func(m plantest.Memory, h plan.Heads, heads, first, end int, to func(float64) float64) {
		if h.Buffer == nil {
			return
		}
		values := m.Tensor(h.Buffer)
		for n := range a.Batch * heads * (end - first) {
			i := h.At(n/(end-first)/heads, n/(end-first)%heads, first+n%(end-first), col)
			values.Set(i, to(values.At(i)))
		}
	}
	always := func(x float64) func(float64) float64 { return func(float64) float64 { return x } }
	signed := func(x float64) func(float64) float64 {
		return func(old float64) float64 { return math.Copysign(x, old) }
	}
	return map[string]func(plantest.Memory){
		"a key of -Inf": func(m plantest.Memory) {
			set(m, a.Q, a.Heads, 0, a.Queries, func(x float64) float64 { return math.Abs(x) + 0.1 })
			set(m, a.K, a.KVHeads, key, key+1, always(math.Inf(-1)))
		},
		"an infinite value": func(m plantest.Memory) { set(m, a.V, a.KVHeads, key, key+1, always(math.Inf(1))) },
		"an infinite query and gradient": func(m plantest.Memory) {
			set(m, a.Q, 1, 0, 1, always(math.Inf(1)))
			set(m, dOut, a.Heads, a.Queries-1, a.Queries, always(math.Inf(-1)))
		},
		"the largest key": func(m plantest.Memory) {
			set(m, a.Q, a.Heads, 0, a.Queries, signed(0x1p-125))
			set(m, a.K, a.KVHeads, key, key+1, always(largest))
		},
		"values near the largest": func(m plantest.Memory) {
			set(m, a.V, a.KVHeads, 0, a.Keys, func(x float64) float64 { return largest * min(1, 0.75+x) })
			set(m, dOut, a.Heads, 0, a.Queries, signed(0x1p-125))
		},
		FarScores: func(m plantest.Memory) {
			set(m, a.Q, a.Heads, 0, a.Queries, always(0x1p50))
			set(m, a.K, a.KVHeads, 0, a.Keys, always(-0x1p51))
			set(m, a.K, a.KVHeads, key, key+1, always(-0x1p50))
			set(m, dOut, a.Heads, 0, a.Queries, always(0))
		},
	}
}
