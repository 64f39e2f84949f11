package loop

import (
	"errors"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// AreTotals reports whether w is loops that only sum the columns of stored matrices.
func AreTotals(w plan.Work) bool {
	h, ok := w.(*plan.Horizontal)
	return ok && !slices.ContainsFunc(h.Loops, func(l *plan.Loop) bool {
		return len(l.StoresOf(plan.ColumnSum)) < len(l.Stores) || slices.ContainsFunc(l.Instrs, func(in plan.Instr) bool { return in.Kind != plan.Load })
	})
}

// TotalsCandidates runs those with one launch for the loops that differ only in their buffers.
func TotalsCandidates(h *plan.Horizontal, gpu arch.Arch) ([]kernel.Candidate, error) {
	if slices.ContainsFunc(h.Loops, func(l *plan.Loop) bool { return l.Rows > gpu.Loop.ShortColumn }) {
		return nil, errors.New("long columns take two launches each")
	}
	return codegen.Only(gpu, func(s *codegen.Sequence) {
		for _, l := range h.Loops {
			finishSums(s, l, s.Name)
		}
		s.FuseHorizontally()
	}), nil
}
