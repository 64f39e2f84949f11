package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// fuseHorizontally makes one step of neighbouring loops that do not depend on each other, where the target gains by it.
func fuseHorizontally(steps []*plan.Step, target plan.Target) []*plan.Step {
	var fused []*plan.Step
	for len(steps) > 0 {
		loops := updates(steps)
		if len(loops) < 2 {
			loops = reductions(steps)
		}
		n := max(len(loops), 1)
		if work := (&plan.Horizontal{Loops: loops}); n > 1 && target.CanFuse(work) == nil {
			fused = append(fused, combined(steps[:n], work))
		} else if n > 1 && loops[0].Pointwise() { // no part of a declined run is proposed again, which keeps the time linear
			fused = append(fused, steps[:n]...)
		} else {
			fused, n = append(fused, steps[0]), 1
		}
		steps = steps[n:]
	}
	return fused
}

// updates returns the leading pointwise loops, if the first updates a parameter in place. A solver's step is mostly
// such loops, each too small to fill a card. None may touch the arena, or all their temporaries would live at once.
func updates(steps []*plan.Step) []*plan.Loop {
	if _, writes := steps[0].Work.Buffers(); !anyOf(plan.InOut, writes) {
		return nil
	}
	return independent(steps, func(l *plan.Loop) bool { return l.Pointwise() && !anyOf(plan.Arena, slices.Concat(l.Buffers())) })
}

// reductions returns up to two leading loops that reduce rows. They may be able to
// share one pass over their operand, as the two forms of MXFP8 do.
func reductions(steps []*plan.Step) []*plan.Loop {
	return independent(steps[:min(2, len(steps))], func(l *plan.Loop) bool {
		rows, _ := l.Reduces()
		return rows
	})
}

func anyOf(class plan.StorageClass, buffers []*plan.Buffer) bool {
	return slices.ContainsFunc(buffers, func(b *plan.Buffer) bool { return b.Class == class })
}

// independent returns the loops of as many leading steps as suit, and touch nothing that another of them writes.
func independent(steps []*plan.Step, suits func(*plan.Loop) bool) []*plan.Loop {
	var loops []*plan.Loop
	read, written := map[*plan.Buffer]bool{}, map[*plan.Buffer]bool{}
	for _, step := range steps {
		l, ok := step.Work.(*plan.Loop)
		if !ok || !suits(l) {
			break
		}
		reads, writes := l.Buffers()
		if slices.ContainsFunc(reads, func(b *plan.Buffer) bool { return written[b] }) ||
			slices.ContainsFunc(writes, func(b *plan.Buffer) bool { return written[b] || read[b] }) {
			break
		}
		for _, b := range reads {
			read[b] = true
		}
		for _, b := range writes {
			written[b] = true
		}
		loops = append(loops, l)
	}
	return loops
}

// combined is the step that runs w in place of several, with their sources and their reasons, each once.
func combined(steps []*plan.Step, w plan.Work) *plan.Step {
	var sources, unfused []string
	for _, s := range steps {
		sources, unfused = append(sources, s.Sources...), append(unfused, s.Unfused...)
	}
	return &plan.Step{Name: steps[0].Name, Sources: lists.Unique(sources), Unfused: lists.Unique(unfused), Work: w}
}
