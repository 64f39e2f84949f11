package portable

import (
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/looptest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// padded gives p's operands and the matrices of its epilogue aligned lines.
func padded(p *plan.GEMM) *plan.GEMM {
	a := kerneltest.A100.Alignment()
	plantest.Padded(&p.Epilogue, a)
	for _, m := range []*plan.Matrix{&p.A, &p.B} {
		b, line := m.Buffer, m.Cols.Len()
		if m.Cols.Inner().Stride != 1 {
			line = m.Rows.Len()
		}
		b.Padding = a.Padding(line, b.DType)
		b.Len = b.Padded(p.Batch * m.Rows.Len() * m.Cols.Len())
		if m.Batch = modes(p.Batch, b.Len/p.Batch); m.Cols.Inner().Stride == 1 {
			m.Rows = modes(m.Rows.Len(), b.Pitch)
		} else {
			m.Cols = modes(m.Cols.Len(), b.Pitch)
		}
	}
	return p
}

func paddedSteps() steps {
	return steps{
		"bf16": padded(biased(bf16, 2, 137, 203, 77, "NT")), "f16 across": padded(biased(f16, 1, 137, 203, 77, "TN")),
		"f32 split": padded(biased(f32, 1, 25, 41, 3001, "NN")),
		"fp8":       padded(eightBit(biased(bf16, 1, 37, 45, 67, "NT"), graph.E5M2, graph.E4M3, 0)),
	}
}

func TestPaddedOperandsMoveWholeVectors(t *testing.T) {
	all := paddedSteps()
	if !ReadsVectors(all["bf16"]) || !ReadsVectors(all["f16 across"]) || ReadsVectors(biased(bf16, 2, 137, 203, 77, "NT")) {
		t.Error("want whole vectors just where a line's last one ends in padding")
	}
	kerneltest.Compile(t, kerneltest.A100, cases(steps{"bf16": all["bf16"], "fp8": all["fp8"]}).Recipes(t, kerneltest.A100)...)
}

func TestPaddingReachesNoResult(t *testing.T) {
	for name, p := range paddedSteps() {
		t.Run(name, func(t *testing.T) {
			rig := kerneltest.Open(t)
			looptest.Check(t, rig, p, cases(steps{name: p}).Recipes(t, rig.GPU)[0], plantest.Random(p, 1).PoisonPadding(), plantest.All)
		})
	}
}
