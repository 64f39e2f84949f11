package plantest

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/parallel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// operand gives the value of a First or Second instruction at a column.
type operand func(kind plan.Kind, col int) float64

// values returns each instruction's value at the given columns of a row, which
// must be all of them if the loop reduces rows.
func (e evaluator) values(l *plan.Loop, row int, cols []int, accumulator operand) [][]float64 {
	values := make([][]float64, len(l.Instrs))
	for n, in := range l.Instrs {
		v := make([]float64, len(cols))
		for j, col := range cols {
			switch in.Kind {
			case plan.Load:
				v[j] = e.at(in.View.Buffer, in.View.At(row, col))
			case plan.Const:
				v[j] = in.Value
			case plan.Apply:
				var args [3]float64
				for k, a := range in.Args {
					args[k] = values[a][j]
				}
				if v[j] = graph.Apply(in.Op, args[0], args[1], args[2]); l.Compute.IsInt() { // small enough not to wrap
					v[j] = float64(in.Op.Integer()(int64(args[0]), int64(args[1]), int64(args[2])))
				}
			case plan.Index:
				v[j] = float64(in.View.At(row, col))
			case plan.Keep:
				if e.random.Keep(in.Ordinal, uint64(in.View.At(row, col)), in.Threshold) {
					v[j] = 1
				}
			case plan.Uniform:
				v[j] = e.random.Uniform(in.Ordinal, uint64(in.View.At(row, col)))
			case plan.RowSum, plan.RowMax:
				if v[j] = v[0]; j == 0 {
					v[j] = reduce(in.Kind, values[in.Args[0]])
				}
			case plan.Accumulator, plan.Accumulator2:
				v[j] = accumulator(in.Kind, swapped(col, in.Swap))
			}
		}
		values[n] = v
	}
	return values
}

// reduce halves the row, so that a long sum is accurate enough to judge float64 kernels.
func reduce(kind plan.Kind, row []float64) float64 {
	switch half := len(row) / 2; {
	case len(row) == 0:
		return math.Inf(-1) // only the scores of a query that sees no key are empty
	case len(row) == 1:
		return row[0]
	case kind == plan.RowSum:
		return reduce(kind, row[:half]) + reduce(kind, row[half:])
	}
	return slices.Max(row)
}

// storeRow records what one row of a loop stores, column sums apart. For an
// AbsMax that is the row's own, which foldMaxima completes.
func (e evaluator) storeRow(out Result, l *plan.Loop, row int, accumulator operand) {
	values := e.values(l, row, All(l.Cols), accumulator)
	for _, s := range l.Stores {
		switch s.Kind {
		case plan.Each:
			for col, v := range values[s.Value] {
				out.add(s.View.Buffer, s.View.At(row, col), v)
			}
		case plan.PerRow:
			out.add(s.View.Buffer, s.View.At(row, 0), values[s.Value][0])
		case plan.AbsMax:
			out.add(s.View.Buffer, s.View.Offset, absMax(values[s.Value]))
		case plan.ColumnSum, plan.ColumnMoments:
		}
	}
}

func absMax(row []float64) float64 { return max(slices.Max(row), -slices.Min(row)) }

// grid evaluates a sample of l's rows, or all of them if an AbsMax needs that.
func (e evaluator) grid(out Result, l *plan.Loop, row func(i int, out Result)) Result {
	if l.Has(plan.AbsMax) {
		e.sample = All
	}
	e.rows(out, l.Rows, row)
	for _, s := range l.Stores {
		if s.Kind == plan.AbsMax {
			out.foldMaxima(s.View)
		}
	}
	return out
}

// foldMaxima replaces the elements at v's offset by their maximum.
func (r Result) foldMaxima(v plan.View) {
	amax := 0.0
	r[v.Buffer] = slices.DeleteFunc(r[v.Buffer], func(e Element) bool {
		if e.Index == v.Offset {
			amax = max(amax, e.Value)
		}
		return e.Index == v.Offset
	})
	r.add(v.Buffer, v.Offset, amax)
}

func (e evaluator) loop(l *plan.Loop) Result {
	out := e.grid(Result{}, l, func(row int, out Result) { e.storeRow(out, l, row, nil) })
	reducesRows, sumsColumns := l.Reduces()
	if !sumsColumns {
		return out
	}
	cols := e.sample(l.Cols)
	if reducesRows {
		cols = All(l.Cols)
	}
	for _, s := range l.Stores {
		if s.Kind == plan.ColumnSum {
			for j, sum := range e.columnSums(l, s.Value, cols) {
				out.add(s.View.Buffer, s.View.At(0, cols[j]), sum)
			}
		}
		if s.Kind == plan.ColumnMoments {
			e.columnMoments(out, l, s, cols)
		}
	}
	return out
}

func (e evaluator) columnSums(l *plan.Loop, value int, cols []int) []float64 {
	parts := make([][]float64, min(l.Rows, 64))
	parallel.For(len(parts), func(p int) {
		parts[p] = make([]float64, len(cols))
		for row := p; row < l.Rows; row += len(parts) {
			addScaled(parts[p], 1, e.values(l, row, cols, nil)[value])
		}
	})
	sums := make([]float64, len(cols))
	for _, part := range parts {
		addScaled(sums, 1, part)
	}
	return sums
}

func (e evaluator) columnMoments(out Result, l *plan.Loop, s plan.Store, cols []int) {
	rows, means, variances := float64(l.Rows), make([]float64, len(cols)), make([]float64, len(cols))
	addScaled(means, 1/rows, e.columnSums(l, s.Value, cols))
	for row := range l.Rows {
		for j, x := range e.values(l, row, cols, nil)[s.Value] {
			variances[j] += (x - means[j]) * (x - means[j]) / rows
		}
	}
	for j, col := range cols {
		out.add(s.View.Buffer, s.View.At(0, col), means[j])
		out.add(s.View.Buffer, s.View.At(1, col), variances[j])
	}
}

func addScaled(sum []float64, scale float64, x []float64) {
	for i, v := range x {
		sum[i] += scale * v
	}
}

func (e evaluator) gemm(out Result, p *plan.GEMM) Result {
	if s := p.Sum; s != nil {
		operand := p.B.View
		if s.OfA {
			operand = p.A.Transpose()
		}
		to := plan.Dense(s.Buffer, 1, p.SumLen())
		to.Offset = s.Offset
		sums := plan.Fill(p.K, p.SumLen(), p.Epilogue.Compute, plan.Instr{Kind: plan.Load, View: operand}, to)
		sums.Stores[0].Kind = plan.ColumnSum
		for b, elements := range e.loop(sums) {
			out[b] = append(out[b], elements...)
		}
	}
	return e.grid(out, &p.Epilogue, func(row int, out Result) {
		acc := [2][]float64{e.gemmRow(p, p.B, row/p.M, row%p.M)}
		if p.B2 != nil {
			acc[1] = e.gemmRow(p, *p.B2, row/p.M, row%p.M)
		}
		e.storeRow(out, &p.Epilogue, row, func(kind plan.Kind, col int) float64 { return acc[kind-plan.Accumulator][col] })
	})
}

// gemmRow is one row of p.A·b, with their block scales if they have any.
func (e evaluator) gemmRow(p *plan.GEMM, b plan.Matrix, batch, row int) []float64 {
	acc, cols := make([]float64, p.N), make([]int, p.N)
	for j := range cols {
		cols[j] = b.Cols.At(j)
	}
	right := graph.Tensor{Type: graph.Type{DType: b.Buffer.DType}, Bytes: e.Memory[b.Buffer]}
	scales := make([]float64, p.N)
	for k := range p.K {
		for j := 0; k%plan.Block == 0 && j < p.N; j++ {
			scales[j] = e.blockScale(p.A.Scales, batch, row, k/plan.Block) * e.blockScale(b.Scales, batch, k/plan.Block, j)
		}
		a := e.at(p.A.Buffer, p.A.Batch.At(batch)+p.A.At(row, k))
		start := b.Batch.At(batch) + b.At(k, 0)
		for j, col := range cols {
			acc[j] += a * right.At(start+col) * scales[j]
		}
	}
	return acc
}

func (e evaluator) blockScale(m *plan.Matrix, batch, row, col int) float64 {
	if m == nil {
		return 1
	}
	return e.at(m.Buffer, m.Batch.At(batch)+m.At(row, col))
}

// swapped is the column that plan.Instr's Swap pairs with col.
func swapped(col, swap int) int {
	if swap == 0 {
		return col
	}
	return (col/swap^1)*swap + col%swap
}
