package attention

import (
	"math"

	"github.com/fusegraph/fusegraph/backend/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/backend/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/backend/cpu/internal/work"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// forward is a job whose tasks are blocks of queries.
type forward struct {
	scorer
	out         *tile.View
	one, lowest simd.Operand

	sums, largest, shrink, total work.Area
}

// Compile prepares attention.
func Compile(env *work.Env, a *plan.Attention) work.Step {
	f := &forward{scorer: newScorer(env, a)}
	f.out = tile.NewView(env, f.set, tile.Transposed(f.perQuery(a.Out, a.ValueDim)))
	f.one, f.lowest = f.set.Constant(1), f.set.Constant(-math.MaxFloat32)
	if a.Compute == graph.F64 {
		f.lowest = f.set.Constant(-math.MaxFloat64)
	}
	f.sums, f.largest, f.shrink, f.total = f.reserve(env, a.ValueDim), f.reserve(env, 1), f.reserve(env, 1), f.reserve(env, 1)
	return f
}

// Run implements work.Step.
func (f *forward) Run(t *work.Team) error {
	t.Do(f, f.Batch*f.Heads*f.blocks, work.Cycles(f.pairs*float64(f.Dim+f.ValueDim+32)/float64(2*f.set.Lanes)))
	return nil
}

// Task implements work.Job. It keeps a running maximum for each query, and
// shrinks the sums so far whenever that grows.
func (f *forward) Task(w *work.Worker, task int) {
	b, set := f.block(w, task/f.blocks, task%f.blocks), f.set
	sums, largest, shrink, total := b.rows(f.sums), b.row(f.largest), b.row(f.shrink), b.row(f.total)
	b.loadQueries()
	// Starting from a finite maximum, hidden keys never give Inf - Inf.
	set.Copy(1, b.vectors, largest, f.lowest)
	set.Copy(1, b.vectors, total, f.zero)
	if b.from >= b.to {
		set.Copy(f.ValueDim, b.vectors, sums, f.zero)
	}
	for j := b.from; j < b.to; j += keyBlock {
		n := min(keyBlock, b.to-j)
		weights, _ := b.score(j, n)
		set.Copy(1, b.vectors, shrink, largest)
		set.ColumnMax(n, b.vectors, largest, weights)
		if j > b.from {
			b.apply(f.sub, 1, shrink, shrink, largest)
			b.apply(f.exp, 1, shrink, shrink, simd.Operand{})
			b.apply(f.mul, 1, total, total, shrink)
			b.apply(f.mul, f.ValueDim, sums, sums, shrink)
		}
		b.apply(f.sub, n, weights, weights, largest)
		b.apply(f.exp, n, weights, weights, simd.Operand{})
		set.ColumnSum(n, b.vectors, total, weights)
		if f.keep != nil {
			b.apply(f.mul, n, weights, weights, b.dropout(j, n))
		}
		b.multiply(sums, b.vectors, transposed(f.values.block(w, b.keyBase+j, n)), weights, j > b.from)
	}

	b.apply(f.div, 1, shrink, f.one, total)
	f.choose(1, b.vectors, shrink, total, shrink, f.zero)
	b.apply(f.mul, f.ValueDim, sums, sums, shrink)
	f.out.Store(sums, b.own(0, f.ValueDim))
	if f.lse != nil {
		b.apply(f.log, 1, total, total, simd.Operand{})
		b.apply(f.add, 1, total, total, largest)
		f.lse.Store(total, b.own(0, 1))
	}
}
