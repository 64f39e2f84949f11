package plan

import "slices"

// HasView reports whether in's value comes from its View.
func (in Instr) HasView() bool { return in.Kind == Load || in.Kind == Index || in.Draws() }

// Draws reports whether in is a random number.
func (in Instr) Draws() bool { return in.Kind == Keep || in.Kind == Uniform }

// Reduces reports whether in reduces a row.
func (in Instr) Reduces() bool { return in.Kind == RowSum || in.Kind == RowMax }

// IsAccumulator reports whether in is an element of a GEMM's result.
func (in Instr) IsAccumulator() bool { return in.Kind == Accumulator || in.Kind == Accumulator2 }

func indices[T any](all []T, wanted func(T) bool) []int {
	var found []int
	for i, x := range all {
		if wanted(x) {
			found = append(found, i)
		}
	}
	return found
}

// ReducesColumns reports whether a store of this kind takes in a whole column.
func (k StoreKind) ReducesColumns() bool { return k == ColumnSum || k == ColumnMoments }

// Reductions lists the instructions that reduce a row.
func (l *Loop) Reductions() []int { return indices(l.Instrs, Instr.Reduces) }

// Draws lists the instructions that are random numbers.
func (l *Loop) Draws() []int { return indices(l.Instrs, Instr.Draws) }

// StoresOf lists the stores of one kind.
func (l *Loop) StoresOf(kind StoreKind) []int {
	return indices(l.Stores, func(s Store) bool { return s.Kind == kind })
}

// Has reports whether the loop has a store of that kind.
func (l *Loop) Has(kind StoreKind) bool {
	return slices.ContainsFunc(l.Stores, func(s Store) bool { return s.Kind == kind })
}

// Reduces reports whether the loop has any row reduction, and any store that reduces columns.
func (l *Loop) Reduces() (rows, cols bool) {
	return slices.ContainsFunc(l.Instrs, Instr.Reduces), l.Has(ColumnSum) || l.Has(ColumnMoments)
}

// Pointwise reports whether l reduces nothing, and stores every point.
func (l *Loop) Pointwise() bool {
	rows, _ := l.Reduces()
	return !rows && !slices.ContainsFunc(l.Stores, func(s Store) bool { return s.Kind != Each })
}

// Views lists the views of the stores, and then those of the instructions.
func (l *Loop) Views() []*View {
	var views []*View
	for i := range l.Stores {
		views = append(views, &l.Stores[i].View)
	}
	for _, i := range indices(l.Instrs, Instr.HasView) {
		views = append(views, &l.Instrs[i].View)
	}
	return views
}

// Axes is a set of the grid's indices.
type Axes uint8

const (
	ByRow Axes = 1 << iota // differs from row to row
	ByCol                  // differs from column to column
)

// Varies gives, for each instruction, the indices that its value depends on.
func (l *Loop) Varies() []Axes {
	axes := make([]Axes, len(l.Instrs))
	for i, in := range l.Instrs {
		for _, a := range in.Args {
			axes[i] |= axes[a]
		}
		if in.IsAccumulator() || in.HasView() && !in.View.Rows.Coalesce().Fixed() {
			axes[i] |= ByRow
		}
		if in.IsAccumulator() || in.HasView() && !in.View.Cols.Coalesce().Fixed() {
			axes[i] |= ByCol
		}
		if in.Reduces() {
			axes[i] &= ByRow
		}
	}
	return axes
}

// DependsOn reports, for each instruction, whether it is a source or is computed from one.
func (l *Loop) DependsOn(source func(Instr) bool) []bool {
	depends := make([]bool, len(l.Instrs))
	for i, in := range l.Instrs {
		depends[i] = source(in) || slices.ContainsFunc(in.Args, func(a int) bool { return depends[a] })
	}
	return depends
}

// Scalars reports, for each instruction, whether it is computed from constants
// and loads of single elements alone, and so can be hoisted out of the loop.
func (l *Loop) Scalars() []bool {
	scalar := l.DependsOn(func(in Instr) bool { return in.Kind != Const && in.Kind != Load && in.Kind != Apply })
	for i, axes := range l.Varies() {
		scalar[i] = !scalar[i] && axes == 0
	}
	return scalar
}

// Stages gives, for each instruction, the number of passes over a row after which its value is
// known. A reduction takes one more than its operand, so those with equal numbers can share a pass.
func (l *Loop) Stages() []int {
	stages := make([]int, len(l.Instrs))
	for i, in := range l.Instrs {
		for _, a := range in.Args {
			stages[i] = max(stages[i], stages[a])
		}
		if in.Reduces() {
			stages[i]++
		}
	}
	return stages
}
