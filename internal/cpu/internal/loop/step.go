package loop

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// maxUnroll is the longest row that is reduced by elementwise ops: a 3×3 pooling window.
// Vectors then run down the rows, where they would have been mostly padding.
const maxUnroll = 9

// Compile prepares a loop, as one pass over its grid or as several.
func Compile(env *work.Env, l *plan.Loop) work.Step {
	if l.Has(plan.AbsMax) {
		// Reducing rows would cost a transposed store its square tiles.
		perRow := !slices.ContainsFunc(l.Stores, func(s plan.Store) bool { return innerStride(s.View.Cols) > 1 })
		partial, totals := l.SplitAbsMax(perRow, env.Temp)
		return work.Steps{Compile(env, partial), CompileAll(env, totals)}
	}
	l = l.Explicit()
	reducesRows, sumsColumns := l.Reduces()
	switch perRow := l.Has(plan.PerRow); {
	case reducesRows && l.Cols > maxRow:
		return compileLongRows(env, l)
	case l.Cols == 1 && !sumsColumns && (reducesRows || perRow),
		reducesRows && !sumsColumns && l.Cols <= maxUnroll && l.Rows >= 4*l.Cols:
		return Compile(env, l.Unroll())
	case perRow && !reducesRows && l.Cols > 1:
		return CompileAll(env, l.SplitPerRow())
	case !reducesRows && !sumsColumns:
		l = vectorized(l, env.ISA.For(l.Compute).Lanes)
	}
	return compilePass(env, l)
}

// CompileAll prepares loops that run in order.
func CompileAll(env *work.Env, loops []*plan.Loop) work.Steps {
	return lists.Map(loops, func(l *plan.Loop) work.Step { return Compile(env, l) })
}

// compileLongRows prepares a loop whose rows are too long for a tile. It finds
// the reductions that depend on no other, in one pass that reduces each tile and
// one that combines the tiles, and then compiles the rest, which loads them.
func compileLongRows(env *work.Env, l *plan.Loop) work.Step {
	stages := l.Stages()
	first := slices.DeleteFunc(l.Reductions(), func(i int) bool { return stages[i] > 1 })
	reduce, rest := l.SplitReductions(first, env.Temp)
	tiles := newPass(env, reduce)
	combine := &plan.Loop{Rows: l.Rows, Cols: tiles.across, Compute: l.Compute}
	for k, s := range reduce.Stores {
		partial := plan.Dense(env.Temp(l.Compute, l.Rows*tiles.across), l.Rows, tiles.across)
		tiles.redirect(env, k, partial)
		loaded := combine.Add(plan.Instr{Kind: plan.Load, View: partial})
		s.Value = combine.Add(plan.Instr{Kind: reduce.Instrs[s.Value].Kind, Args: []int{loaded}})
		combine.Stores = append(combine.Stores, s)
	}
	return work.Steps{tiles, Compile(env, combine), Compile(env, rest)}
}

// pass is a job whose tasks each take a group of rows, one tile wide.
type pass struct {
	*Program
	rows, cols     int
	groupRows      int
	groups, across int
	cycles         int
}

const (
	// maxGroups is about the number of tasks in a tall loop that sums columns,
	// whatever the number of threads, unless maxSummed calls for more.
	maxGroups = 128
	// minSummed is the fewest rows that are worth a partial sum, and more than maxSummed would drift.
	minSummed, maxSummed = 32, 256
)

func newPass(env *work.Env, l *plan.Loop) *pass {
	p := &pass{Program: NewProgram(env, l, l.Cols), rows: l.Rows, cols: l.Cols}
	p.groupRows, p.across = p.TileRows, work.Ceil(l.Cols, p.TileCols)
	if len(p.sums) > 0 {
		p.groupRows = work.RoundUp(min(max(work.Ceil(l.Rows, work.Ceil(maxGroups, p.across)), minSummed, 4*p.TileRows), maxSummed), p.TileRows)
	}
	p.groups = work.Ceil(l.Rows, p.groupRows)
	p.cycles = work.Cycles(p.Cycles * float64(l.Rows) * float64(p.set.Pad(l.Cols)))
	return p
}

// compilePass prepares a loop whose reductions, if any, fit a tile. When groups
// of rows sum columns apart, a second loop adds up their sums.
func compilePass(env *work.Env, l *plan.Loop) work.Step {
	p := newPass(env, l)
	if len(p.sums) == 0 || p.groups == 1 {
		return p
	}
	partial, total := l.SplitColumnSums(p.groups, env.Temp)
	for _, k := range l.StoresOf(plan.ColumnSum) {
		p.redirect(env, k, partial.Stores[k].View)
	}
	return work.Steps{p, compilePass(env, total)}
}

// redirect makes store n of the loop write to v: a sum of columns at the number
// of its group of rows, and a value per row at the number of its tile.
func (p *pass) redirect(env *work.Env, n int, v plan.View) {
	for _, ops := range [][]op{p.ops, p.sums} {
		for i := range ops {
			if ops[i].value == 0 && ops[i].store == n {
				ops[i].view = tile.NewView(env, p.set, v)
			}
		}
	}
}

// Run implements work.Step.
func (p *pass) Run(t *work.Team) error {
	t.Do(p, p.groups*p.across, p.cycles)
	return nil
}

// Task implements work.Job.
func (p *pass) Task(w *work.Worker, task int) {
	group, col := task/p.across, task%p.across*p.TileCols
	cols := min(p.TileCols, p.cols-col)
	for i := range p.sums {
		p.set.Copy(1, p.set.Vectors(cols), p.set.Dense(w.Scratch(p.sums[i].area), cols), p.zero)
	}
	end := min(p.rows, (group+1)*p.groupRows)
	for row := group * p.groupRows; row < end; row += p.TileRows {
		p.eval(w, tile.Rect{Row: row, Col: col, Rows: min(p.TileRows, end-row), Cols: cols}, nil)
	}
	for i := range p.sums {
		sum := &p.sums[i]
		sum.view.Store(p.set.Dense(w.Scratch(sum.area), cols), tile.Rect{Row: group, Col: col, Rows: 1, Cols: cols})
	}
}
