package gemm

import (
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kerneltest"
	"github.com/fusegraph/fusegraph/internal/plantest"
)

// BenchmarkWorkloads checks each product and times it on the card, with a cold L2
// cache. Each figure is a median already, so -benchtime 1x is enough.
func BenchmarkWorkloads(b *testing.B) {
	for _, s := range slices.Concat(workloads, workloadsFP8) {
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
