package attention

import (
	"unsafe"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// descale multiplies the rows of a block of keys or values by their factors.
type descale struct {
	set     *simd.Set
	view    *tile.View
	mul     simd.Map
	factors work.Area
}

// newDescale returns nil if v is absent.
func newDescale(env *work.Env, set *simd.Set, v plan.View) *descale {
	if v.Buffer == nil {
		return nil
	}
	return &descale{set, tile.NewView(env, set, v), set.Map(graph.Mul), env.Reserve(keyBlock * set.Bytes())}
}

func (d *descale) apply(w *work.Worker, at unsafe.Pointer, r tile.Rect) {
	block, factors := d.set.Dense(at, r.Cols), simd.Operand{At: w.Scratch(d.factors), Row: d.set.Bytes()}
	d.view.Splat(factors, r)
	d.mul(r.Rows, d.set.Vectors(r.Cols), block, block, factors, simd.Operand{})
}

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
