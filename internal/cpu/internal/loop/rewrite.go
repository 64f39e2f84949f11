package loop

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Clone returns a copy of l whose instructions and stores can be replaced.
func Clone(l *plan.Loop) *plan.Loop {
	out := *l
	out.Instrs, out.Stores = slices.Clone(l.Instrs), slices.Clone(l.Stores)
	return &out
}

// Views lists the views of l's stores, and then those of its instructions.
func Views(l *plan.Loop) []*plan.View {
	var views []*plan.View
	for i := range l.Stores {
		views = append(views, &l.Stores[i].View)
	}
	for i := range l.Instrs {
		if hasView(l.Instrs[i]) {
			views = append(views, &l.Instrs[i].View)
		}
	}
	return views
}

func hasView(in plan.Instr) bool {
	return in.Kind == plan.Load || in.Kind == plan.Index || in.Kind == plan.Keep || in.Kind == plan.Uniform
}

func reduces(in plan.Instr) bool { return in.Kind == plan.RowSum || in.Kind == plan.RowMax }

// Spelled returns d with digits that multiply to n, even where d is a broadcast with none.
func Spelled(d layout.Layout, n int) layout.Layout {
	if d = d.Coalesce(); d.Fixed() {
		return layout.Layout{{Size: n}}.Coalesce()
	}
	return d
}

// explicit returns a copy of l whose views spell out their broadcasts.
func explicit(l *plan.Loop) *plan.Loop {
	l = Clone(l)
	for i := range l.Stores {
		switch s := &l.Stores[i]; s.Kind {
		case plan.PerRow:
			s.View.Cols = nil
		case plan.ColumnSum:
			s.View.Rows = nil
		case plan.Each, plan.AbsMax:
		}
	}
	for _, v := range Views(l) {
		v.Rows, v.Cols = Spelled(v.Rows, l.Rows), Spelled(v.Cols, l.Cols)
	}
	return l
}

// making returns l with the given stores, and only the instructions that they need.
func making(l *plan.Loop, stores []plan.Store) *plan.Loop {
	needed := make([]bool, len(l.Instrs))
	for _, s := range stores {
		needed[s.Value] = true
	}
	for i, in := range slices.Backward(l.Instrs) {
		for _, a := range in.Args {
			needed[a] = needed[a] || needed[i]
		}
	}
	out := &plan.Loop{Rows: l.Rows, Cols: l.Cols, Compute: l.Compute}
	renamed := make([]int, len(l.Instrs))
	for i, in := range l.Instrs {
		if needed[i] {
			renamed[i] = Emit(out, in, func(a int) int { return renamed[a] })
		}
	}
	for _, s := range stores {
		s.Value = renamed[s.Value]
		out.Stores = append(out.Stores, s)
	}
	return out
}

// Emit appends in to l with its arguments renamed, and returns its index.
func Emit(l *plan.Loop, in plan.Instr, rename func(int) int) int {
	in.Args = slices.Clone(in.Args)
	for n, a := range in.Args {
		in.Args[n] = rename(a)
	}
	l.Instrs = append(l.Instrs, in)
	return len(l.Instrs) - 1
}

// compileApart prepares a loop that stores values per row but reduces none. The
// rows get a loop of their own, which comes last since it may update what the other reads.
func compileApart(env *work.Env, l *plan.Loop) work.Step {
	var steps work.Steps
	if others := slices.DeleteFunc(slices.Clone(l.Stores), isPerRow); len(others) > 0 {
		steps = append(steps, Compile(env, making(l, others)))
	}
	rows := making(l, slices.DeleteFunc(slices.Clone(l.Stores), func(s plan.Store) bool { return !isPerRow(s) }))
	rows.Cols = 1
	return append(steps, Compile(env, rows))
}

// compileLongRows prepares a loop whose rows are too long for a tile. It finds
// the reductions that depend on no other, in one pass that reduces each tile and
// one that combines the tiles, and then compiles the rest, which loads them.
func compileLongRows(env *work.Env, l *plan.Loop) work.Step {
	var ready []int
	var stores []plan.Store
	waits := make([]bool, len(l.Instrs))
	for i, in := range l.Instrs {
		blocked := slices.ContainsFunc(in.Args, func(a int) bool { return waits[a] })
		if waits[i] = blocked || reduces(in); reduces(in) && !blocked {
			// The view is a stand-in until the tile is chosen.
			ready, stores = append(ready, i), append(stores, plan.Store{Kind: plan.PerRow, Value: i,
				View: plan.View{Buffer: &plan.Buffer{DType: l.Compute}}})
		}
	}
	tiles := newPass(env, making(l, stores))
	combine := &plan.Loop{Rows: l.Rows, Cols: tiles.across, Compute: l.Compute}
	rest := Clone(l)
	for n, i := range ready {
		partial := plan.Dense(env.Temp(l.Compute, l.Rows*tiles.across), l.Rows, tiles.across)
		whole := plan.Dense(env.Temp(l.Compute, l.Rows), l.Rows, 1)
		tiles.redirect(env, n, partial)
		combine.Instrs = append(combine.Instrs,
			plan.Instr{Kind: plan.Load, View: partial}, plan.Instr{Kind: l.Instrs[i].Kind, Args: []int{2 * n}})
		combine.Stores = append(combine.Stores, plan.Store{Kind: plan.PerRow, Value: 2*n + 1, View: whole})
		rest.Instrs[i] = plan.Instr{Kind: plan.Load, View: whole}
	}
	return work.Steps{tiles, Compile(env, combine), Compile(env, making(rest, rest.Stores))}
}

// maxUnroll is the longest row that is reduced by elementwise ops: a 3×3 pooling window.
const maxUnroll = 9

// unrolled turns a loop with short rows into one with a single column, which
// has a copy of each instruction for every column of l. Its vectors then run
// down l's rows, where they would have been mostly padding.
func unrolled(l *plan.Loop) *plan.Loop {
	out := &plan.Loop{Rows: l.Rows, Cols: 1, Compute: l.Compute}
	fixed, copies := l.PerRow(), make([][]int, len(l.Instrs))
	at := func(i, col int) int { return copies[i][col%len(copies[i])] }
	column := func(v plan.View, col int) plan.View {
		return plan.View{Buffer: v.Buffer, Offset: v.At(0, col), Rows: v.Rows}
	}
	for i, in := range l.Instrs {
		if reduces(in) {
			total := at(in.Args[0], 0)
			if in.Kind == plan.RowSum { // no sum is -0
				out.Instrs = append(out.Instrs, plan.Instr{Kind: plan.Const}, plan.Instr{Kind: plan.Apply, Op: graph.Add, Args: []int{total, len(out.Instrs)}})
				total = len(out.Instrs) - 1
			}
			for col := 1; col < l.Cols; col++ {
				out.Instrs = append(out.Instrs, plan.Instr{Kind: plan.Apply, Op: reducers[in.Kind], Args: []int{total, at(in.Args[0], col)}})
				total = len(out.Instrs) - 1
			}
			copies[i] = []int{total}
			continue
		}
		for col := 0; col == 0 || col < l.Cols && !fixed[i]; col++ {
			in.View = column(l.Instrs[i].View, col)
			copies[i] = append(copies[i], Emit(out, in, func(a int) int { return at(a, col) }))
		}
	}
	for _, s := range l.Stores {
		for col := 0; col == 0 || col < l.Cols && s.Kind == plan.Each; col++ {
			out.Stores = append(out.Stores, plan.Store{Value: at(s.Value, col), View: column(s.View, col)})
		}
	}
	return out
}

var reducers = map[plan.Kind]graph.Op{plan.RowSum: graph.Add, plan.RowMax: graph.Max}
