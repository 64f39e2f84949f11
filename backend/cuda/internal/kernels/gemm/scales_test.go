package gemm

import (
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Every scale meets every other, on the largest part that a block can have, the least, and zero.
func TestBlockScalesRoundOnlyOnce(t *testing.T) {
	const scales = 255
	rig := kerneltest.OpenHopper(t)
	tr := newTrial(t, spec{m: scales, n: scales + 1, k: plan.Block, tail: "accumulators", fp8: "55", blocks: true}, rig.GPU)
	scale := func(i int) float64 { return math.Ldexp(1, i%scales-127) }
	rig.Fill(tr.A.Scales.Buffer, func(i int) float64 { return scale(i / tr.A.Scales.At(1, 0)) })
	rig.Fill(tr.B.Scales.Buffer, func(i int) float64 { return scale(i / tr.B.Scales.At(0, 1)) })
	out := tr.Epilogue.Stores[0].View
	for _, c := range []struct {
		code  float64
		terms int
	}{{57344, plan.Block}, {0x3p-16, 1}, {0, 0}} {
		for _, m := range []plan.Matrix{tr.A, tr.B} {
			rig.Fill(m.Buffer, func(i int) float64 { return c.code * float64(min(1, max(0, c.terms-i%plan.Block))) })
		}
		rig.Run(tr.recipe(tr.best()))
		got := rig.Read(out.Buffer)
		for i := range scales * scales {
			row, col := i/scales, i%scales
			if got, want := got.At(out.At(row, col)), float64(float32(c.code*c.code*float64(c.terms)*scale(row)*scale(col))); got != want {
				t.Fatalf("%d codes of %g with the scales %x and %x: got %x, want %x", c.terms, c.code, scale(row), scale(col), got, want)
			}
		}
	}
}
