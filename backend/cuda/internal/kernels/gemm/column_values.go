package gemm

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// A convolution's epilogue has many values that are the same in every row, such as a batch norm's scale.
// They are computed where row vectors would be fetched, and pose as those.

// splitColumnValues returns a loop of one row that stores such values of l, and l with loads from placeholder
// in their place, in the same order. The first is nil if there are none.
func splitColumnValues(l *plan.Loop, placeholder *plan.Buffer) (columns, rest *plan.Loop) {
	if l.Cols%2 != 0 { // vectors are fetched in pairs
		return nil, l
	}
	varies, draws := l.Varies(), l.DependsOn(plan.Instr.Draws)
	ofColumn := func(i int) bool { return varies[i] == plan.ByCol && !draws[i] }
	needed := make([]bool, len(l.Instrs))
	for i, in := range l.Instrs {
		for _, a := range in.Args {
			needed[a] = needed[a] || !ofColumn(i)
		}
	}
	for _, s := range l.Stores {
		needed[s.Value] = true
	}
	var stores []plan.Store
	rest = l.Clone()
	for i := range l.Instrs {
		if needed[i] && ofColumn(i) {
			view := plan.View{Buffer: placeholder, Rows: layout.Of(l.Rows, 0), Cols: layout.Dense(l.Cols)}
			rest.Instrs[i], stores = plan.Instr{Kind: plan.Load, View: view}, append(stores, plan.Store{Value: i, View: view})
		}
	}
	if stores == nil {
		return nil, l
	}
	return l.Prune(stores), rest.Prune(rest.Stores)
}

// vectorsSource defines the struct that computes e's column values, if it has any, and gives the body of Epilogue::vectors.
func (e *epilogue) vectorsSource() (definition, statements string) {
	early := on(e.loads, vector)
	if e.columnValues == nil {
		return "", fmt.Sprintf("return {%s};", codegen.Join(early, ", ", func(_ int, a access) string { return fmt.Sprintf("body.load_r%d(0, col)", a.index) }))
	}
	return e.columnValues.Struct("ColumnValues", codegen.Shape{Width: e.width}),
		fmt.Sprintf("const auto x = column_values.compute(column_values.load(0, col), 0, col); return {%s};",
			codegen.Join(early, ", ", func(k int, _ access) string { return fmt.Sprint("x.s", k) }))
}

// keepsVectors reports whether blocks keep to their columns, and so hold the row vectors in shared memory.
func (e *epilogue) keepsVectors() bool { return e.columnSums() > 0 && e.columnValues != nil }

// vectorBytes is what those take for so many columns.
func (e *epilogue) vectorBytes(width int) int {
	if !e.keepsVectors() {
		return 0
	}
	return width / e.width * codegen.RoundUp(count(e.loads, vector)*e.width*graph.F32.Size(), codegen.VectorBytes)
}
