package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// minHoisted is the least memory that is worth moving a step for. The step can
// then no longer run beside the one that takes over its memory, which only small steps gain from.
const minHoisted = 32 << 20

// hoist moves GEMMs ahead of the step at which most temporaries are alive, where
// that lets a large one die first. They are those that write only results: in
// training, the gradient of a weight, which is the last to read an activation.
func hoist(steps []*plan.Step) []*plan.Step {
	at := fullest(steps)
	readers, written := map[*plan.Buffer]int{}, map[*plan.Buffer]bool{} // from the fullest step on
	for _, s := range steps[at:] {
		reads, _ := s.Work.Buffers()
		for _, b := range reads {
			readers[b]++
		}
	}
	ordered, rest := slices.Clone(steps[:at]), []*plan.Step(nil)
	for _, s := range steps[at:] {
		reads, writes := s.Work.Buffers()
		_, isGEMM := s.Work.(*plan.GEMM)
		waits := slices.ContainsFunc(slices.Concat(reads, writes), func(b *plan.Buffer) bool { return written[b] })
		onlyResults := !slices.ContainsFunc(writes, func(b *plan.Buffer) bool { return b.Class != plan.Output })
		frees := slices.ContainsFunc(reads, func(b *plan.Buffer) bool {
			return b.Class == plan.Arena && readers[b] == 1 && b.Bytes() >= minHoisted
		})
		if isGEMM && !waits && onlyResults && frees {
			ordered = append(ordered, s)
			continue
		}
		rest = append(rest, s)
		for _, b := range writes {
			written[b] = true
		}
	}
	return append(ordered, rest...)
}

// fullest returns the index of the first step at which most bytes of temporaries are alive.
func fullest(steps []*plan.Step) int {
	growth := make([]int, len(steps)+1)
	for _, l := range livesOf(steps) {
		if l.Class == plan.Arena {
			growth[l.first] += l.Bytes()
			growth[l.last+1] -= l.Bytes()
		}
	}
	at, most, alive := 0, 0, 0
	for i := range steps {
		if alive += growth[i]; alive > most {
			at, most = i, alive
		}
	}
	return at
}
