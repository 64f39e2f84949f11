package loop

import (
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/looptest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

const bf16, f16, f32, f64 = graph.BF16, graph.F16, graph.F32, graph.F64

type loops = map[string]*plan.Loop

func cases(steps loops) looptest.Cases[*plan.Loop] {
	return looptest.Cases[*plan.Loop]{
		Steps:  steps,
		Recipe: recipeOf,
	}
}

func sum(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	return b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Add, b.Load(b.Matrix(d)), b.Load(b.Matrix(d))))
}

func residual(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	x := b.Dropout(b.Apply(graph.Add, b.Load(b.Matrix(d)), b.Load(b.RowVector(d))))
	return b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Add, x, b.Load(b.Matrix(d))))
}

func residualGrad(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	dx := b.Dropout(b.Load(b.Matrix(d)))
	b.Store(plan.Each, b.Matrix(d), dx)
	return b.Store(plan.ColumnSum, b.RowVector(d), dx)
}

func transpose(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	return b.Store(plan.Each, b.Matrix(d), b.Load(b.Strided(d, 1, rows)))
}

func softmax(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	return softmaxOf(b, b.Matrix(d), b.Matrix(d), 4)
}

func stridedSoftmax(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	return softmaxOf(b, b.Strided(d, 1, rows), b.Strided(d, 1, rows), 4)
}

func softmaxOf(b *plantest.Builder, from, to plan.View, scale float64) *plan.Loop {
	x := b.Apply(graph.Mul, b.Load(from), b.Const(scale))
	e := b.Apply(graph.Exp, b.Apply(graph.Sub, x, b.Reduce(plan.RowMax, x)))
	return b.Store(plan.Each, to, b.Apply(graph.Div, e, b.Reduce(plan.RowSum, e)))
}

// normalized returns x with mean 0 and variance 1, and the factor that took.
func normalized(b *plantest.Builder, x int) (n, factor int) {
	centred := b.Apply(graph.Sub, x, b.Mean(x))
	factor = b.Apply(graph.Rsqrt, b.Apply(graph.Add, b.Mean(b.Apply(graph.Mul, centred, centred)), b.Const(1e-5)))
	return b.Apply(graph.Mul, centred, factor), factor
}

func layerNorm(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	n, factor := normalized(b, b.Load(b.Matrix(d)))
	b.Store(plan.PerRow, b.ColumnVector(b.Compute), factor)
	return b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Add, b.Apply(graph.Mul, n, b.Load(b.RowVector(d))), b.Load(b.RowVector(d))))
}

func layerNormGrad(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	n, factor := normalized(b, b.Load(b.Matrix(d)))
	dz := b.Load(b.Matrix(d))
	g := b.Apply(graph.Mul, dz, b.Load(b.RowVector(d)))
	dx := b.Apply(graph.Sub, b.Apply(graph.Sub, g, b.Mean(g)), b.Apply(graph.Mul, n, b.Mean(b.Apply(graph.Mul, g, n))))
	b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Mul, dx, factor))
	b.Store(plan.ColumnSum, b.RowVector(b.Compute), b.Apply(graph.Mul, dz, n))
	return b.Store(plan.ColumnSum, b.RowVector(b.Compute), dz)
}

// rmsNormGrad has one stage, and also adds the gradient of a residual branch.
func rmsNormGrad(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	factor, dz := b.Load(b.ColumnVector(b.Compute)), b.Load(b.Matrix(d))
	n, g := b.Apply(graph.Mul, b.Load(b.Matrix(d)), factor), b.Apply(graph.Mul, dz, b.Load(b.RowVector(d)))
	dx := b.Apply(graph.Mul, factor, b.Apply(graph.Sub, g, b.Apply(graph.Mul, n, b.Mean(b.Apply(graph.Mul, g, n)))))
	b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Add, dx, b.Load(b.Matrix(d))))
	return b.Store(plan.ColumnSum, b.RowVector(b.Compute), b.Apply(graph.Mul, dz, n))
}

// blockGrad goes on from a norm to the dropout and bias before it.
func blockGrad(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Builder{Loop: *rmsNormGrad(rows, cols, d)}
	dx := b.Dropout(b.Stores[0].Value)
	b.Store(plan.Each, b.Matrix(d), dx)
	return b.Store(plan.ColumnSum, b.RowVector(b.Compute), dx)
}

func sumOfSquares(kind plan.StoreKind, from plan.View) *plan.Loop {
	d := from.Buffer.DType
	b := plantest.Loop(from.Rows.Len(), from.Cols.Len(), d)
	x := b.Load(from)
	if x = b.Apply(graph.Mul, x, x); kind == plan.PerRow {
		return b.Store(kind, b.ColumnVector(b.Compute), b.Reduce(plan.RowSum, x))
	}
	return b.Store(kind, b.RowVector(b.Compute), x)
}

// adam updates three buffers in place, and a narrow copy of one.
func adam(n int) *plan.Loop {
	b := plantest.Loop(1, n, f32)
	g, w, m, v := b.Load(b.Matrix(bf16)), b.Matrix(f32), b.Matrix(f32), b.Matrix(f32)
	blend := func(state plan.View, x int) int {
		next := b.Apply(graph.Add, b.Apply(graph.Mul, b.Apply(graph.Abs, b.Load(state)), b.Const(0.9)), b.Apply(graph.Mul, x, b.Const(0.1)))
		b.Store(plan.Each, state, next)
		return next
	}
	step := b.Apply(graph.Div, blend(m, g), b.Apply(graph.Add, b.Apply(graph.Sqrt, blend(v, b.Apply(graph.Mul, g, g))), b.Const(1e-2)))
	next := b.Apply(graph.Sub, b.Load(w), b.Apply(graph.Mul, step, b.Load(b.Strided(f32, 0, 0))))
	b.Store(plan.Each, b.Matrix(bf16), next)
	return b.Store(plan.Each, w, next)
}

func maxPool(images, side int, d graph.DType) *plan.Loop {
	half := side / 2
	b := plantest.Loop(images*half*half, 4, d)
	windows := plantest.View(d, 0, plantest.Modes(images, side*side, half, 2*side, half, 2), plantest.Modes(2, side, 2, 1))
	return b.Store(plan.PerRow, b.ColumnVector(d), b.Reduce(plan.RowMax, b.Load(windows)))
}

// everyOp stores each op's result apart, on operands inside its domain.
func everyOp(d graph.DType) *plan.Loop {
	b := plantest.Loop(3, 1000, d)
	x, y := b.Apply(graph.Mul, b.Load(b.Matrix(d)), b.Const(4)), b.Load(b.Matrix(d))
	positive, whole := b.Apply(graph.Add, b.Apply(graph.Abs, y), b.Const(0.25)), b.Apply(graph.Floor, x)
	store := func(args []int, ops ...graph.Op) {
		for _, op := range ops {
			b.Store(plan.Each, b.Matrix(d), b.Apply(op, args...))
		}
	}
	store([]int{x}, graph.Neg, graph.Abs, graph.Ceil, graph.Floor, graph.Sin, graph.Cos, graph.Exp, graph.Expm1,
		graph.Tanh, graph.Sigmoid, graph.Softplus, graph.Erf)
	store([]int{whole}, graph.Sign)
	store([]int{positive}, graph.Log, graph.Log2, graph.Log1p, graph.Sqrt, graph.Rsqrt)
	store([]int{x, positive}, graph.Add, graph.Sub, graph.Mul, graph.Div, graph.Max, graph.Min)
	store([]int{positive, x}, graph.Pow)
	store([]int{whole, b.Const(1)}, graph.Lt, graph.Le, graph.Gt, graph.Ge, graph.Eq, graph.Ne)
	store([]int{whole, x, y}, graph.Select)
	return &b.Loop
}

// extremes takes the ops that saturate or propagate NaN to where they do.
func extremes(d graph.DType) *plan.Loop {
	b := plantest.Loop(9, 40, d)
	x := b.Load(b.Matrix(d))
	positive := b.Apply(graph.Gt, x, b.Const(0.9))
	for _, op := range []graph.Op{graph.Tanh, graph.Sigmoid, graph.Softplus, graph.Erf} {
		b.Store(plan.Each, b.Matrix(d), b.Apply(op, b.Apply(graph.Mul, x, b.Const(1000))))
		b.Store(plan.Each, b.Matrix(d), b.Apply(op, b.Apply(graph.Mul, x, b.Const(1e-3))))
		b.Store(plan.Each, b.Matrix(d), b.Apply(op, b.Apply(graph.Select, positive, b.Const(math.Inf(1)), b.Const(math.Inf(-1)))))
	}
	holes := b.Apply(graph.Select, positive, b.Const(math.NaN()), x)
	b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Max, x, holes))
	b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Min, holes, x))
	return b.Store(plan.PerRow, b.ColumnVector(d), b.Reduce(plan.RowMax, holes))
}

// conversions moves values between all the types, and stores a value per row with no reduction.
func conversions() *plan.Loop {
	b := plantest.Loop(5, 48, f32)
	x := b.Apply(graph.Add, b.Load(b.Matrix(graph.I64)), b.Apply(graph.Mul, b.Load(b.Matrix(graph.Bool)), b.Const(0.5)))
	x = b.Apply(graph.Sub, x, b.Load(b.RowVector(graph.I32)))
	for _, d := range []graph.DType{graph.Bool, graph.I32, graph.I64, f64, f16} {
		b.Store(plan.Each, b.Matrix(d), x)
	}
	return b.Store(plan.PerRow, b.ColumnVector(f32), b.Apply(graph.Exp, b.Load(b.ColumnVector(f32))))
}

// generated reads no memory. Its element numbers are unaligned, or beyond 32 bits.
func generated(first int) *plan.Loop {
	b := plantest.Loop(6, 40, f32)
	numbers := plan.View{Offset: first, Rows: plantest.Modes(6, 44), Cols: plantest.Modes(40, 1)}
	b.Store(plan.Each, b.Matrix(f32), b.Add(plan.Instr{Kind: plan.Uniform, Ordinal: 5, View: numbers}))
	b.Store(plan.Each, b.Matrix(bf16), b.Add(plan.Instr{Kind: plan.Keep, Ordinal: 1, Threshold: 1 << 15, View: numbers}))
	return b.Store(plan.Each, b.Matrix(f32), b.Add(plan.Instr{Kind: plan.Index, View: plan.View{Rows: plantest.Modes(6, -1), Cols: numbers.Cols}}))
}

func recipeOf(l *plan.Loop, gpu arch.Arch) (kernel.Recipe, error) {
	return kerneltest.Recipe(gpu, func(s *codegen.Sequence) { Append(s, l, s.Name) })
}
