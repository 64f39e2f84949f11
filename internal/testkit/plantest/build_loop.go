package plantest

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Builder writes a loop, an epilogue or a score function. Values are the numbers of its instructions.
type Builder struct{ plan.Loop }

// Loop starts a loop that computes in the type that suits storage in d.
func Loop(rows, cols int, d graph.DType) *Builder {
	b := &Builder{plan.Loop{Rows: rows, Cols: cols, Compute: graph.F32}}
	if d == graph.F64 || d.IsInt() {
		b.Compute = d
	}
	return b
}

// Strided makes a matrix of the loop's shape.
func (b *Builder) Strided(d graph.DType, rowStride, colStride int) plan.View {
	return View(d, 0, Modes(b.Rows, rowStride), Modes(b.Cols, colStride))
}

// Matrix makes a row-major matrix.
func (b *Builder) Matrix(d graph.DType) plan.View { return b.Strided(d, b.Cols, 1) }

// RowVector makes a vector with an element for each column, such as a bias.
func (b *Builder) RowVector(d graph.DType) plan.View { return b.Strided(d, 0, 1) }

// ColumnVector makes a vector with an element for each row.
func (b *Builder) ColumnVector(d graph.DType) plan.View { return b.Strided(d, 1, 0) }

// Load reads a view.
func (b *Builder) Load(v plan.View) int { return b.Add(plan.Instr{Kind: plan.Load, View: v}) }

// Index is a view's offset, as a number.
func (b *Builder) Index(v plan.View) int { return b.Add(plan.Instr{Kind: plan.Index, View: v}) }

// Const is a number.
func (b *Builder) Const(x float64) int { return b.Add(plan.Instr{Kind: plan.Const, Value: x}) }

// Accumulator is the element of A·B in an epilogue, and the scaled score in a score function.
func (b *Builder) Accumulator() int { return b.Add(plan.Instr{Kind: plan.Accumulator}) }

// Accumulator2 is the element of A·B2.
func (b *Builder) Accumulator2() int { return b.Add(plan.Instr{Kind: plan.Accumulator2}) }

// Reduce is the RowSum or RowMax of x.
func (b *Builder) Reduce(kind plan.Kind, x int) int {
	return b.Add(plan.Instr{Kind: kind, Args: []int{x}})
}

// Mean is the mean of x over its row.
func (b *Builder) Mean(x int) int {
	return b.Apply(graph.Mul, b.Reduce(plan.RowSum, x), b.Const(1/float64(b.Cols)))
}

// Keep is a dropout mask that drops with the given chance, numbering elements row by row.
func (b *Builder) Keep(ordinal int, chance float64) int {
	return b.Add(plan.Instr{Kind: plan.Keep, Ordinal: ordinal, Threshold: philox.Threshold(chance), View: plan.Dense(nil, b.Rows, b.Cols)})
}

// Dropout drops a tenth of x.
func (b *Builder) Dropout(x int) int { return b.DropoutAt(2, x) }

// DropoutAt is Dropout with the mask of the given ordinal.
func (b *Builder) DropoutAt(ordinal, x int) int {
	return b.Apply(graph.Select, b.Keep(ordinal, 0.1), b.Apply(graph.Mul, x, b.Const(1/0.9)), b.Const(0))
}

// GELU is the tanh form.
func (b *Builder) GELU(x int) int {
	inner := b.Apply(graph.Mul, x, b.Apply(graph.Add, b.Const(0.7978845608), b.Apply(graph.Mul, b.Const(0.0356774081), b.Apply(graph.Mul, x, x))))
	return b.Apply(graph.Mul, b.Apply(graph.Mul, x, b.Const(0.5)), b.Apply(graph.Add, b.Const(1), b.Apply(graph.Tanh, inner)))
}

// Store writes x, and returns the loop.
func (b *Builder) Store(kind plan.StoreKind, v plan.View, x int) *plan.Loop {
	b.Stores = append(b.Stores, plan.Store{Kind: kind, Value: x, View: v})
	return &b.Loop
}
