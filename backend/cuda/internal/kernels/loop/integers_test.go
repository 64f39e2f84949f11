package loop

import (
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// integerOps stores every op that takes integers, and if asked the reductions of a product.
func integerOps(d graph.DType, reduces bool) *plan.Loop {
	b := plantest.Loop(300, 24, d)
	x, y := b.Load(b.Matrix(d)), b.Load(b.Matrix(d))
	if reduces {
		product := b.Apply(graph.Mul, x, y)
		b.Store(plan.PerRow, b.ColumnVector(d), b.Reduce(plan.RowMax, product))
		b.Store(plan.PerRow, b.ColumnVector(d), b.Reduce(plan.RowSum, product))
		return b.Store(plan.ColumnSum, b.RowVector(d), product)
	}
	for _, op := range []graph.Op{graph.Neg, graph.Abs, graph.Sign} {
		x = b.Apply(graph.Sub, x, b.Apply(op, y))
	}
	for _, op := range []graph.Op{graph.Mul, graph.Div, graph.Max, graph.Min, graph.Lt, graph.Eq} {
		x = b.Apply(graph.Add, x, b.Apply(op, x, y))
	}
	b.Store(plan.Each, b.Matrix(graph.F32), b.Apply(graph.Pow, y, b.Const(3)))
	b.Store(plan.Each, b.Matrix(graph.Bool), y)
	return b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Select, y, x, b.Const(-7)))
}

func TestIntegerLoops(t *testing.T) {
	all := cases(loops{
		"i32": integerOps(graph.I32, false), "i64": integerOps(graph.I64, false),
		"i32 reductions": integerOps(graph.I32, true), "i64 reductions": integerOps(graph.I64, true),
	})
	t.Run("compile", func(t *testing.T) { kerneltest.Compile(t, kerneltest.H100, all.Recipes(t, kerneltest.H100)...) })
	all.Check(t)
}
