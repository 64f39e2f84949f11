package emit

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// A loop's AbsMax stores are its peaks. A skeleton gives every pack's Results to
// a Peaks of absmax.cuh, which uses these members:
//
//	static constexpr int kPeaks;
//	struct Results { f32 peak[kPeaks]; };  // the largest magnitude in the pack
//	Tally* tally;
//	f32* peak_at(int k) const;

// maxPeaks is the number of absmax.cuh's Tally that a step has.
const maxPeaks = kernel.TallyBytes / 8

// Peaks lists the AbsMax stores.
func Peaks(l *plan.Loop) []int { return storesOf(l, plan.AbsMax) }

func (w *writer) peaks() {
	peaks := Peaks(w.loop)
	w.line("  static constexpr int kPeaks = %d;", len(peaks))
	if len(peaks) == 0 {
		return
	}
	var places strings.Builder
	for k, index := range peaks {
		v := w.loop.Stores[index].View
		fmt.Fprintf(&places, "k == %d ? %s + %d : ", k, w.pointer(v.Buffer), v.Offset)
	}
	w.line("  Tally* tally;")
	w.line("  FG_INLINE f32* peak_at(int k) const { return %snullptr; }", &places)
}
