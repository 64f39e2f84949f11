package loop

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/emit"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// patches is a loop on the grid of patches.cuh: its largest load is contiguous along the rows.
type patches struct {
	*plan.Loop
	width, height, lanes int
	// Its first `down` reductions are over runs of span rows, and the others over runs of `across` columns.
	down, span, across int
}

// patched puts l on such a grid, if it has a store or short reductions that run
// across its largest load, and its sizes are whole patches.
func patched(l *plan.Loop) (patches, bool) {
	reducesRows, sumsColumns := l.Reduces()
	perRow := slices.ContainsFunc(l.Stores, func(s plan.Store) bool { return s.Mode == plan.PerRow })
	p := patches{height: patchHeight, lanes: patchLanes, down: len(emit.Reductions(l)), span: 1}
	if reducesRows {
		p.span = l.Cols
	}
	team := p.span / p.height
	if !usePatches || sumsColumns || perRow && !reducesRows || reducesRows && (p.span%p.height != 0 || team != emit.Pow2Factor(team, warpSize/patchLanes)) {
		return p, false
	}
	var ok bool
	if p.Loop, ok = upright(flattenReducing(l), p.span); !ok || p.Rows%p.height != 0 || p.Cols < minTile {
		return p, false
	}
	t := trafficOf(p.Loop)
	p.width = min(emit.Run(t.largestLoad().View, emit.VectorBytes/t.largestLoad().size()), emit.Pow2Factor(p.Cols, 2*emit.VectorBytes/l.Compute.Size()))
	turned := slices.ContainsFunc(t, func(s stream) bool { return s.stored && emit.RunDown(s.View, p.height) == p.height })
	return p, p.width > 1 && (turned || reducesRows) && registers(p.Loop)*float64(p.width*p.height) <= 4*heldRegisters
}

// flattenReducing is Flatten for a loop with row reductions, which the caller must place
// anew. A PerRow store becomes one at every point, of which a patch makes the first.
func flattenReducing(l *plan.Loop) *plan.Loop {
	l = clone(l)
	for i, s := range l.Stores {
		if s.Mode == plan.PerRow {
			l.Stores[i].Mode, l.Stores[i].View.Cols = plan.Each, nil
		}
	}
	return Flatten(l)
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
		return regrouped(l, wide, 1)
	}
	tall, wide, ok := traffic{*main}.transposition()
	if !ok || wide%span != 0 {
		return nil, false
	}
	return regrouped(l, tall, wide)
}

// regrouped takes the index of a loop of one row as (outer, cols, inner), and makes (outer, inner) the rows.
func regrouped(l *plan.Loop, cols, inner int) (*plan.Loop, bool) {
	possible := true
	out := reshaped(l, l.Cols/cols, cols, func(v *plan.View) {
		rest, below, first := v.Cols.Split(inner)
		above, middle, second := rest.Split(cols)
		possible = possible && first && second
		v.Rows, v.Cols = slices.Concat(above, below).Merged(), middle.Merged()
	})
	return out, possible
}

func (p patches) add(s *emit.Sequence, name string) {
	warps := min(emit.CeilPow2(emit.CeilDiv(p.Cols, p.lanes*p.width)), patchWarps)
	tiles := emit.CeilDiv(p.Cols, p.lanes*warps*p.width) * emit.CeilDiv(p.Rows, patchThreads/(p.lanes*warps)*p.height)
	addBody(s, p.Loop, emit.Kernel{
		Name: name, Header: "patches.cuh", Threads: patchThreads, Blocks: turns(p.Loop, tiles, 2*patchThreads, s.GPU.SMs),
		Statements: fmt.Sprintf("in_patches<%d, %d, %d, Spans<%d, %d, %d>>", patchThreads, p.lanes, warps, p.down, p.span, p.across),
	}, func(body *emit.Body, k *emit.Kernel) { k.Definitions = body.PatchStruct("Body", p.width, p.height, p.down) })
}
