package plan

import (
	"github.com/fusegraph/fusegraph/graph"
)

// Loop fission: each of these splits a loop into loops that, run in the order returned, store what it stores.

// Temp supplies a buffer of n elements that lasts until the last of those loops has run.
type Temp func(d graph.DType, n int) *Buffer

// SplitPerRow turns the PerRow stores of a loop with no row reduction into Each stores
// of a loop of one column. That comes last, since it may update what the rest reads.
func (l *Loop) SplitPerRow() []*Loop {
	if !l.Has(PerRow) {
		return []*Loop{l}
	}
	var rest, perRow []Store
	for _, s := range l.Stores {
		apart := s.Kind == PerRow || l.Cols == 1
		if s.Kind == PerRow {
			s.Kind = Each
		}
		if apart {
			perRow = append(perRow, s)
		} else {
			rest = append(rest, s)
		}
	}
	column := l.Prune(perRow).onGrid(l.Rows, 1, func(v View) View {
		v.Cols = nil
		return v
	})
	if rest == nil {
		return []*Loop{column}
	}
	return []*Loop{l.Prune(rest), column}
}

// SplitReductions returns a loop whose store k leaves the row reduction
// reductions[k] in a temporary, and one that loads those and does the rest.
func (l *Loop) SplitReductions(reductions []int, temp Temp) (reduce, rest *Loop) {
	rest = l.Clone()
	var stores []Store
	for _, i := range reductions {
		v := Dense(temp(l.Compute, l.Rows), l.Rows, 1)
		stores = append(stores, Store{Kind: PerRow, Value: i, View: v})
		rest.Instrs[i] = Instr{Kind: Load, View: v.Explicit(l.Rows, l.Cols)}
	}
	return l.Prune(stores), rest.Prune(rest.Stores)
}

// SplitColumnSums returns a copy of l whose column sums each go to a temporary of that many rows,
// and a loop that adds those up. The back end sums a part of l's rows into each, and so fills them all.
func (l *Loop) SplitColumnSums(parts int, temp Temp) (partial, total *Loop) {
	partial, total = l.Clone(), &Loop{Rows: parts, Cols: l.Cols, Compute: l.Compute}
	for _, k := range l.StoresOf(ColumnSum) {
		v, target := Dense(temp(l.Compute, parts*l.Cols), parts, l.Cols), l.Stores[k].View
		partial.Stores[k].View, target.Rows = v, nil
		total.Stores = append(total.Stores, Store{Kind: ColumnSum, Value: total.Add(Instr{Kind: Load, View: v}), View: target})
	}
	return partial, total
}

// SplitAbsMax returns a copy of l that leaves the magnitudes for each AbsMax store, or with
// perRow each row's largest, in a temporary, and a loop for each that finds the largest there.
func (l *Loop) SplitAbsMax(perRow bool, temp Temp) (partial *Loop, totals []*Loop) {
	partial = l.Clone()
	for _, k := range l.StoresOf(AbsMax) {
		s := l.Stores[k]
		kind, cols, value := Each, l.Cols, partial.Apply(graph.Abs, s.Value)
		if perRow {
			kind, cols, value = PerRow, 1, partial.Add(Instr{Kind: RowMax, Args: []int{value}})
		}
		parts := temp(l.Compute, l.Rows*cols)
		partial.Stores[k] = Store{Kind: kind, Value: value, View: Dense(parts, l.Rows, cols)}
		totals = append(totals, &Loop{
			Rows: 1, Cols: parts.Len, Compute: l.Compute,
			Instrs: []Instr{{Kind: Load, View: Dense(parts, 1, parts.Len)}, {Kind: RowMax, Args: []int{0}}},
			Stores: []Store{{Kind: PerRow, Value: 1, View: View{Buffer: s.View.Buffer, Offset: s.View.Offset}}},
		})
	}
	return partial, totals
}
