package gemm

import (
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// comparisonsFP8 are one dual GEMM at each kind of promotion, and plain GEMMs to set beside cuBLASLt's.
func comparisonsFP8() []spec {
	var all []spec
	s := workloadsFP8[1]
	for _, s.promote = range []int{0, 512, 32} {
		all = append(all, s)
	}
	s.blocks = true
	all = append(all, s)
	for _, size := range [][3]int{{8192, 8192, 2048}, {4096, 2304, 18432}, {1024, 1024, 1024}, {128, 4096, 4096}, {16, 4096, 4096}} {
		all = append(all, spec{m: size[0], k: size[1], n: size[2], tail: "plain", fp8: "44", promote: plan.DefaultPromote})
	}
	return all
}

// BenchmarkWorkloads checks each GEMM and times it on the card, with a cold L2
// cache. Each figure is a median already, so -benchtime 1x is enough.
func BenchmarkWorkloads(b *testing.B) {
	for _, s := range slices.Concat(workloads, workloadsTF32(), workloadsFP8, comparisonsFP8()) {
		b.Run(s.String(), func(b *testing.B) {
			rig := kerneltest.OpenHopper(b)
			tr := newTrial(b, s, rig.GPU)
			recipe := tr.recipe(tr.best())
			_, want := tr.prepare(b, rig, plantest.Some(8))
			tr.checkRows(b, rig, recipe, want)
			var seconds float64
			for b.Loop() {
				seconds = rig.Time(recipe).Seconds()
			}
			b.ReportMetric(seconds*1e9, "ns/op")
			b.ReportMetric(2*float64(s.m)*float64(s.n)*float64(s.k*len(tr.b))/seconds/1e12, "TFLOP/s")
		})
	}
}
