// Package loop runs plan.Loops, alone and as the epilogues of GEMMs.
//
// It interprets a loop one instruction at a time over a tile that fits the L1
// cache, so that dispatch costs little and intermediates never reach memory.
package loop

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// full is the axes of a value that varies along both. Any value is computed only along its
// own axes: one that is fixed along a row takes one vector for the row.
const full = plan.ByRow | plan.ByCol

type action uint8

const (
	apply action = iota
	load
	generate
	constant
	first
	second
	reduceRow
	storeEach
	storeRow
	sumColumns
	yield
)

// op is an instruction or a store. Values are numbered from 1; value 0 is the
// empty operand that stands for an argument that is absent.
type op struct {
	action  action
	axes    plan.Axes
	value   int // the one it defines
	x, y, z int
	store   int       // its index in the loop's Stores, or in yields
	area    work.Area // where it is computed, or where columns are summed

	kernel simd.Map
	reduce simd.Move
	fixed  simd.Operand
	source *tile.Source
	view   *tile.View
	copied bool       // a load that must not stay in place
	target *tile.View // the store that the value may be computed straight into
}

// Program evaluates a loop on tiles.
type Program struct {
	TileRows, TileCols int
	Cycles             float64 // a rough cost of one element

	set     *simd.Set
	ops     []op
	sums    []op         // those that sum columns
	streams []*tile.View // the views whose rows are contiguous and distinct
	zero    simd.Operand

	prefetched   []*tile.View
	prefetchCols int
}

// NewProgram compiles l for rectangles at most width columns wide. If l reduces
// rows that are longer than maxRow, each tile reduces only its own columns.
// The instructions listed in yields replace the Accumulators that Finish is given.
func NewProgram(env *work.Env, l *plan.Loop, width int, yields ...int) *Program {
	p := &Program{set: env.ISA.For(l.Compute)}
	p.translate(env, l)
	// The first goes last, because the second may be the accumulator that it replaces.
	for n, value := range slices.Backward(yields) {
		p.ops = append(p.ops, op{action: yield, x: value + 1, store: n})
	}
	for _, o := range p.ops {
		if v := o.view; v != nil && v.Native && v.Cols.Inner().Stride == v.Size && v.Rows.Inner().Stride != 0 {
			p.streams = append(p.streams, v)
		}
	}
	env.NeedValues(len(l.Instrs) + 1)
	slots, count := p.assignSlots(len(l.Instrs))
	p.chooseTile(l, width, count[full])
	p.planPrefetches(l)

	areas := map[slot]work.Area{}
	for i := range p.ops {
		o := &p.ops[i]
		if o.action == sumColumns {
			o.area, p.zero = env.Reserve(p.bytes(plan.ByCol)), p.set.Constant(0)
			p.sums = append(p.sums, *o)
		} else if s, ok := slots[o.value]; ok {
			if _, ok := areas[s]; !ok {
				// The gap keeps loads from waiting on stores a multiple of 4 KiB away.
				areas[s] = env.Reserve(p.bytes(s.axes) + 5*simd.MaxVectorBytes)
			}
			o.area = areas[s]
		}
	}
	return p
}

func (p *Program) bytes(s plan.Axes) int {
	rows, vectors := p.extent(s, p.TileRows, p.set.Vectors(p.TileCols))
	return rows * vectors * p.set.Bytes()
}

func (p *Program) extent(s plan.Axes, rows, vectors int) (int, int) {
	if s&plan.ByRow == 0 {
		rows = 1
	}
	if s&plan.ByCol == 0 {
		vectors = 1
	}
	return rows, vectors
}

// translate lists the ops. A store follows its value at once, while that is in
// cache, unless the loop also reads the buffer: then it waits until the end.
func (p *Program) translate(env *work.Env, l *plan.Loop) {
	reads, writes := l.Buffers()
	varies := l.Varies()
	var late []op
	for i, in := range l.Instrs {
		o := p.instruction(env, in, varies[i])
		o.value = i + 1
		var stores []op
		for n, s := range l.Stores {
			if s.Value != i {
				continue
			}
			store := op{action: storeActions[s.Kind], x: o.value, store: n, view: tile.NewView(env, p.set, s.View)}
			p.Cycles += moveCycles(s.View)
			if slices.Contains(reads, s.View.Buffer) {
				late = append(late, store)
				o.copied = in.Kind == plan.Load && slices.Contains(writes, in.View.Buffer)
				continue
			}
			if stores = append(stores, store); s.Kind == plan.Each && o.target == nil && store.view.Native {
				o.target = store.view
			}
		}
		p.ops = append(append(p.ops, o), stores...)
	}
	p.ops = append(p.ops, late...)
}

var storeActions = [...]action{plan.Each: storeEach, plan.PerRow: storeRow, plan.ColumnSum: sumColumns}

func (p *Program) instruction(env *work.Env, in plan.Instr, axes plan.Axes) op {
	o := op{axes: axes}
	var args [3]int
	for n, a := range in.Args {
		args[n] = a + 1
	}
	o.x, o.y, o.z = args[0], args[1], args[2]
	cycles := 2 / float64(p.set.Lanes)
	switch in.Kind {
	case plan.Apply:
		o.kernel = p.set.Map(in.Op)
	case plan.Load:
		o.action, o.view = load, tile.NewView(env, p.set, in.View)
		cycles = moveCycles(in.View)
	case plan.Index, plan.Keep, plan.Uniform:
		o.action, o.source = generate, tile.NewSource(env, p.set, in)
		cycles = 1
	case plan.Const:
		o.action, o.fixed = constant, p.set.Constant(in.Value)
	case plan.Accumulator:
		o.action = first
	case plan.Accumulator2:
		o.action = second
	case plan.RowSum:
		o.action, o.reduce = reduceRow, p.set.RowSum
	case plan.RowMax:
		o.action, o.reduce = reduceRow, p.set.RowMax
	}
	if o.axes&plan.ByCol != 0 {
		p.Cycles += cycles
	}
	return o
}

func moveCycles(v plan.View) float64 {
	if innerStride(v.Cols) > 1 {
		return 1
	}
	return 0.25
}
