package loop

import (
	"errors"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// BatchedCandidates runs pointwise loops with one launch for those that differ only in their buffers.
func BatchedCandidates(h *plan.Horizontal, gpu arch.Arch) ([]kernel.Candidate, error) {
	if slices.ContainsFunc(h.Loops, func(l *plan.Loop) bool { return !l.Pointwise() }) {
		return nil, errors.New("only pointwise loops share launches")
	}
	return kernel.Only(func(name string) (kernel.Recipe, error) {
		s := &codegen.Sequence{GPU: gpu}
		for _, l := range h.Loops {
			Append(s, l, name)
		}
		s.JoinTwins()
		return s.Recipe()
	}), nil
}

// CrossedCandidates runs two loops in one pass, if they reduce short runs of one
// matrix along its rows and down its columns, as the two forms of MXFP8 do.
func CrossedCandidates(h *plan.Horizontal, gpu arch.Arch) ([]kernel.Candidate, error) {
	if len(h.Loops) != 2 || h.Loops[0].Pointwise() || h.Loops[1].Pointwise() {
		return nil, errors.New("it takes two loops that reduce")
	}
	p, ok := cross(h.Loops[0], h.Loops[1])
	if !ok {
		p, ok = cross(h.Loops[1], h.Loops[0])
	}
	if !ok {
		return nil, errors.New("the loops do not reduce short runs along and down one matrix")
	}
	return kernel.Only(func(name string) (kernel.Recipe, error) {
		s := &codegen.Sequence{GPU: gpu}
		p.add(s, name)
		return s.Recipe()
	}), nil
}

func cross(along, down *plan.Loop) (patches, bool) {
	p, ok := patched(down)
	reducesRows, sumsColumns := along.Reduces()
	if !ok || p.down == 0 || !reducesRows || sumsColumns || along.Compute != down.Compute || along.Rows*along.Cols != p.Rows*p.Cols {
		return p, false
	}
	team := along.Cols / p.width
	p.across, p.lanes = along.Cols, max(p.lanes, team)
	if p.Cols%p.across != 0 || p.across != p.width*codegen.Pow2Factor(team, warpSize) || p.lanes*p.span/patchHeight > warpSize {
		return p, false
	}
	other, ok := along.Flatten().Unflatten(p.Cols, 1)
	if !ok {
		return p, false
	}
	x, y := trafficOf(p.Loop).largestLoad(), trafficOf(other).largestLoad()
	if y == nil || x.Buffer != y.Buffer || x.Offset != y.Offset || !slices.Equal(x.Rows, y.Rows) || !slices.Equal(x.Cols, y.Cols) {
		return p, false
	}
	p.Inline(other)
	return p, true
}
