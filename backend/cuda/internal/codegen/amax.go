package codegen

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// A loop's AbsMax stores are its amaxes. A skeleton gives every pack's Results to
// the Amaxes of common/absmax.cuh, which uses these members:
//
//	static constexpr int kAmaxes;
//	struct Results { f32 amax[kAmaxes]; };  // the largest magnitude in the pack
//	static f32 larger(int k, f32 a, f32 b);
//	Tally* tally;
//	f32* amax_at(int k) const;

// maxAmaxes is the number of common/absmax.cuh's Tally that a step has.
const maxAmaxes = kernel.AmaxTallyBytes / 8

// skipsNaN reports whether s finds a finite maximum. Its magnitudes are then NaN where
// they would be 0, and its comparisons skip those, which takes an epilogue fewer instructions.
func (w *writer) skipsNaN(s plan.Store) bool { return w.loop.Instrs[s.Value].Op == graph.FiniteAbs }

func (w *writer) magnitude(s plan.Store) string {
	if w.skipsNaN(s) {
		return fmt.Sprintf("f32(op::abs_or_nan(r%d))", w.loop.Instrs[s.Value].Args[0])
	}
	return fmt.Sprintf("fabsf(r%d)", s.Value)
}

func (w *writer) amaxes() {
	amaxes := w.loop.StoresOf(plan.AbsMax)
	w.line("  static constexpr int kAmaxes = %d;", len(amaxes))
	if len(amaxes) == 0 {
		return
	}
	var places, skipping strings.Builder
	for k, index := range amaxes {
		v := w.loop.Stores[index].View
		fmt.Fprintf(&places, "k == %d ? %s + %d : ", k, w.pointer(v.Buffer), v.Offset)
		if w.skipsNaN(w.loop.Stores[index]) {
			fmt.Fprintf(&skipping, "k == %d || ", k)
		}
	}
	w.line("  static FG_INLINE f32 larger(int k, f32 a, f32 b) { return %sfalse ? fmaxf(a, b) : op::max(a, b); }", &skipping)
	w.line("  Tally* tally;")
	w.line("  FG_INLINE f32* amax_at(int k) const { return %snullptr; }", &places)
}
