package loop

import (
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func storeMoments(b *plantest.Builder, x int) *plan.Loop {
	return b.Store(plan.ColumnMoments, plantest.View(b.Compute, 0, plantest.Modes(2, b.Cols), plantest.Modes(b.Cols, 1)), x)
}

func moments(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	return storeMoments(b, b.Load(b.Matrix(d)))
}

// batchNormed returns a norm's standardized operand, its result, and the factor that its gradient takes.
func batchNormed(b *plantest.Builder, d graph.DType) (standard, y, scale int) {
	centred := b.Apply(graph.Sub, b.Load(b.Matrix(d)), b.Load(b.RowVector(b.Compute)))
	inverse := b.Apply(graph.Rsqrt, b.Apply(graph.Add, b.Apply(graph.Abs, b.Load(b.RowVector(b.Compute))), b.Const(0.5)))
	scale = b.Apply(graph.Mul, inverse, b.Load(b.RowVector(d)))
	return b.Apply(graph.Mul, centred, inverse), b.Apply(graph.Add, b.Apply(graph.Mul, centred, scale), b.Load(b.RowVector(d))), scale
}

func batchNorm(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	_, y, _ := batchNormed(b, d)
	b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Max, b.Apply(graph.Add, y, b.Load(b.Matrix(d))), b.Const(0)))
	return b.Prune(b.Stores)
}

func batchNormSums(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	standard, y, _ := batchNormed(b, d)
	dy := b.Apply(graph.Mul, b.Load(b.Matrix(d)), b.Apply(graph.Sigmoid, y))
	b.Store(plan.Each, b.Matrix(d), dy)
	b.Store(plan.ColumnSum, b.RowVector(b.Compute), dy)
	return b.Store(plan.ColumnSum, b.RowVector(b.Compute), b.Apply(graph.Mul, dy, standard))
}

func channelLoops() loops {
	mixed := plantest.Loop(3001, 24, f32)
	x := mixed.Load(mixed.Matrix(f32))
	mixed.Store(plan.ColumnSum, mixed.RowVector(f32), x)
	mixed.Store(plan.AbsMax, plantest.View(f32, 0, nil, nil), x)
	return loops{
		"moments": moments(40_000, 64, bf16), "moments of few rows": moments(3, 5, f64), "moments of ragged rows": moments(2500, 301, f16),
		"moments after a row's mean": storeMoments(mixed, mixed.Apply(graph.Sub, x, mixed.Mean(x))),
		"norm":                       batchNorm(2100, 96, bf16), "sums": batchNormSums(5003, 520, bf16),
	}
}

func TestChannelLoopsCompile(t *testing.T) {
	all := channelLoops()
	kerneltest.Compile(t, kerneltest.H100, cases(loops{"moments": all["moments"], "sums": all["sums"]}).Recipes(t, kerneltest.H100)...)
}

func TestChannelLoops(t *testing.T) { cases(channelLoops()).Check(t) }

func TestALargeMeanDoesNotCancelTheVariance(t *testing.T) {
	const rows, cols, mean = 100_000, 8, 1 << 16
	rig, l := kerneltest.Open(t), moments(rows, cols, f32)
	rig.Fill(l.Instrs[0].View.Buffer, func(i int) float64 { return float64(mean + i/cols%5) })
	rig.Run(cases(loops{"": l}).Recipes(t, rig.GPU)[0])
	got := rig.Read(l.Stores[0].View.Buffer)
	for col := range cols {
		if m, v := got.At(col), got.At(cols+col); math.Abs(m-(mean+2)) > 0.01 || math.Abs(v-2) > 2e-3 {
			t.Errorf("column %d has the mean %v and the variance %v, want %v and 2", col, m, v, mean+2)
		}
	}
}
