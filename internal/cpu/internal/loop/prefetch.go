package loop

import (
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// A tile reads each operand in one burst, so memory would idle during its other instructions. In a
// long flat loop with many of those, such as a solver's, each prefetches a part of the next tile.
const (
	minPrefetchedBytes = 256 << 10 // of each operand
	minPrefetchingOps  = 8
)

func (p *Program) planPrefetches(l *plan.Loop) {
	var loads []*tile.View
	applies := 0
	for _, o := range p.ops {
		if o.action == apply && o.axes&plan.ByCol != 0 {
			applies++
		} else if o.action == load && len(o.view.Cols) == 1 && o.view.Cols[0].Stride == o.view.Size {
			loads = append(loads, o.view)
		}
	}
	if l.Rows == 1 && l.Cols*p.set.Size >= minPrefetchedBytes && applies >= minPrefetchingOps {
		p.prefetched, p.prefetchCols = loads, work.RoundUp(work.Ceil(p.TileCols, applies), p.set.Lanes)
	}
}

// prefetch starts on the next part of the operands, from a column on.
func (p *Program) prefetch(col int) {
	for _, v := range p.prefetched {
		simd.Prefetch(uintptr(v.Origin())+uintptr(col*v.Size), p.prefetchCols*v.Size)
	}
}
