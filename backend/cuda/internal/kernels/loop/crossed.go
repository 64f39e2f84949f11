package loop

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Pair is two loops that run in one pass.
type Pair struct{ patches }

// Crossed pairs the first two steps, if they reduce short runs of one matrix along
// its rows and down its columns, as the two forms of MXFP8 do.
func Crossed(steps []*plan.Step) (Pair, bool) {
	if len(steps) < 2 {
		return Pair{}, false
	}
	a, first := steps[0].Work.(*plan.Loop)
	b, second := steps[1].Work.(*plan.Loop)
	if !first || !second || interfere(a, b) || interfere(b, a) {
		return Pair{}, false
	}
	p, ok := cross(a, b)
	if !ok {
		p, ok = cross(b, a)
	}
	return Pair{p}, ok
}

// Recipe gives the launch that runs both loops.
func (p Pair) Recipe(name string, gpu arch.Arch) (kernel.Recipe, error) {
	s := &codegen.Sequence{GPU: gpu}
	p.add(s, name)
	return s.Recipe()
}

// interfere reports whether a writes memory that b touches. Buffers of the arena may share theirs.
func interfere(a, b *plan.Loop) bool {
	_, written := a.Buffers()
	reads, writes := b.Buffers()
	return slices.ContainsFunc(slices.Concat(reads, writes), func(x *plan.Buffer) bool {
		return slices.ContainsFunc(written, func(y *plan.Buffer) bool {
			return x == y || x.Class == plan.Arena && y.Class == plan.Arena && x.Offset < y.Offset+y.Bytes() && y.Offset < x.Offset+x.Bytes()
		})
	})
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
