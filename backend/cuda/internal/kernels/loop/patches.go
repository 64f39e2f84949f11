package loop

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	// patchHeight gives a transposed store 8 bytes of FP8, or 16 of a 16-bit type.
	// Wider types would fill half a sector at a time, and run faster in tiles.
	patchHeight = 8
	// patchRegisters is the most that a patch's operands and results may take.
	patchRegisters = 160
	// lineLanes packs of 16 bytes fill a cache line.
	lineLanes = 8
)

// patches is a loop on the grid of common/patches.cuh: its largest load is contiguous along the rows.
type patches struct {
	*plan.Loop
	width, lanes int
	// Its first `down` reductions are over runs of span rows, and the others over runs of `across` columns.
	down, span, across int
}

// patched puts l on such a grid, if it has a store or short reductions that run
// across its largest load, and its sizes are whole patches.
func patched(l *plan.Loop) (patches, bool) {
	reducesRows, sumsColumns := l.Reduces()
	p := patches{lanes: lineLanes, span: 1}
	fits := !l.Has(plan.PerRow)
	if reducesRows { // taller tiles put more of a transposed result's scales in one sector
		p.lanes, p.down, p.span = lineLanes/2, len(l.Reductions()), l.Cols
		fits = p.span == patchHeight*codegen.Pow2Factor(p.span/patchHeight, arch.WarpSize/p.lanes)
	}
	if sumsColumns || !fits {
		return p, false
	}
	if p.Loop, fits = upright(l.Flatten(), p.span); !fits || p.Rows%patchHeight != 0 || p.Cols < minTile {
		return p, false
	}
	t := trafficOf(p.Loop)
	main := t.largestLoad()
	p.width = min(codegen.Run(main.View, codegen.VectorBytes/main.size()), 2*codegen.VectorBytes/l.Compute.Size())
	if reducesRows || main.Slack() == 0 { // only padded rows may end in a ragged patch
		p.width = codegen.Pow2Factor(p.Cols, p.width)
	}
	transposed := slices.ContainsFunc(t, func(s stream) bool {
		return s.stored && codegen.RunDown(s.View, codegen.VectorBytes/s.size()) >= patchHeight
	})
	return p, p.width > 1 && (transposed || reducesRows) && p.registers() <= patchRegisters
}

// registers estimates what a patch's operands and results take.
func (p patches) registers() int {
	bytes := 0
	for _, s := range trafficOf(p.Loop) {
		bytes += s.size()
		if !s.stored && p.down > 0 { // it is widened, and lives through the reduction
			bytes += p.Compute.Size() - s.size()
		}
	}
	return bytes * p.width * patchHeight / 4
}

// upright splits a loop of one row into rows along which its largest load is
// contiguous. Runs of span indices, if that is over 1, become runs of rows.
func upright(l *plan.Loop, span int) (*plan.Loop, bool) {
	t := trafficOf(l)
	main := t.largestLoad()
	if main == nil {
		return nil, false
	}
	if innermost(main.Cols).Stride == 1 {
		_, wide, ok := t.transposition()
		if !ok || span > 1 {
			return nil, false
		}
		return l.Unflatten(wide, 1)
	}
	tall, wide, ok := traffic{*main}.transposition()
	if !ok || wide%span != 0 {
		return nil, false
	}
	return l.Unflatten(tall, wide)
}
