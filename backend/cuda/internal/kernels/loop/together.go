package loop

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Independent returns the loops of as many leading steps as may run at once:
// pointwise ones, of which none touches what another writes. They must keep out
// of the arena, where different buffers share memory.
func Independent(steps []*plan.Step) []*plan.Loop {
	var loops []*plan.Loop
	read, written := map[*plan.Buffer]bool{}, map[*plan.Buffer]bool{}
	for _, step := range steps {
		l, ok := step.Work.(*plan.Loop)
		if !ok || len(codegen.Reductions(l)) > 0 || slices.ContainsFunc(l.Stores, func(s plan.Store) bool { return s.Kind != plan.Each }) {
			break
		}
		reads, writes := l.Buffers()
		if slices.ContainsFunc(reads, func(b *plan.Buffer) bool { return b.Class == plan.Arena || written[b] }) ||
			slices.ContainsFunc(writes, func(b *plan.Buffer) bool { return b.Class == plan.Arena || written[b] || read[b] }) {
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

// Together runs loops that Independent gave, with one launch for those that
// differ only in their buffers. A solver's step is mostly such loops, each too
// small to fill the card.
func Together(loops []*plan.Loop, name string, gpu arch.Arch) (kernel.Recipe, error) {
	s := &codegen.Sequence{GPU: gpu}
	for _, l := range loops {
		Append(s, l, name)
	}
	s.JoinTwins()
	return s.Recipe()
}
