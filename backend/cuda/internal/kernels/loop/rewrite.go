package loop

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// reshaped copies l onto another grid, passing each view through change.
func reshaped(l *plan.Loop, rows, cols int, change func(*plan.View)) *plan.Loop {
	out := &plan.Loop{Rows: rows, Cols: cols, Compute: l.Compute, Instrs: slices.Clone(l.Instrs), Stores: slices.Clone(l.Stores)}
	for i := range out.Instrs {
		change(&out.Instrs[i].View)
	}
	for i := range out.Stores {
		change(&out.Stores[i].View)
	}
	return out
}

func clone(l *plan.Loop) *plan.Loop { return reshaped(l, l.Rows, l.Cols, func(*plan.View) {}) }

// spelled gives a broadcast that has no digits the one that it stands for.
func spelled(d layout.Layout, extent int) layout.Layout {
	if len(d) == 0 {
		return layout.Layout{{Size: extent}}
	}
	return d
}

// Flatten returns l, which has no reductions, as a single row.
func Flatten(l *plan.Loop) *plan.Loop {
	return reshaped(l, 1, l.Rows*l.Cols, func(v *plan.View) {
		v.Rows, v.Cols = nil, slices.Concat(spelled(v.Rows, l.Rows), spelled(v.Cols, l.Cols)).Coalesce()
	})
}

// splitPerRow moves the PerRow stores of a loop with no row reduction to a loop
// of one column, to be run afterwards. perRow is nil if none is needed.
func splitPerRow(l *plan.Loop) (rest, perRow *plan.Loop) {
	rest = clone(l)
	perRow = reshaped(l, l.Rows, 1, func(v *plan.View) { v.Cols = nil })
	rest.Stores, perRow.Stores = nil, nil
	for _, s := range l.Stores {
		to := rest
		if s.Kind == plan.PerRow {
			s.Kind, s.View.Cols = plan.Each, nil
			if l.Cols > 1 {
				to = perRow
			}
		}
		to.Stores = append(to.Stores, s)
	}
	if perRow.Stores == nil {
		return rest, nil
	}
	return pruned(rest), pruned(perRow)
}

// pruned replaces the instructions that no store of l needs by constants, so
// that their views do not sway the layout. It changes l and returns it.
func pruned(l *plan.Loop) *plan.Loop {
	live := make([]bool, len(l.Instrs))
	for _, s := range l.Stores {
		live[s.Value] = true
	}
	for i, in := range slices.Backward(l.Instrs) {
		if !live[i] {
			l.Instrs[i] = plan.Instr{Kind: plan.Const}
			continue
		}
		for _, a := range in.Args {
			live[a] = true
		}
	}
	return l
}

// splitReductions returns a loop that leaves l's row reductions in scratch
// memory, and one that loads them and does the rest.
func splitReductions(s *codegen.Sequence, l *plan.Loop) (reduce, rest *plan.Loop) {
	reduce, rest = clone(l), clone(l)
	reduce.Stores = nil
	for _, i := range codegen.Reductions(l) {
		v := plan.Dense(s.Scratch(l.Compute, l.Rows), l.Rows, 1)
		reduce.Stores = append(reduce.Stores, plan.Store{Kind: plan.PerRow, Value: i, View: v})
		v.Cols = layout.Layout{{Size: l.Cols}}.Coalesce()
		rest.Instrs[i] = plan.Instr{Kind: plan.Load, View: v}
	}
	return pruned(reduce), pruned(rest)
}

// splitSums returns a copy of l whose column sums go to scratch memory, one row
// for each slab of its rows, and a loop that adds up the slabs.
func splitSums(s *codegen.Sequence, l *plan.Loop, slabs int) (partial, finish *plan.Loop) {
	partial, finish = clone(l), &plan.Loop{Rows: slabs, Cols: l.Cols, Compute: l.Compute}
	for k, i := range codegen.ColumnSums(l) {
		v, target := plan.Dense(s.Scratch(l.Compute, slabs*l.Cols), slabs, l.Cols), l.Stores[i].View
		partial.Stores[i].View, target.Rows = v, nil
		finish.Instrs = append(finish.Instrs, plan.Instr{Kind: plan.Load, View: v})
		finish.Stores = append(finish.Stores, plan.Store{Kind: plan.ColumnSum, Value: k, View: target})
	}
	return partial, finish
}
