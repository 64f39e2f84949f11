package loop

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/looptest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func padded(l *plan.Loop) *plan.Loop { return plantest.Padded(l, kerneltest.H100.Alignment()) }

// negativeRows has maxima that a ragged pack would raise, if it counted zeros.
func negativeRows(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	x := b.Apply(graph.Sub, b.Load(b.Matrix(d)), b.Const(10))
	b.Store(plan.AbsMax, plan.View{Buffer: plantest.Buffer(f32, 1)}, x)
	return b.Store(plan.PerRow, b.ColumnVector(f32), b.Reduce(plan.RowMax, x))
}

// aligning copies dense rows into padded ones.
func aligning(rows, cols int, d graph.DType) *plan.Loop {
	b := plantest.Loop(rows, cols, d)
	l := padded(b.Store(plan.Each, b.Matrix(d), b.Load(plan.View{})))
	l.Instrs[0].View = b.Matrix(d)
	return l
}

// denseResult gives l's first store rows with no padding.
func denseResult(l *plan.Loop) *plan.Loop {
	l.Stores[0].View = plantest.Dense(l.Stores[0].View.Buffer.DType, l.Rows, l.Cols)
	return l
}

// refreshing is a solver's step that keeps a padded copy of a weight.
func refreshing(rows, cols int) *plan.Loop {
	l, copied := adam(rows*cols), aligning(rows, cols, bf16).Stores[0].View
	l.Stores[2].View = copied.Flatten(rows, cols)
	return l
}

func raggedLoops() loops {
	return loops{
		"residual": padded(residual(37, 1023, bf16)), "copy": aligning(45, 333, f16),
		"bias gradient": padded(residualGrad(2500, 261, bf16)), "norm": padded(layerNorm(50, 777, f32)),
		"norm gradient": padded(layerNormGrad(300, 780, bf16)), "softmax of long rows": padded(softmax(3, 50_257, bf16)),
		"softmax into dense rows": denseResult(padded(softmax(19, 1001, bf16))), "sums beside dense rows": denseResult(padded(residualGrad(90, 302, f32))),
		"solver": refreshing(50, 201),
		"maxima": padded(negativeRows(70, 43, bf16)),
	}
}

func TestPaddingReachesNoResult(t *testing.T) {
	rig, all := kerneltest.Open(t), raggedLoops()
	rig.Precompile(cases(all).Recipes(t, rig.GPU)...)
	for name, l := range all {
		t.Run(name, func(t *testing.T) {
			recipe := cases(loops{name: l}).Recipes(t, rig.GPU)[0]
			looptest.Check(t, kerneltest.Open(t), l, recipe, plantest.Random(l, 1).PoisonPadding(), plantest.All)
		})
	}
}

func TestPaddedRowsMoveWholeVectors(t *testing.T) {
	recipes := cases(loops{"sum": padded(sum(4096, 777, f32)), "softmax": padded(softmax(512, 50_257, bf16))}).Recipes(t, kerneltest.H100)
	for _, binary := range kerneltest.Compile(t, kerneltest.H100, recipes...) {
		sass := kerneltest.SASS(t, binary)
		if strings.Count(sass, "LDG.E.128") != strings.Count(sass, "LDG.") || strings.Count(sass, "STG.E.128") != strings.Count(sass, "STG.") {
			t.Errorf("want only 16-byte accesses to the tensors:\n%s", sass)
		}
	}
}

func TestRaggedLoopsCompile(t *testing.T) {
	all := raggedLoops()
	some := loops{"solver": all["solver"], "shifted": all["softmax into dense rows"], "sums": all["sums beside dense rows"], "maxima": all["maxima"], "draws": all["residual"]}
	kerneltest.Compile(t, kerneltest.A100, cases(some).Recipes(t, kerneltest.A100)...)
}

func TestRaggedPatches(t *testing.T) {
	steps := loops{
		"direct": padded(quantize(72, 203, bf16, e4m3, rowwise|colwise|maximum)),
		"staged": padded(quantize(280, 333, bf16, e5m2, rowwise|colwise|maximum)),
	}
	for name, l := range steps {
		if p, ok := patched(l); !ok || p.width != 8 {
			t.Fatalf("%s: want patches of 8 columns, got %d", name, p.width)
		}
	}
	for name, l := range steps {
		rig := kerneltest.Open(t)
		looptest.Check(t, rig, l, onOneSM(loops{name: l}).Recipes(t, rig.GPU)[0], plantest.Random(l, 1).PoisonPadding(), plantest.All)
	}
}
