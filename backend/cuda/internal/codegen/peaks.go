package codegen

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// A loop's AbsMax stores are its peaks. A skeleton gives every pack's Results to
// a Peaks of common/absmax.cuh, which uses these members:
//
//	static constexpr int kPeaks;
//	struct Results { f32 peak[kPeaks]; };  // the largest magnitude in the pack
//	static f32 higher(int k, f32 a, f32 b);
//	Tally* tally;
//	f32* peak_at(int k) const;

// maxPeaks is the number of common/absmax.cuh's Tally that a step has.
const maxPeaks = kernel.TallyBytes / 8

// skipsNaN reports whether s finds a finite maximum. Its magnitudes are then NaN where
// they would be 0, and its comparisons skip those, which takes an epilogue fewer instructions.
func (w *writer) skipsNaN(s plan.Store) bool { return w.loop.Instrs[s.Value].Op == graph.FiniteAbs }

func (w *writer) magnitude(s plan.Store) string {
	if w.skipsNaN(s) {
		return fmt.Sprintf("f32(op::abs_or_nan(r%d))", w.loop.Instrs[s.Value].Args[0])
	}
	return fmt.Sprintf("fabsf(r%d)", s.Value)
}

func (w *writer) peaks() {
	peaks := w.loop.StoresOf(plan.AbsMax)
	w.line("  static constexpr int kPeaks = %d;", len(peaks))
	if len(peaks) == 0 {
		return
	}
	var places, skipping strings.Builder
	for k, index := range peaks {
		v := w.loop.Stores[index].View
		fmt.Fprintf(&places, "k == %d ? %s + %d : ", k, w.pointer(v.Buffer), v.Offset)
		if w.skipsNaN(w.loop.Stores[index]) {
			fmt.Fprintf(&skipping, "k == %d || ", k)
		}
	}
	w.line("  static FG_INLINE f32 higher(int k, f32 a, f32 b) { return %sfalse ? fmaxf(a, b) : op::max(a, b); }", &skipping)
	w.line("  Tally* tally;")
	w.line("  FG_INLINE f32* peak_at(int k) const { return %snullptr; }", &places)
}
