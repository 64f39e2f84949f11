package loop

import (
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	tileBudget = 24 << 10 // bytes of live values, most of the smallest L1 cache in use
	maxRow     = 1 << 13  // elements of the longest row that is reduced in one tile
)

// slot is a place for a value with the given axes. Values share slots when their lives
// do not overlap, and an op may overwrite an argument that it is last to use.
type slot struct {
	axes  plan.Axes
	index int
}

func (p *Program) assignSlots(values int) (slots map[int]slot, count [full + 1]int) {
	lastUse := make([]int, values+1)
	for i, o := range p.ops {
		lastUse[o.value], lastUse[o.x], lastUse[o.y], lastUse[o.z] = i, i, i, i
	}
	slots = map[int]slot{}
	var free [full + 1][]slot
	release := func(value, now int) {
		if s, ok := slots[value]; ok && lastUse[value] == now {
			free[s.axes], lastUse[value] = append(free[s.axes], s), -1
		}
	}
	for i, o := range p.ops {
		release(o.x, i)
		release(o.y, i)
		release(o.z, i)
		if o.value == 0 || o.action == constant || o.action == first || o.action == second {
			continue
		}
		if n := len(free[o.axes]); n > 0 {
			slots[o.value], free[o.axes] = free[o.axes][n-1], free[o.axes][:n-1]
		} else {
			slots[o.value] = slot{o.axes, count[o.axes]}
			count[o.axes]++
		}
		release(o.value, i)
	}
	return slots, count
}

// chooseTile depends on the loop alone, since tiles decide the order of sums.
func (p *Program) chooseTile(l *plan.Loop, width, live int) {
	elements := min(max(tileBudget/(live+1)/p.set.Size, 512), 2048)
	limit, transposing := elements, l.Rows > 1 && transposes(l)
	switch reducesRows, sumsColumns := l.Reduces(); {
	case reducesRows && width <= maxRow:
		limit = width
	case reducesRows && transposing:
		limit = 256
	case reducesRows:
	case transposing:
		limit = 64
	case l.Rows > 1 && sumsColumns:
		limit = 256
	}
	p.TileCols = width
	if width > limit {
		p.TileCols = work.Piece(width, limit, simd.MaxVectorBytes/4)
	}
	p.TileRows = min(l.Rows, max(1, elements/p.set.Pad(p.TileCols)))
	// Transposes go in blocks, and GEMMs hand their epilogues whole strips.
	unit := simd.StripRows
	if transposing {
		unit, p.TileRows = p.set.Block, min(l.Rows, max(p.TileRows, p.set.Block))
	}
	switch {
	case p.TileRows == l.Rows:
	case p.TileRows >= unit:
		p.TileRows -= p.TileRows % unit
	case p.TileRows > unit/2:
		p.TileRows = unit / 2
	}
}
