package attention

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// weightRounding rounds softmax weights as an FP8 tensor core needs them.
type weightRounding struct {
	round    simd.Map
	up, down simd.Operand
}

// newWeightRounding returns nil unless both of a's GEMMs are in FP8.
func newWeightRounding(set *simd.Set, a *plan.Attention) *weightRounding {
	if a.Q.Buffer.DType != graph.E4M3 {
		return nil
	}
	return &weightRounding{set.Map(graph.RoundE4M3), set.Constant(plan.WeightScale), set.Constant(1.0 / plan.WeightScale)}
}

func (r *weightRounding) apply(b *block, rows int, weights simd.Operand) {
	b.apply(b.mul, rows, weights, weights, r.up)
	b.apply(r.round, rows, weights, weights, simd.Operand{})
	b.apply(b.mul, rows, weights, weights, r.down)
}
