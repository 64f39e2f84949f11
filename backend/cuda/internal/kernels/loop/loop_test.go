package loop

import (
	"math"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/looptest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// variants has each skeleton, type and layout once.
func variants() loops {
	return loops{
		"ops bf16": everyOp(bf16), "extremes f16": extremes(f16), "extremes f64": extremes(f64),
		"conversions": conversions(), "unaligned draws": generated(2), "draws past 32 bits": generated(1 << 36),
		"residual with a tail": residual(37, 1023, bf16), "adam": adam(100_003),
		"transposition":        transpose(100, 72, bf16),
		"bias gradient":        residualGrad(2500, 264, bf16),
		"softmax in a warp":    softmax(301, 200, bf16),
		"softmax of long rows": softmax(3, 50_257, f32),
		"strided softmax":      stridedSoftmax(70, 90, f32),
		"norm gradient":        layerNormGrad(700, 768, bf16),
		"block gradient":       blockGrad(700, 2048, bf16),
		"pooling":              maxPool(6, 28, f32),
	}
}

func TestCompiles(t *testing.T) {
	kerneltest.Compile(t, kerneltest.H100, cases(variants()).Recipes(t, kerneltest.H100)...)
	kerneltest.Compile(t, kerneltest.A100, cases(loops{"norm": rmsNormGrad(8192, 2048, f16)}).Recipes(t, kerneltest.A100)...)
}

func TestVariants(t *testing.T) { cases(variants()).Check(t) }

func TestShapes(t *testing.T) {
	huge := plantest.Loop(4, 64, f32)
	cases(loops{
		"ops f16": everyOp(f16), "ops f32": everyOp(f32), "ops f64": everyOp(f64),
		"extremes bf16": extremes(bf16), "extremes f32": extremes(f32),
		"one element": residual(1, 1, f32), "unaligned rows": residual(2, 3, bf16), "many packs": residual(1200, 4096, bf16),
		"odd transposition": transpose(131, 77, f32), "f64 transposition": transpose(64, 200, f64),
		"softmax of one": softmax(100, 1, f32), "softmax of ten": softmax(1000, 10, f64), "softmax in a block": softmax(5, 32_000, bf16),
		"softmax read again": softmax(2, 200_000, f16), "long strided softmax": stridedSoftmax(40, 3000, bf16),
		"softmax of huge scores": softmaxOf(huge, huge.Matrix(f32), huge.Matrix(f32), 1.1e30),
		"norm":                   layerNorm(3000, 1000, bf16), "f64 norm": layerNorm(10, 4100, f64),
		"norm gradient of long rows": layerNormGrad(9, 40_000, f32), "norm gradient of short rows": layerNormGrad(9000, 24, f32),
		"one-stage norm gradient": rmsNormGrad(1500, 2048, bf16), "norm gradient of one row": rmsNormGrad(1, 100, f64),
		"short columns": residualGrad(2048, 256, bf16), "one column": residualGrad(100_000, 1, f32), "two rows": residualGrad(2, 600_000, f32),
		"one prime row": sumOfSquares(plan.PerRow, plantest.View(f32, 0, nil, plantest.Modes(1_000_003, 1))),
		"channel sums":  sumOfSquares(plan.ColumnSum, plantest.View(f32, 0, plantest.Modes(16, 20*196, 196, 1), plantest.Modes(20, 196))),
	}).Check(t)
}

func TestSumsRepeatExactly(t *testing.T) {
	l := rmsNormGrad(4000, 512, f32)
	looptest.Repeats(t, l, cases(loops{"": l}).Recipes(t, kerneltest.Open(t).GPU)[0])
}

func TestOffsetsPast32Bits(t *testing.T) {
	const rows, cols = 131_073, 32_768
	rig := kerneltest.Open(t)
	fill, reduce := plantest.Loop(rows, cols, bf16), plantest.Loop(rows, cols, bf16)
	big, sums := fill.Matrix(bf16), reduce.ColumnVector(f32)
	last := fill.Apply(graph.Eq, fill.Add(plan.Instr{Kind: plan.Index, View: plan.View{Rows: plantest.Modes(rows, 1)}}), fill.Const(rows-1))
	fill.Store(plan.Each, big, fill.Apply(graph.Add, last, fill.Const(1)))
	reduce.Store(plan.PerRow, sums, reduce.Mean(reduce.Load(big)))
	for _, recipe := range cases(loops{"1": &fill.Loop, "2": &reduce.Loop}).Recipes(t, rig.GPU) {
		rig.Run(recipe)
	}
	got := rig.Read(sums.Buffer)
	for row := range rows {
		if want := 1 + math.Floor(float64(row)/(rows-1)); got.At(row) != want {
			t.Fatalf("the mean of row %d is %v, want %v", row, got.At(row), want)
		}
	}
}

func TestResidualMovesWholeVectors(t *testing.T) {
	recipes := cases(loops{"": residual(16384, 4096, bf16)}).Recipes(t, kerneltest.H100)
	sass := kerneltest.SASS(t, kerneltest.Compile(t, kerneltest.H100, recipes...)[0])
	if !strings.Contains(sass, "LDG.E.128") || !strings.Contains(sass, "STG.E.128") || strings.Contains(sass, ".U16 ") {
		t.Errorf("want only 16-byte accesses to the tensors:\n%s", sass)
	}
}

func TestRefusesWhatIsNoLoop(t *testing.T) {
	with := func(in plan.Instr) *plan.Loop {
		b := plantest.Loop(2, 2, f32)
		b.Const(1)
		return b.Store(plan.Each, b.Matrix(f32), b.Add(in))
	}
	for want, l := range (loops{
		"no epilogue":       with(plan.Instr{Kind: plan.Accumulator}),
		`op "matmul"`:       with(plan.Instr{Kind: plan.Apply, Op: "matmul", Args: []int{0, 0}}),
		"takes 1 operands":  with(plan.Instr{Kind: plan.Apply, Op: graph.Add, Args: []int{0}}),
		"stores nothing":    &plantest.Loop(2, 2, f32).Loop,
		"more than a grid":  sum(1<<30, 1<<20, f32),
		"is empty: 0 by 16": sum(0, 16, f32),
	}) {
		if _, err := recipeOf(l, kerneltest.A100); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func benchmarks() loops {
	return loops{
		"add 16384x4096": sum(16384, 4096, bf16), "residual 16384x4096": residual(16384, 4096, bf16),
		"add 8192x1024": sum(8192, 1024, bf16), "residual 8192x1024": residual(8192, 1024, bf16),
		"residual gradient 16384x4096": residualGrad(16384, 4096, bf16), "residual gradient 8192x1024": residualGrad(8192, 1024, bf16),
		"residual gradient 2048x256": residualGrad(2048, 256, bf16),
		"transposition 8192x4096":    transpose(8192, 4096, bf16),
		"softmax 8192x4096":          softmax(8192, 4096, bf16), "softmax 1024x32000": softmax(1024, 32000, bf16),
		"softmax 512x50257": softmax(512, 50257, f32),
		"norm 8192x2048":    layerNorm(8192, 2048, bf16), "norm 2048x256": layerNorm(2048, 256, bf16),
		"norm gradient 8192x2048": rmsNormGrad(8192, 2048, bf16), "norm gradient 2048x256": rmsNormGrad(2048, 256, bf16),
		"block gradient 8192x2048": blockGrad(8192, 2048, bf16), "block gradient 2048x256": blockGrad(2048, 256, bf16),
		"adam 16M":        adam(1 << 24),
		"cast 16384x8192": quantize(16384, 8192, bf16, e4m3, rowwise), "cast both ways 16384x8192": quantize(16384, 8192, bf16, e4m3, rowwise|colwise),
		"blocks along rows 16384x8192": blocksAlongRows(16384, 8192, bf16), "transposed blocks 16384x8192": blocksDownColumns(16384, 8192, bf16, true),
	}
}

func BenchmarkLoops(b *testing.B) {
	cases(benchmarks()).Benchmark(b, "GB/s", func(l *plan.Loop, seconds float64) float64 {
		bytes := 0
		for _, s := range trafficOf(l) {
			bytes += s.distinct() * s.size()
		}
		return float64(bytes) / seconds / 1e9
	})
}
